//! How late the machine wakes a thread that does nothing else. No broker's tail can be shorter.

use std::thread;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

const INTERVAL: Duration = Duration::from_micros(100);

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct Jitter {
    pub p99_us: f64,
    pub p999_us: f64,
}

impl Jitter {
    /// Each wake-up counts from when it was due, as the messages of an open loop do.
    pub fn measure(duration: Duration) -> Self {
        let (start, count) = (Instant::now(), (duration.div_duration_f64(INTERVAL) as u32).max(1));
        let lateness = (1..=count).map(|number| {
            let due = start + INTERVAL * number;
            thread::sleep(due - Instant::now());
            due.elapsed()
        });
        let [p99_us, p999_us] = crate::quantiles_us(lateness.collect(), [0.99, 0.999]);
        Self { p99_us, p999_us }
    }
}
