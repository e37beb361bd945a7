//! `hypergol store`: the commands that work on a data folder itself.

mod backup;
mod findings;
mod import;
mod manifest;
mod opened;
mod progress;
mod restore;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{bail, ensure};
use clap::Subcommand;
use hypergol_bench::OutputFormat;
use serde_json::json;

use self::findings::Findings;
use super::output::{Consent, print, show};
use crate::server::folder::DataFolder;
use crate::server::runtime;

#[derive(Debug, clap::Args)]
pub struct Data {
    /// The data folder
    #[arg(long = "data", value_name = "DIR", env = "HYPERGOL_DATA", default_value = "data")]
    path: PathBuf,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Make a new data folder from the store of a stopped Java broker, which is left as it is
    #[command(after_help = "Example:\n  hypergol store import ~/store --data /var/lib/hypergol")]
    Import(import::Args),
    /// Copy a broker's data as it is at one moment, while it runs. A later run adds only what is new
    #[command(
        after_help = "Example:\n  hypergol store backup /mnt/backups/broker-a --data /var/lib/hypergol --rate 100MiB"
    )]
    Backup(backup::Args),
    /// Make a new data folder from a backup, check it, and say where each queue ends
    #[command(
        after_help = "Example:\n  hypergol store restore /mnt/backups/broker-a --data /var/lib/hypergol"
    )]
    Restore(restore::Args),
    /// Check every record of a stopped broker against its checksum. The exit code is 1 if anything is damaged
    #[command(after_help = "Example:\n  hypergol store verify --data /var/lib/hypergol")]
    Verify(Data),
    /// List the segments and queues of a stopped broker
    #[command(after_help = "Example:\n  hypergol store inspect --data /var/lib/hypergol")]
    Inspect(Data),
    /// Give up what is damaged, so that the broker starts and consumers move past it
    #[command(after_help = "Example:\n  hypergol store repair --data /var/lib/hypergol")]
    Repair {
        #[command(flatten)]
        data: Data,
        #[command(flatten)]
        consent: Consent,
    },
}

impl Data {
    fn check_exists(&self) -> anyhow::Result<()> {
        ensure!(DataFolder::exists(&self.path), "{} is not a hypergol data folder", self.path.display());
        Ok(())
    }

    fn survey(&self) -> anyhow::Result<Findings> {
        self.check_exists()?;
        Findings::gather(DataFolder::lock(&self.path)?)
    }
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        glommio::early_init();
        let (findings, consent) = match self {
            Self::Import(args) => return import::run(&args),
            Self::Backup(args) => return backup::run(&args),
            Self::Restore(args) => return restore::run(&args),
            Self::Inspect(data) => {
                let findings = data.survey()?;
                return show(
                    OutputFormat::Table,
                    &json!({ "segments": findings.segments(), "queues": findings.queues() }),
                );
            }
            Self::Verify(data) => (data.survey()?, None),
            Self::Repair { data, consent } => (data.survey()?, Some(consent)),
        };
        let damage = findings.damage();
        if damage.is_empty() {
            return print(&findings.summary());
        }
        // Even if nobody reads it, the exit code must tell.
        let _ = print(&damage.join("\n"));
        let Some(consent) = consent else {
            bail!("the folder is damaged; restore it, or run hypergol store repair")
        };
        consent.ask("give all of that up for good")?;
        on_ring(findings.repair())?;
        print("repaired")
    }
}

/// Runs it on an executor of the calling thread.
fn on_ring<T>(future: impl Future<Output = anyhow::Result<T>>) -> anyhow::Result<T> {
    runtime::executor(None, Duration::ZERO)?.run(future)
}

/// For writing a file that holds messages, or the salts of their segments.
fn private_file() -> std::fs::OpenOptions {
    let mut options = std::fs::File::options();
    std::os::unix::fs::OpenOptionsExt::mode(options.write(true).create(true), 0o600);
    options
}
