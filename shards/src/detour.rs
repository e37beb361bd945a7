//! Choosing between the two ways to make a write durable.
//!
//! `O_DSYNC` is the faster, but it ends in a kernel worker on the core that takes the disk's interrupt. If
//! another program keeps that core busy, each write waits for a scheduler tick. A plain write and an
//! `fdatasync` need only our own core, and cost some 20 µs more, which no disk that is really slow notices.

use std::time::{Duration, Instant};

const SLOW: Duration = Duration::from_micros(1200);
const DETOUR: Duration = Duration::from_secs(5);

#[derive(Debug, Clone, Copy, Default)]
pub struct Detour {
    /// A bit for each of the last writes with `O_DSYNC`.
    were_slow: u8,
    until: Option<Instant>,
}

impl Detour {
    pub fn is_taken(self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    /// Notes a write with `O_DSYNC`. A single slow one is taken for a hiccup.
    pub fn after_write(self, start: Instant, end: Instant) -> Self {
        let is_slow = end - start > SLOW;
        let until = (is_slow && self.were_slow != 0).then_some(end + DETOUR).or(self.until);
        Self { were_slow: self.were_slow << 1 | u8::from(is_slow), until }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_takes_two_slow_writes_close_together_and_then_one_to_renew_it() {
        let now = Instant::now();
        let after = |detour: Detour, start, times_us: &[u64]| {
            times_us
                .iter()
                .fold(detour, |detour, &us| detour.after_write(start, start + Duration::from_micros(us)))
        };
        let hiccups = [4000, 90, 90, 90, 90, 90, 90, 90, 90, 4000];
        assert!(!after(Detour::default(), now, &hiccups).is_taken(now));
        let (starved, later) = (after(Detour::default(), now, &[4000, 90, 4000]), now + 2 * DETOUR);
        assert!(starved.is_taken(now) && !starved.is_taken(later));
        assert!(
            after(starved, later, &[4000]).is_taken(later) && !after(starved, later, &[90]).is_taken(later)
        );
    }
}
