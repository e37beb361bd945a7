//! `hypergol store backup`. It only reads the broker's files, and asks nothing of the broker.
//!
//! Retention may drop a segment before it is copied. Then the round is made again at a later moment, which
//! keeps all that was copied, and so is much shorter.

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use hypergol_bench::OutputFormat;
use hypergol_shards::StoreError;
use hypergol_shards::host::{Access, Disk, File, PAGE_BYTES};
use hypergol_shards::offline::cut::{Listing, Stretch};
use hypergol_shards::uring::{Folder, wall_ms};
use serde_json::json;

use super::manifest::{self, Manifest, Saved};
use super::progress::Progress;
use super::{Data, on_ring, private_file};
use crate::cli::output::show;
use crate::server::folder::{CATALOG, DataFolder, create_durably, log_names};
use crate::text;

const MAX_ROUNDS: usize = 20;
/// A write of the broker's may wait behind one read, so they are small.
const READ_BYTES: u64 = 256 << 10;
/// Otherwise the kernel would write all at once, and unpaced.
const SYNC_BYTES: u64 = 4 << 20;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The backup's folder. It holds one backup, which each run brings up to date
    to: PathBuf,
    #[command(flatten)]
    data: Data,
    /// How much to read a second. It must be more than the broker writes
    #[arg(long, value_name = "SIZE", default_value = "200MiB")]
    rate: ByteSize,
    /// How to print the result
    #[arg(long, value_enum, default_value_t = OutputFormat::Table)]
    format: OutputFormat,
}

struct Backup<'a> {
    source: PathBuf,
    to: &'a Path,
    /// By the copy's name.
    saved: HashMap<String, Saved>,
    copied_bytes: u64,
    pace: Pace,
}

struct Pace {
    bytes_per_second: u64,
    free_at: Cell<Instant>,
}

impl Pace {
    fn spend(&self, bytes: u64) {
        // A little credit, since sleeps are longer than asked for.
        let earliest = Instant::now() - Duration::from_millis(10);
        self.free_at.update(|at| {
            at.max(earliest) + Duration::from_secs_f64(bytes as f64 / self.bytes_per_second as f64)
        });
        std::thread::sleep(self.free_at.get() - Instant::now());
    }
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    args.data.check_exists()?;
    DataFolder::check_is_finished(&args.data.path)?;
    ensure!(args.rate >= ByteSize::mib(1), "--rate must be at least 1MiB");
    ensure!(
        !DataFolder::exists(&args.to),
        "{} is a data folder; a backup needs a folder of its own",
        args.to.display()
    );
    create_durably(&args.to).with_context(|| format!("cannot create {}", args.to.display()))?;
    let (_lock, source, earlier) =
        (manifest::lock(&args.to)?, args.data.path.canonicalize()?, Manifest::read(&args.to)?);
    if let Some(other) = earlier.as_ref().map(|earlier| &earlier.source).filter(|&other| *other != source) {
        bail!(
            "{} holds the backup of {}; give this one a folder of its own",
            args.to.display(),
            other.display()
        );
    }
    let is_there =
        |saved: &Saved| args.to.join(saved.copy_name()).metadata().is_ok_and(|copy| copy.len() >= saved.len);
    let saved = earlier
        .into_iter()
        .flat_map(|earlier| earlier.segments)
        .filter(is_there)
        .map(|saved| (saved.copy_name(), saved))
        .collect();
    let pace = Pace { bytes_per_second: args.rate.as_u64(), free_at: Cell::new(Instant::now()) };
    let mut backup = Backup { source, to: &args.to, saved, copied_bytes: 0, pace };

    let manifest = on_ring(async {
        for _ in 0..MAX_ROUNDS {
            match backup.round().await {
                Ok(Some(manifest)) => return Ok(manifest),
                Ok(None) => {}
                Err(StoreError::Io(error)) if error.kind() == io::ErrorKind::NotFound => {}
                Err(error) => return Err(anyhow::Error::new(error).context("cannot make the backup")),
            }
        }
        bail!("retention drops segments faster than they are copied; raise --rate")
    })?;
    manifest.write(&args.to).with_context(|| format!("cannot write to {}", args.to.display()))?;
    let bytes: u64 = manifest.segments.iter().map(|saved| saved.len).sum();
    show(
        args.format,
        &json!({ "as_of": text::time(manifest.time_ms), "bytes": bytes, "copied_bytes": backup.copied_bytes }),
    )
}

impl Backup<'_> {
    /// `None`, like `NotFound`, means that a segment was dropped meanwhile.
    async fn round(&mut self) -> Result<Option<Manifest>, StoreError> {
        let logs: Vec<String> = log_names(&self.source).collect();
        let folder = |log: &str| Folder::new(self.source.join(log));
        let mut listings = Vec::new();
        for log in logs.iter().filter(|&log| log != CATALOG) {
            listings.push((log, Listing::of(&folder(log)).await?));
        }
        // All that was acknowledged when the round began is stamped before this.
        let time_ms = wall_ms() + 1;
        std::thread::sleep(Duration::from_millis(2));

        let mut wanted = Vec::new();
        for (log, listing) in listings {
            let stretches = listing.cut(&folder(log), time_ms, |bytes| self.pace.spend(bytes)).await?;
            wanted
                .extend(stretches.into_iter().enumerate().map(|(age, stretch)| (age, log.as_str(), stretch)));
        }
        // After the shards, which must not know of more topics than it does.
        let catalog = Listing::of(&folder(CATALOG)).await?.cut(&folder(CATALOG), i64::MAX, drop).await?;
        wanted.extend(catalog.into_iter().map(|stretch| (0, CATALOG, stretch)));
        // The oldest of each shard first, as retention takes them.
        wanted.sort_by_key(|&(age, ..)| age);

        let starts: Vec<_> = wanted
            .into_iter()
            .map(|(_, log, stretch)| (self.start_for(log, &stretch), stretch.len))
            .collect();
        let progress = Progress::start("Copying", starts.iter().map(|(start, len)| len - start.len).sum());
        let (mut segments, mut is_whole) = (Vec::new(), true);
        for (start, len) in starts {
            match self.extend(start, len, &progress).await? {
                Some(saved) => {
                    self.saved.insert(saved.copy_name(), saved.clone());
                    segments.push(saved);
                }
                None => is_whole = false,
            }
        }
        Ok(is_whole.then(|| Manifest::new(self.source.clone(), time_ms, logs, segments)))
    }

    /// What there is of it already. A copy that is longer, as after a power cut in async mode, is of no use.
    fn start_for(&self, log: &str, stretch: &Stretch) -> Saved {
        let nothing =
            Saved { log: log.into(), name: stretch.name.clone(), salt: stretch.salt, len: 0, crc: 0 };
        self.saved
            .get(&nothing.copy_name())
            .filter(|saved| saved.len <= stretch.len)
            .cloned()
            .unwrap_or(nothing)
    }

    async fn extend(&mut self, mut saved: Saved, len: u64, progress: &Progress) -> io::Result<Option<Saved>> {
        if saved.len == len {
            return Ok(Some(saved));
        }
        let folder = self.source.join(&saved.log);
        let file = match Folder::new(folder.clone()).open(&saved.name, Access::Read).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let copy = private_file().open(self.to.join(saved.copy_name()))?;
        let mut crc = crc32fast::Hasher::new_with_initial(saved.crc);
        while saved.len < len {
            let start = saved.len - saved.len % READ_BYTES;
            let end = len.min(start + READ_BYTES);
            let pages = file.read(start, (end - start).next_multiple_of(PAGE_BYTES) as usize).await?;
            // A segment loses its name before it is used again, so with the name these bytes were its own.
            if !folder.join(&saved.name).try_exists()? {
                return Ok(None);
            }
            let bytes = pages
                .get((saved.len - start) as usize..(end - start) as usize)
                .ok_or(io::ErrorKind::UnexpectedEof)?;
            copy.write_all_at(bytes, saved.len)?;
            crc.update(bytes);
            if end == len || end.is_multiple_of(SYNC_BYTES) {
                copy.sync_data()?;
            }
            (saved.len, self.copied_bytes) = (end, self.copied_bytes + bytes.len() as u64);
            progress.advance(bytes.len() as u64);
            self.pace.spend(bytes.len() as u64);
        }
        Ok(Some(Saved { crc: crc.finalize(), ..saved }))
    }
}
