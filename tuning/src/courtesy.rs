//! Letting the kernel's workers run on a core that never sleeps.
//!
//! A durable write ends in a kernel worker on the core that takes the disk's interrupt. The scheduler may
//! leave that worker waiting behind a busy thread until the next tick, which makes 0.1 ms into 4.

use std::cell::Cell;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_micros(20);
/// No worker takes this long, so the core went to another program.
const WORKER_LIMIT: Duration = Duration::from_micros(300);
/// Such a program gets at most this share more than the scheduler would have given it.
const MOST_GIVEN_AWAY: f64 = 0.1;

pub struct Courtesy {
    next: Cell<Instant>,
}

impl Default for Courtesy {
    fn default() -> Self {
        Self { next: Cell::new(Instant::now()) }
    }
}

impl Courtesy {
    /// Call it between pieces of work. It returns at once unless another thread waits for the core.
    #[inline]
    pub fn offer(&self) {
        let before = Instant::now();
        if before >= self.next.get() {
            std::thread::yield_now();
            let away = before.elapsed();
            self.next.set(before + away + pause_after(away));
        }
    }
}

fn pause_after(away: Duration) -> Duration {
    if away > WORKER_LIMIT { away.min(Duration::from_millis(10)).div_f64(MOST_GIVEN_AWAY) } else { INTERVAL }
}
