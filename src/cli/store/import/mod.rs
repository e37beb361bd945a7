//! `hypergol store import`. One thread walks Java's log, and each shard has one that writes its part and then
//! reads all of it back.

mod plan;
mod shard;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use hypergol_bench::OutputFormat;
use hypergol_remoting::record::sys_flag;
use hypergol_shards::offline::Arrival;
use hypergol_shards::uring::wall_ms;
use hypergol_shards::{ShardId, Sort};
use hypergol_tuning::CoreList;
use serde_json::json;

use self::plan::Plan;
use self::shard::Work;
use super::Data;
use super::progress::Progress;
use crate::cli::output::show;
use crate::config::flags::{DEFAULT_RETENTION, DEFAULT_SEGMENT_SIZE, advertised, segment_size};
use crate::java_store::{JavaStore, Pending};
use crate::server::folder::DataFolder;
use crate::server::resources;
use crate::server::settings::{Advertise, DEFAULT_PORT};
use crate::text;

const PIECES_AHEAD: usize = 2;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The Java broker's storePathRootDir
    store: PathBuf,
    #[command(flatten)]
    data: Data,
    /// Its storePathCommitLog, if that is elsewhere
    #[arg(long, value_name = "DIR")]
    commit_log: Option<PathBuf>,
    /// The cores that the broker will have, which decides the number of shards [default: as for serve]
    #[arg(long, value_name = "LIST")]
    cores: Option<CoreList>,
    /// The broker's address, if it will not be the Java broker's. Tools dial the one in a message's offset id
    #[arg(long, value_name = "HOST[:PORT]", value_parser = advertised)]
    advertise: Option<Advertise>,
    /// As for serve
    #[arg(long, value_name = "SIZE", default_value = DEFAULT_SEGMENT_SIZE, value_parser = segment_size)]
    segment_size: ByteSize,
    /// How to print the result
    #[arg(long, value_enum, default_value_t = OutputFormat::Table)]
    format: OutputFormat,
}

#[derive(Debug, Default)]
struct Tally {
    messages: u64,
    oldest_ms: Option<i64>,
    timers: u64,
    halves: u64,
    /// By topic: delayed and half messages whose queue is gone, which Java could not deliver either.
    undeliverable: BTreeMap<String, u64>,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let store = JavaStore::open(
        &args.store,
        &args.commit_log.clone().unwrap_or_else(|| args.store.join("commitlog")),
    )?;
    ensure!(
        !std::path::absolute(&args.data.path)?.starts_with(std::path::absolute(&args.store)?),
        "--data must lie outside the Java store"
    );
    let shard_count = resources::choose_cores(args.cores.clone())?.len();
    let folder = DataFolder::begin(&args.data.path)?;
    let mut plan = Plan::make(&store, &folder, shard_count)?;
    let (catalog, store_host) =
        (plan.catalog.clone(), args.advertise.as_ref().map(|advertise| advertise.store_host(DEFAULT_PORT)));

    let tally = thread::scope(|scope| {
        let (senders, writers): (Vec<_>, Vec<_>) = (0..shard_count)
            .map(|id| {
                let ((sender, work), (folder, catalog)) =
                    (mpsc::sync_channel(PIECES_AHEAD), (&folder, catalog.clone()));
                (
                    sender,
                    scope.spawn(move || {
                        shard::write(
                            folder,
                            ShardId(id as u8),
                            catalog,
                            args.segment_size.as_u64(),
                            store_host,
                            &work,
                        )
                    }),
                )
            })
            .unzip();
        let tally = deal(&store, &mut plan, senders);
        // A writer's failure is the cause of the walk's.
        writers.into_iter().try_for_each(|writer| writer.join().expect("a panic ends the process"))?;
        tally
    })?;
    folder.finish()?;

    for (topic, count) in &tally.undeliverable {
        eprintln!(
            "warning: left out {count} delayed or half messages for {topic:?}, whose queue does not exist"
        );
    }
    plan.left_out.iter().for_each(|topic| {
        eprintln!("warning: left out the queues of {topic:?}, which is not among the broker's topics")
    });
    let default_retention = humantime::parse_duration(DEFAULT_RETENTION)?;
    if let Some(age_ms) = tally
        .oldest_ms
        .map(|oldest_ms| wall_ms() - oldest_ms)
        .filter(|&age_ms| age_ms > default_retention.as_millis() as i64)
    {
        eprintln!(
            "warning: the oldest message is {} old; give serve a longer --retention than its {DEFAULT_RETENTION} to keep it",
            text::span(age_ms)
        );
    }
    let catalog = catalog.load();
    let result = json!({
        "topics": catalog.topic_count(),
        "groups": catalog.group_count(),
        "messages": tally.messages,
        "consumer_offsets": plan.offset_count,
        "delayed_messages": tally.timers,
        "open_transactions": tally.halves,
        "shards": shard_count,
    });
    show(args.format, &result)
}

/// Walks Java's log, and hands each message to its shard.
fn deal<'a>(
    store: &'a JavaStore,
    plan: &mut Plan,
    shards: Vec<mpsc::SyncSender<Work<'a>>>,
) -> anyhow::Result<Tally> {
    let send = |shard: usize, work| shards[shard].send(work).map_err(|_| anyhow!("a shard has stopped"));
    let end = store.log_end().max(store.log.start());
    let (mut walk, mut tally, mut pending) = (store.log.walk(end), Tally::default(), Pending::default());
    let (progress, mut shown) = (Progress::start("Importing", end - walk.position), walk.position);
    while let Some(piece) = walk.next_piece()? {
        let mut shares = vec![Vec::new(); shards.len()];
        for number in 0..piece.record_count() {
            let record = piece.record(number)?;
            pending.observe(&record)?;
            // Java gives a record that is marked so no place in a queue.
            if record.origin.sys_flag & sys_flag::TRANSACTION_PREPARED == 0
                && let Some((queue, shard)) = plan.take(&record)?
            {
                shares[usize::from(shard.0)].push((number, queue));
                tally.messages += 1;
                tally.oldest_ms.get_or_insert(record.store_ms);
            }
        }
        shares
            .into_iter()
            .enumerate()
            .try_for_each(|(shard, share)| send(shard, Work::Append(Arc::clone(&piece), share)))?;
        progress.advance(walk.position - std::mem::replace(&mut shown, walk.position));
    }
    drop(progress);

    let mut held: Vec<Vec<Arrival<'a>>> = shards.iter().map(|_| Vec::new()).collect();
    for waiting in pending.finish(store, |position| store.log.record_at(position), wall_ms())? {
        let topic = String::from_utf8_lossy(waiting.record.topic);
        match plan.locate(&topic, waiting.record.queue_id) {
            Some((queue, shard)) => {
                held[usize::from(shard.0)].push(Arrival {
                    queue,
                    record: waiting.record,
                    hold: Some((waiting.sort, waiting.due_ms)),
                });
                *if waiting.sort == Sort::Timer { &mut tally.timers } else { &mut tally.halves } += 1;
            }
            None => *tally.undeliverable.entry(topic.into()).or_default() += 1,
        }
    }
    eprintln!("Reading it back");
    let endings = plan.endings().context("the commit log and the consume queues disagree")?;
    for (shard, (held, ending)) in held.into_iter().zip(endings).enumerate() {
        send(shard, Work::Finish { held, ending })?;
    }
    Ok(tally)
}
