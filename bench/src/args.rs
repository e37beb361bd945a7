//! The workload, as flags.

use std::num::NonZeroU64;
use std::time::Duration;

use bytesize::ByteSize;
use clap::{ValueEnum, value_parser};
use serde::Serialize;

use crate::ledger::STAMP_BYTES;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum OutputFormat {
    Table,
    Json,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Consume {
    /// Drain the backlog once sending has ended
    After,
    /// Consume while sending, and time each message from end to end
    Live,
    /// Only send; nothing is verified
    None,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum HeaderFormat {
    Json,
    Binary,
}

impl From<HeaderFormat> for hypergol_remoting::Format {
    fn from(format: HeaderFormat) -> Self {
        match format {
            HeaderFormat::Json => Self::Json,
            HeaderFormat::Binary => Self::Binary,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Plain,
    /// A timer of --delay. End-to-end latency is then how late it was delivered
    Delayed,
    /// A half and then its commit. It counts as sent when the commit is answered
    Transactional,
}

#[derive(Debug, Clone, clap::Args, Serialize)]
pub struct Args {
    /// The name server. The load goes to its first broker
    #[arg(short, long, value_name = "ADDR", default_value = "127.0.0.1:9876")]
    pub namesrv: String,
    /// The topic, which is created if it is missing. Nothing else may send to it meanwhile
    #[arg(long, default_value = "hypergol-bench")]
    pub topic: String,
    /// How many queues to spread the messages over
    #[arg(long, value_name = "N", default_value_t = 16, value_parser = value_parser!(u16).range(1..))]
    pub queues: u16,
    /// The size of a message's body
    #[arg(long, value_name = "SIZE", default_value = "128B", value_parser = body_size)]
    #[serde(rename = "size_bytes")]
    pub size: usize,
    /// The kind of message
    #[arg(long, value_enum, default_value_t = Kind::Plain)]
    pub kind: Kind,
    /// How far ahead delayed messages are set
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = positive_duration)]
    #[serde(skip)]
    pub delay: Duration,
    /// Afterwards, look up this many of the messages by key, each twice
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub lookups: u32,
    /// Messages in each request
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    pub batch: u16,
    /// Producer connections
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..))]
    pub connections: u16,
    /// The most unanswered requests on each connection
    #[arg(long, value_name = "N", default_value_t = 256, value_parser = value_parser!(u16).range(1..))]
    pub in_flight: u16,
    /// Send this many messages a second, and time each from when it was due [default: as fast as possible]
    #[arg(long, value_name = "N")]
    pub rate: Option<NonZeroU64>,
    /// How long to send before measuring
    #[arg(long, value_name = "TIME", default_value = "1s", value_parser = humantime::parse_duration)]
    #[serde(skip)]
    pub warmup: Duration,
    /// How long to measure
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = positive_duration)]
    #[serde(skip)]
    pub duration: Duration,
    /// When to consume and verify the messages
    #[arg(long, value_enum, default_value_t = Consume::After)]
    pub consume: Consume,
    /// The header format of requests
    #[arg(long, value_enum, default_value_t = HeaderFormat::Json)]
    pub header: HeaderFormat,
    /// Pin the load to this core
    #[arg(long, value_name = "N")]
    pub core: Option<usize>,
    /// Report the CPU time and memory of this process, the broker, on this machine
    #[arg(long, value_name = "PID")]
    #[serde(skip)]
    pub broker_pid: Option<u32>,
    /// How to print the results
    #[arg(long, value_enum, default_value_t = OutputFormat::Table)]
    #[serde(skip)]
    pub format: OutputFormat,
}

impl Args {
    /// How long after it is sent a message is due at its consumer.
    pub fn hold(&self) -> Duration {
        if self.kind == Kind::Delayed { self.delay } else { Duration::ZERO }
    }
}

fn body_size(text: &str) -> Result<usize, String> {
    let bytes = text.parse::<ByteSize>()?.as_u64() as usize;
    if bytes < STAMP_BYTES {
        Err(format!("a body needs {STAMP_BYTES} bytes for its number and time"))
    } else {
        Ok(bytes)
    }
}

fn positive_duration(text: &str) -> Result<Duration, String> {
    let duration = humantime::parse_duration(text).map_err(|error| error.to_string())?;
    if duration.is_zero() { Err("it must be longer than zero".into()) } else { Ok(duration) }
}
