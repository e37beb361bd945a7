//! The results of a run.

use std::ops::Range;
use std::time::Duration;

use bytesize::ByteSize;
use comfy_table::{CellAlignment, Table, presets};
use hdrhistogram::Histogram;
use serde::Serialize;

use crate::args::Args;
use crate::ledger::Faults;

/// Messages that arrived inside the measuring window, and the latency of those that were due in it.
#[derive(Debug)]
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
    pub fn record(&mut self, messages: u64, due: Duration, now: Duration, window: &Range<Duration>) {
        if window.contains(&now) {
            self.messages += messages;
        }
        // By due time, so that a stall at the window's end still counts in full.
        if window.contains(&due) {
            self.latency_ns.saturating_record_n(now.saturating_sub(due).as_nanos() as u64, messages);
        }
    }

    pub fn latency(&self) -> Option<Latency> {
        let at = |quantile: f64| self.latency_ns.value_at_quantile(quantile) as f64 / 1000.0;
        (!self.latency_ns.is_empty()).then(|| Latency {
            p50: at(0.5),
            p90: at(0.9),
            p99: at(0.99),
            p999: at(0.999),
            max: at(1.0),
        })
    }
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Latency {
    p50: f64,
    p90: f64,
    p99: f64,
    p999: f64,
    max: f64,
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct Flow {
    messages: u64,
    seconds: f64,
    per_second: f64,
    latency_us: Option<Latency>,
}

impl Flow {
    pub fn new(messages: u64, elapsed: Duration, latency_us: Option<Latency>) -> Self {
        let seconds = elapsed.as_secs_f64();
        Self { messages, seconds, per_second: messages as f64 / seconds, latency_us }
    }
}

#[derive(Debug, Clone, Copy, Serialize)]
pub struct BrokerUsage {
    pub cpu_us_per_message: f64,
    pub resident_bytes: u64,
}

#[derive(Debug, Serialize)]
pub struct Report {
    pub workload: Args,
    /// Its latency runs from when a message was due to its acknowledgement.
    pub sent: Flow,
    /// Its latency runs from when a message was due to its delivery, and is absent for a backlog.
    pub consumed: Option<Flow>,
    /// Messages whose content and place were checked, the warm-up's included.
    pub verified: u64,
    /// Delayed messages that came before their time. Java allows itself that, so it is no fault.
    pub early: u64,
    /// The first and the second lookup of each key.
    pub lookups: Option<[Flow; 2]>,
    pub faults: Faults,
    /// The share of its core that the load generator used while measuring.
    pub load_cpu: f64,
    pub broker: Option<BrokerUsage>,
}

impl Report {
    pub fn to_table(&self) -> String {
        let args = &self.workload;
        let pace = args.rate.map_or("closed loop".into(), |rate| format!("open loop at {rate}/s"));
        let workload = format!(
            "{} bodies, {} a request, {} queues, {} connections with up to {} in flight, {pace}",
            ByteSize(args.size as u64),
            args.batch,
            args.queues,
            args.connections,
            args.in_flight,
        );

        let mut table = Table::new();
        table.load_preset(presets::NOTHING).set_header([
            "",
            "messages",
            "per second",
            "MiB/s",
            "p50",
            "p90",
            "p99",
            "p99.9",
            "max",
        ]);
        let [cold, warm] = [0, 1].map(|pass| self.lookups.map(|passes| passes[pass]));
        for (name, flow) in
            [("sent", Some(self.sent)), ("consumed", self.consumed), ("looked up", cold), ("again", warm)]
        {
            let Some(flow) = flow else { continue };
            let mib_per_second = flow.per_second * args.size as f64 / f64::from(1 << 20);
            let rates = [
                name.into(),
                flow.messages.to_string(),
                format!("{:.0}", flow.per_second),
                format!("{mib_per_second:.1}"),
            ];
            let latencies = match flow.latency_us {
                Some(Latency { p50, p90, p99, p999, max }) => {
                    [p50, p90, p99, p999, max].map(|us| format!("{:.3} ms", us / 1000.0))
                }
                None => std::array::from_fn(|_| "-".into()),
            };
            table.add_row(rates.into_iter().chain(latencies));
        }
        table.column_iter_mut().skip(1).for_each(|column| column.set_cell_alignment(CellAlignment::Right));

        let mut notes = format!(
            "verified: {} messages\nfaults: {}\nload generator: {:.0}% of a core",
            self.verified,
            self.faults,
            self.load_cpu * 100.0
        );
        if self.load_cpu > 0.95 {
            notes += ", so it was the bound and the broker may take more";
        }
        if self.early > 0 {
            notes += &format!("\nearly: {} messages", self.early);
        }
        if let Some(BrokerUsage { cpu_us_per_message, resident_bytes }) = self.broker {
            notes += &format!(
                "\nbroker: {cpu_us_per_message:.2} µs of CPU a message, {} resident",
                ByteSize(resident_bytes)
            );
        }
        format!("{workload}\n\n{}\n\n{notes}", table.trim_fmt())
    }
}
