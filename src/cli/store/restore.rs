//! `hypergol store restore`.

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hypergol_bench::OutputFormat;
use serde_json::json;

use super::findings::Findings;
use super::manifest::{self, Manifest, Saved};
use super::progress::Progress;
use super::{Data, private_file};
use crate::cli::output::show;
use crate::server::folder::{DataFolder, create_durably};
use crate::text;

const BUFFER_BYTES: usize = 1 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The backup's folder
    from: PathBuf,
    #[command(flatten)]
    data: Data,
    /// How to print the result
    #[arg(long, value_enum, default_value_t = OutputFormat::Table)]
    format: OutputFormat,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let _lock = manifest::lock(&args.from)?;
    let manifest = Manifest::read(&args.from)?
        .with_context(|| format!("{} holds no finished backup", args.from.display()))?;
    let folder = DataFolder::begin(&args.data.path)?;
    manifest.logs.iter().try_for_each(|log| create_durably(&folder.path().join(log)))?;
    let progress = Progress::start("Restoring", manifest.segments.iter().map(|saved| saved.len).sum());
    for saved in &manifest.segments {
        let from = args.from.join(saved.copy_name());
        copy(&from, &folder.path().join(&saved.log), saved, &progress)
            .with_context(|| format!("cannot restore {}", from.display()))?;
    }
    drop(progress);

    eprintln!("Checking every record");
    let findings = Findings::gather(folder)?;
    findings.folder.finish()?;
    let damage = findings.damage();
    ensure!(
        damage.is_empty(),
        "it is restored, but was damaged before the backup; run hypergol store repair\n{}",
        damage.join("\n")
    );
    show(
        args.format,
        &json!({ "as_of": text::time(manifest.time_ms), "checked": findings.summary(), "queues": findings.queues() }),
    )
}

fn copy(from: &Path, log: &Path, saved: &Saved, progress: &Progress) -> anyhow::Result<()> {
    let mut source = BufReader::with_capacity(BUFFER_BYTES, File::open(from)?.take(saved.len));
    let (mut file, mut crc) = (private_file().open(log.join(&saved.name))?, crc32fast::Hasher::new());
    while let bytes @ [_, ..] = source.fill_buf()? {
        let len = bytes.len();
        file.write_all(bytes)?;
        crc.update(bytes);
        source.consume(len);
        progress.advance(len as u64);
    }
    ensure!(
        source.get_ref().limit() == 0 && crc.finalize() == saved.crc,
        "it has changed since the backup was made"
    );
    file.sync_all()?;
    Ok(File::open(log)?.sync_all()?)
}
