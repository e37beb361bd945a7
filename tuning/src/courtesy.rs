//! Letting the kernel's workers run on a core that never sleeps.
//!
//! A durable write ends in a kernel worker. The scheduler may leave that worker waiting behind a busy thread
//! until the next tick, which makes 0.1 ms into 4.

use std::cell::Cell;
use std::time::{Duration, Instant};

const INTERVAL: Duration = Duration::from_micros(40);
/// No worker takes this long, so the core went to another program.
const WORKER_LIMIT: Duration = Duration::from_micros(300);
/// Other programs get no more than one part in this many of the core's time by it.
const SHARE: u32 = 10;
/// And this much at once, so that a hiccup of the machine does not end the courtesy.
const BURST: Duration = Duration::from_millis(10);

pub struct Courtesy {
    next: Cell<Instant>,
    /// When what has been given to other programs will be within their share again.
    even_at: Cell<Instant>,
}

impl Default for Courtesy {
    fn default() -> Self {
        Self { next: Cell::new(Instant::now()), even_at: Cell::new(Instant::now()) }
    }
}

impl Courtesy {
    /// Call it between pieces of work. It returns at once unless another thread waits for the core.
    #[inline]
    pub fn offer(&self) {
        let left = Instant::now();
        if left >= self.next.get() {
            std::thread::yield_now();
            self.note(left, Instant::now());
        }
    }

    fn note(&self, left: Instant, back: Instant) {
        if back - left > WORKER_LIMIT {
            self.even_at.set(self.even_at.get().max(left) + (back - left).min(BURST) * SHARE);
        }
        self.next.set(back + INTERVAL.max((self.even_at.get() - back).saturating_sub(BURST * SHARE)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The share of ten seconds that goes to a neighbour who takes `turn` whenever it can.
    fn share_given(turn: Duration) -> f64 {
        let (courtesy, mut given) = (Courtesy::default(), Duration::ZERO);
        let start = courtesy.next.get();
        while courtesy.next.get() - start < Duration::from_secs(10) {
            courtesy.note(courtesy.next.get(), courtesy.next.get() + turn);
            given += turn;
        }
        given.as_secs_f64() / 10.0
    }

    #[test]
    fn a_worker_always_gets_its_turn_and_a_busy_program_only_its_share() {
        assert!(share_given(INTERVAL) > 0.49);
        assert!((0.09..0.11).contains(&share_given(Duration::from_millis(3))));
    }
}
