//! Counts of messages, and how long they took.

use std::ops::Range;
use std::time::Duration;

use hdrhistogram::Histogram;
use serde::Serialize;

/// Messages that arrived inside the measuring window, and the latency of those that were due in it.
#[derive(Debug, Clone)]
pub struct Measured {
    pub messages: u64,
    latency_ns: Histogram<u64>,
}

impl Default for Measured {
    fn default() -> Self {
        let hour_ns = 3600 * 1_000_000_000;
        Self { messages: 0, latency_ns: Histogram::new_with_max(hour_ns, 3).expect("the bounds are valid") }
    }
}

impl Measured {
    #[inline]
    pub fn count(&mut self, messages: u64, now: Duration, window: &Range<Duration>) {
        if window.contains(&now) {
            self.messages += messages;
        }
    }

    #[inline]
    pub fn record(&mut self, messages: u64, due: Duration, now: Duration, window: &Range<Duration>) {
        self.count(messages, now, window);
        // By due time, so that a stall at the window's end still counts in full.
        if window.contains(&due) {
            self.latency_ns.saturating_record_n(now.saturating_sub(due).as_nanos() as u64, messages);
        }
    }

    pub fn latency_us(&self, quantile: f64) -> Option<f64> {
        (!self.latency_ns.is_empty()).then(|| self.latency_ns.value_at_quantile(quantile) as f64 / 1000.0)
    }
}

impl<'a> std::iter::Sum<&'a Self> for Measured {
    fn sum<I: Iterator<Item = &'a Self>>(parts: I) -> Self {
        parts.fold(Self::default(), |mut sum, part| {
            sum.messages += part.messages;
            sum.latency_ns += &part.latency_ns;
            sum
        })
    }
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Latency {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

#[derive(Debug, Clone, Serialize)]
pub struct Flow {
    pub messages: u64,
    seconds: f64,
    pub per_second: f64,
    pub latency_us: Option<Latency>,
    #[serde(skip)]
    pub measured: Measured,
}

impl Flow {
    pub fn new(measured: Measured, elapsed: Duration) -> Self {
        let (messages, seconds) = (measured.messages, elapsed.as_secs_f64());
        let latency_us = match [0.5, 0.9, 0.99, 0.999, 1.0].map(|quantile| measured.latency_us(quantile)) {
            [Some(p50), Some(p90), Some(p99), Some(p999), Some(max)] => {
                Some(Latency { p50, p90, p99, p999, max })
            }
            _ => None,
        };
        Self { messages, seconds, per_second: messages as f64 / seconds, latency_us, measured }
    }
}
