//! Keeping long work from holding a core that a shard needs.
//!
//! A yield would not do: a shard's own yields can put it behind us for a whole time slice. While we sleep, it runs.

use std::cell::Cell;
use std::time::{Duration, Instant};

const WORK: Duration = Duration::from_micros(100);
const REST: Duration = Duration::from_micros(200);
/// After this long without a step, the thread has been idle.
const IDLE: Duration = Duration::from_millis(1);

pub struct Pacer {
    working_since: Cell<Instant>,
    last_step: Cell<Instant>,
}

impl Default for Pacer {
    fn default() -> Self {
        Self { working_since: Cell::new(Instant::now()), last_step: Cell::new(Instant::now()) }
    }
}

impl Pacer {
    /// Call it between small pieces of work.
    pub fn step(&self) {
        let now = Instant::now();
        if now - self.last_step.replace(now) > IDLE {
            self.working_since.set(now);
        } else if now - self.working_since.get() > WORK {
            std::thread::sleep(REST);
            self.working_since.set(Instant::now());
            self.last_step.set(self.working_since.get());
        }
    }
}
