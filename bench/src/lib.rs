//! `hypergol bench`: a load generator for any remoting broker.
//!
//! One thread drives every connection, and checks each message that it consumes against what it sent.

mod args;
mod consumer;
mod ledger;
mod link;
mod lookups;
mod producer;
mod report;
mod run;
pub mod usage;

use std::io::Write;

use anyhow::ensure;

pub use self::args::{Args, OutputFormat};

pub fn run(args: &Args) -> anyhow::Result<()> {
    let report = run::run(args)?;
    let text = match args.format {
        OutputFormat::Table => report.to_table(),
        OutputFormat::Json => serde_json::to_string_pretty(&report)?,
    };
    writeln!(std::io::stdout(), "{text}")?;
    ensure!(report.faults.is_empty(), "the run had faults: {}", report.faults);
    Ok(())
}
