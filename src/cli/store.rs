//! `hypergol store`: check, describe and repair the data folder of a stopped broker.

use std::io::{self, IsTerminal, Write};
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, bail, ensure};
use bytesize::ByteSize;
use clap::Subcommand;
use comfy_table::{Table, presets};
use futures::executor::block_on;
use hypergol_shards::catalog::{self, Catalog, CatalogStore};
use hypergol_shards::offline::{self, Damage, MappedFolder, Survey};
use hypergol_shards::uring::{Folder, SystemClock};
use hypergol_shards::{Config, Handle, Outbox, Outcome, QueueKey, Request, Shard, ShardId, Ticket, Verdict};

use crate::server::folder::DataFolder;
use crate::server::runtime;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The data folder
    #[arg(long, value_name = "DIR", default_value = "data")]
    data: PathBuf,
}

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Check every record against its checksum. The exit code is 1 if anything is damaged
    #[command(after_help = "Example:\n  hypergol store verify --data /var/lib/hypergol")]
    Verify(Args),
    /// List the segments and queues
    #[command(after_help = "Example:\n  hypergol store inspect --data /var/lib/hypergol")]
    Inspect(Args),
    /// Give up what is damaged, so that the broker starts and consumers move past it
    #[command(after_help = "Example:\n  hypergol store repair --data /var/lib/hypergol")]
    Repair {
        #[command(flatten)]
        args: Args,
        /// Do not ask first
        #[arg(long)]
        yes: bool,
    },
}

struct Findings {
    folder: DataFolder,
    catalog: Catalog,
    catalog_damage: Vec<(String, Damage)>,
    shards: Vec<(ShardId, Survey)>,
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        let (Self::Verify(args) | Self::Inspect(args) | Self::Repair { args, .. }) = &self;
        let findings = Findings::gather(args)?;
        let mut out = io::stdout();
        if matches!(self, Self::Inspect(_)) {
            return Ok(writeln!(out, "{}", findings.contents())?);
        }
        let damage = findings.damage();
        if damage.is_empty() {
            let messages: u64 = findings
                .shards
                .iter()
                .flat_map(|(_, survey)| &survey.segments)
                .map(|segment| segment.messages)
                .sum();
            return Ok(writeln!(
                out,
                "{messages} messages in {} shards, and no damage",
                findings.shards.len()
            )?);
        }
        writeln!(out, "{}", damage.join("\n"))?;
        let Self::Repair { yes, .. } = self else {
            bail!("the folder is damaged; restore it, or run hypergol store repair")
        };
        if !yes {
            ensure!(io::stdin().is_terminal(), "repair gives all of that up for good; pass --yes to agree");
            eprint!("Give all of that up for good? [y/N] ");
            ensure!(
                io::stdin()
                    .lines()
                    .next()
                    .transpose()?
                    .is_some_and(|line| line.trim().eq_ignore_ascii_case("y")),
                "nothing was changed"
            );
        }
        runtime::executor(None, Duration::ZERO)?.run(findings.repair())?;
        Ok(writeln!(out, "repaired")?)
    }
}

impl Findings {
    fn gather(args: &Args) -> anyhow::Result<Self> {
        ensure!(DataFolder::exists(&args.data), "{} is not a hypergol data folder", args.data.display());
        let folder = DataFolder::lock(&args.data)?;
        // SAFETY: we hold the lock, and repair changes files only after these are dropped.
        let mapped = |path: PathBuf| unsafe { MappedFolder::new(path) };
        let catalog_damage = block_on(offline::survey(&mapped(folder.catalog_path())))?.damage;
        let catalog = block_on(catalog::salvage(&mapped(folder.catalog_path())))?;
        let mut shards = Vec::new();
        for id in (0..=u8::MAX).map(ShardId).filter(|&id| folder.shard_path(id).is_dir()) {
            let mut survey = block_on(offline::survey(&mapped(folder.shard_path(id))))?;
            survey.damage.retain(|(_, damage)| match damage {
                Damage::Messages { queue, .. } | Damage::Held { queue, .. } => {
                    catalog.topic_by_id(queue.topic).is_some()
                }
                _ => true,
            });
            shards.push((id, survey));
        }
        Ok(Self { folder, catalog, catalog_damage, shards })
    }

    fn queue_name(&self, key: QueueKey) -> Option<String> {
        self.catalog.topic_by_id(key.topic).map(|topic| format!("{} queue {}", topic.name, key.queue))
    }

    /// A line for each loss.
    fn damage(&self) -> Vec<String> {
        let of_catalog = self.catalog_damage.iter().map(|(file, _)| {
            let path = self.folder.catalog_path().join(file);
            format!(
                "{}: changes of topics or groups are damaged; a topic that one created loses its messages",
                path.display()
            )
        });
        let of_shards = self
            .shards
            .iter()
            .flat_map(|(id, survey)| survey.damage.iter().map(move |found| (id, found)))
            .map(|(&id, (file, damage))| {
                let name = |queue: &QueueKey| self.queue_name(*queue).unwrap_or_default();
                let what = match damage {
                    Damage::SegmentHeader => "its header is damaged, so all of it is lost".to_owned(),
                    Damage::Index => "it is damaged, and will be rebuilt without loss".to_owned(),
                    Damage::Messages { queue, offsets } => format!(
                        "offsets {} to {} of {} are lost",
                        offsets.start,
                        offsets.end - 1,
                        name(queue)
                    ),
                    Damage::Held { queue, id } => {
                        format!("the delayed or half message at position {id}, for {}, is lost", name(queue))
                    }
                    Damage::State(position) => format!(
                        "consumer offsets, locks, delayed or half messages at position {position} may be lost"
                    ),
                };
                format!("{}: {what}", self.folder.shard_path(id).join(file).display())
            });
        of_catalog.chain(of_shards).collect()
    }

    fn contents(&self) -> String {
        let time = |ms: i64| {
            humantime::format_rfc3339_seconds(
                SystemTime::UNIX_EPOCH + Duration::from_millis(ms.max(0) as u64),
            )
            .to_string()
        };
        let (mut segments, mut queues) = (Table::new(), Table::new());
        segments
            .load_preset(presets::NOTHING)
            .set_header(["SHARD", "SEGMENT", "SIZE", "BATCHES", "MESSAGES", "FIRST", "LAST"]);
        queues.load_preset(presets::NOTHING).set_header(["SHARD", "QUEUE", "MIN", "MAX"]);
        for (ShardId(id), survey) in &self.shards {
            for segment in &survey.segments {
                let [first, last] = segment
                    .times_ms
                    .as_ref()
                    .map_or(["-"; 2].map(String::from), |times| [times.start, times.end].map(time));
                let counts = [segment.batches, segment.messages].map(|count| count.to_string());
                segments.add_row(
                    [id.to_string(), segment.name.clone(), ByteSize(segment.bytes).to_string()]
                        .into_iter()
                        .chain(counts)
                        .chain([first, last]),
                );
            }
            for (name, offsets) in
                survey.queues.iter().filter_map(|(&key, offsets)| Some((self.queue_name(key)?, offsets)))
            {
                queues.add_row([id.to_string(), name, offsets.start.to_string(), offsets.end.to_string()]);
            }
        }
        format!("{}\n\n{}", segments.trim_fmt(), queues.trim_fmt())
    }

    async fn repair(&self) -> anyhow::Result<()> {
        let catalog_folder = Folder::new(self.folder.catalog_path());
        let store = if self.catalog_damage.is_empty() {
            CatalogStore::open(catalog_folder).await?
        } else {
            CatalogStore::replace(catalog_folder, self.catalog.clone(), self.shards.len()).await?
        };
        for (id, survey) in self.shards.iter().filter(|(_, survey)| !survey.damage.is_empty()) {
            let (path, mut requests) = (self.folder.shard_path(*id), Vec::new());
            for (file, damage) in &survey.damage {
                match damage.clone() {
                    Damage::SegmentHeader => {
                        std::fs::rename(path.join(file), path.join(file).with_extension("damaged"))?
                    }
                    Damage::Index => std::fs::remove_file(path.join(file))?,
                    Damage::Messages { queue, offsets } => requests.push(Request::GiveUp { queue, offsets }),
                    Damage::Held { id: held, .. } => requests
                        .push(Request::Settle { handle: Handle::new(*id, held), verdict: Verdict::GiveUp }),
                    // Any write will do: the stop after it restates whatever is left.
                    Damage::State(_) => requests.push(Request::Unlock { owner: "".into(), keys: Vec::new() }),
                }
            }
            let outbox = Rc::new(Outbox::default());
            let shard = Shard::open(
                Config::offline(*id),
                Folder::new(path),
                SystemClock::default(),
                Arc::clone(store.shared()),
                Rc::clone(&outbox),
            )
            .await?;
            let give_up = async {
                let (count, mut answers, mut fresh) = (requests.len(), Vec::new(), Vec::new());
                shard.submit(requests.into_iter().map(|request| (Ticket::default(), request)));
                while answers.len() < count {
                    outbox.take(&mut fresh).await;
                    answers.extend(fresh.drain(..).filter(|answer| answer.ticket != Ticket::NOBODY));
                }
                shard.stop();
                answers.iter().all(|answer| answer.outcome == Outcome::Done)
            };
            let (ended, is_done) = futures::join!(shard.run(), give_up);
            ended.ok().filter(|()| is_done).with_context(|| format!("cannot write shard {}", id.0))?;
        }
        Ok(())
    }
}
