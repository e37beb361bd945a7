//! Choosing between the two ways to make a write durable.
//!
//! `O_DSYNC` is the faster, but it ends in a kernel worker on the core that takes the disk's interrupt. If
//! another program keeps that core busy, each write waits for a scheduler tick. A plain write and an
//! `fdatasync` need only our own core, and cost some 20 µs more, which no disk that is really slow notices.

use std::time::{Duration, Instant};

const SLOW: Duration = Duration::from_micros(1200);
/// Of the last eight writes. Fewer are taken for a hiccup of the machine.
const SLOW_WRITES: u32 = 3;
const SHORTEST: Duration = Duration::from_millis(125);
const LONGEST: Duration = Duration::from_secs(8);

#[derive(Debug, Clone, Copy, Default)]
pub struct Detour {
    /// A bit for each of the last writes with `O_DSYNC`.
    were_slow: u8,
    /// It doubles while the writes between detours stay slow.
    length: Duration,
    until: Option<Instant>,
}

impl Detour {
    pub fn is_taken(self, now: Instant) -> bool {
        self.until.is_some_and(|until| now < until)
    }

    /// Notes a write with `O_DSYNC`.
    pub fn after_write(self, start: Instant, end: Instant) -> Self {
        let is_slow = end - start > SLOW;
        let were_slow = self.were_slow << 1 | u8::from(is_slow);
        if is_slow && were_slow.count_ones() >= SLOW_WRITES {
            let length = (2 * self.length).clamp(SHORTEST, LONGEST);
            return Self { were_slow, length, until: Some(end + length) };
        }
        if were_slow == 0 { Self::default() } else { Self { were_slow, ..self } }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hiccups_cost_little_and_starvation_is_probed_ever_less_often() {
        let now = Instant::now();
        let length_after = |times_us: &[&[u64]]| {
            let write = |detour: Detour, &us| detour.after_write(now - Duration::from_micros(us), now);
            let detour = times_us.concat().iter().fold(Detour::default(), write);
            (0..).take_while(|&ms| detour.is_taken(now + Duration::from_millis(ms))).count()
        };
        assert_eq!(length_after(&[&[4000, 4000], &[90; 6], &[4000]]), 0);
        assert_eq!(length_after(&[&[4000, 90, 4000, 4000]]), 125);
        assert_eq!(length_after(&[&[4000; 5]]), 500);
        assert_eq!(length_after(&[&[4000; 50]]), 8000);
        assert_eq!(length_after(&[&[4000; 50], &[90; 8], &[4000; 3]]), 125);
    }
}
