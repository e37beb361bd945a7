//! A total, and how much of it came lately.

use std::ops::AddAssign;
use std::time::Duration;

const BUCKETS: usize = 6;

/// Each is this many seconds, less what has yet to pass of its last sixth.
#[derive(Debug, Clone, Copy)]
pub enum Window {
    Now,
    Minute,
    TenMinutes,
    Hour,
    Day,
}

const WINDOW_SECONDS: [u64; 5] = [12, 60, 600, 3600, 86_400];

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Amount {
    pub requests: u64,
    pub messages: u64,
    pub bytes: u64,
}

impl Amount {
    pub fn messages(count: u64) -> Self {
        Self { requests: count, messages: count, bytes: 0 }
    }
}

impl AddAssign for Amount {
    fn add_assign(&mut self, more: Self) {
        self.requests += more.requests;
        self.messages += more.messages;
        self.bytes += more.bytes;
    }
}

/// An amount, and the time that it took.
#[derive(Debug, Clone, Copy)]
pub struct Lately {
    pub amount: Amount,
    seconds: f64,
}

impl Lately {
    pub fn rate_of(self, count: u64) -> f64 {
        count as f64 / self.seconds
    }

    pub fn rate(self) -> f64 {
        self.rate_of(self.amount.messages)
    }

    pub fn byte_rate(self) -> f64 {
        self.rate_of(self.amount.bytes)
    }
}

/// Times count from the broker's start.
#[derive(Debug, Default)]
pub struct Series {
    pub total: Amount,
    last_second: u64,
    /// A ring for each window, from the first use on.
    rings: Vec<[Amount; BUCKETS]>,
}

fn step_of(window_seconds: u64) -> u64 {
    window_seconds / BUCKETS as u64
}

impl Series {
    pub const EMPTY: &Self =
        &Self { total: Amount { requests: 0, messages: 0, bytes: 0 }, last_second: 0, rings: Vec::new() };

    pub fn add(&mut self, at: Duration, amount: Amount) {
        if amount == Amount::default() {
            return;
        }
        self.rings.resize(WINDOW_SECONDS.len(), Default::default());
        for (ring, step) in self.rings.iter_mut().zip(WINDOW_SECONDS.map(step_of)) {
            let (last, now) = ((self.last_second / step) as usize, (at.as_secs() / step) as usize);
            (last + 1..=now).take(BUCKETS).for_each(|passed| ring[passed % BUCKETS] = Amount::default());
            ring[now % BUCKETS] += amount;
        }
        self.total += amount;
        self.last_second = at.as_secs();
    }

    pub fn lately(&self, window: Window, now: Duration) -> Lately {
        let (step, mut amount) = (step_of(WINDOW_SECONDS[window as usize]), Amount::default());
        let first = (now.as_secs() / step + 1).saturating_sub(BUCKETS as u64);
        if let Some(ring) = self.rings.get(window as usize) {
            (first..=self.last_second / step).for_each(|bucket| amount += ring[bucket as usize % BUCKETS]);
        }
        Lately { amount, seconds: (now.as_secs_f64() - (first * step) as f64).max(1.0) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_steady_rate_reads_the_same_in_every_window_and_fades_from_the_shortest_first() {
        let (mut series, at) = (Series::default(), Duration::from_secs);
        (0..1000).for_each(|second| series.add(at(second), Amount::messages(7)));
        for window in [Window::Now, Window::Minute, Window::TenMinutes, Window::Hour, Window::Day] {
            assert_eq!(series.lately(window, at(1000)).rate(), 7.0, "{window:?}");
        }
        series.add(at(1100), Amount::messages(1));
        let sums = [Window::Now, Window::Minute, Window::Hour]
            .map(|window| series.lately(window, at(1130)).amount.messages);
        assert_eq!((sums, series.total.messages), ([0, 1, 7001], 7001));
    }
}
