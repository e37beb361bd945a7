//! The figures that a comparison takes from a run.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::flow::Flow;
use crate::report::Report;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Measure {
    Sent,
    Consumed,
    Drained,
    Cpu,
    AckP50,
    AckP99,
    AckP999,
    EndToEndP50,
    EndToEndP99,
    EndToEndP999,
    AdminP50,
    AdminP99,
    Restart,
    DiskRead,
    Resident,
}

impl Measure {
    pub fn label(self) -> &'static str {
        match self {
            Self::Sent => "sent/s",
            Self::Consumed => "consumed/s",
            Self::Drained => "drained/s",
            Self::Cpu => "CPU µs a message",
            Self::AckP50 => "ack p50, ms",
            Self::AckP99 => "ack p99, ms",
            Self::AckP999 => "ack p99.9, ms",
            Self::EndToEndP50 => "end to end p50, ms",
            Self::EndToEndP99 => "end to end p99, ms",
            Self::EndToEndP999 => "end to end p99.9, ms",
            Self::AdminP50 => "admin p50, ms",
            Self::AdminP99 => "admin p99, ms",
            Self::Restart => "ms to serve again",
            Self::DiskRead => "MB read from disk",
            Self::Resident => "MB resident",
        }
    }

    /// How many times better `second` is than `first`, unless the measure only describes the run.
    pub fn ratio(self, first: f64, second: f64) -> Option<f64> {
        match self {
            Self::Sent | Self::Consumed | Self::Drained => Some(second / first),
            Self::DiskRead => None,
            _ => Some(first / second),
        }
        .filter(|ratio| ratio.is_finite())
    }
}

/// What one run found.
#[derive(Debug, Default, Serialize)]
pub struct Sample {
    pub report: Option<Report>,
    /// What was measured around the load generator, or without it.
    pub extra: BTreeMap<Measure, f64>,
}

impl Sample {
    /// The flow whose latency a measure is a quantile of.
    pub fn timed_flow(&self, measure: Measure, load: usize) -> Option<(&Flow, f64)> {
        let report = self.report.as_ref()?;
        let (sent, consumed) =
            (|| report.loads.get(load)?.sent.as_ref(), || report.loads.get(load)?.consumed.as_ref());
        Some(match measure {
            Measure::AckP50 => (sent()?, 0.5),
            Measure::AckP99 => (sent()?, 0.99),
            Measure::AckP999 => (sent()?, 0.999),
            Measure::EndToEndP50 => (consumed()?, 0.5),
            Measure::EndToEndP99 => (consumed()?, 0.99),
            Measure::EndToEndP999 => (consumed()?, 0.999),
            Measure::AdminP50 => (report.admin.as_ref()?, 0.5),
            Measure::AdminP99 => (report.admin.as_ref()?, 0.99),
            _ => return None,
        })
    }

    pub fn value(&self, measure: Measure, load: usize) -> Option<f64> {
        let of_report = |report: &Report| match measure {
            Measure::Sent => Some(report.loads.get(load)?.sent.as_ref()?.per_second),
            Measure::Consumed => Some(report.loads.get(load)?.consumed.as_ref()?.per_second),
            Measure::Drained => Some(report.backlog.as_ref()?.per_second),
            Measure::Cpu => Some(report.broker?.cpu_us_per_message),
            Measure::Resident => Some(report.broker?.resident_bytes as f64 / 1e6),
            _ => self
                .timed_flow(measure, load)
                .and_then(|(flow, quantile)| flow.measured.latency_us(quantile))
                .map(|us| us / 1000.0),
        };
        self.extra
            .get(&measure)
            .copied()
            .or_else(|| of_report(self.report.as_ref()?))
            .filter(|value| value.is_finite())
    }
}
