//! `hypergol store import`. One thread walks Java's log, and each shard has one that writes its part and then
//! reads all of it back.

mod plan;
mod shard;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use hypergol_bench::OutputFormat;
use hypergol_remoting::record::{Host, MAX_PROPERTIES_BYTES, Record, sys_flag};
use hypergol_shards::offline::Arrival;
use hypergol_shards::uring::wall_ms;
use hypergol_shards::{MAX_APPEND_BYTES, ShardId, Sort};
use hypergol_tuning::CoreList;
use serde_json::json;

use self::plan::Plan;
use self::shard::Work;
use super::Data;
use super::progress::Progress;
use crate::cli::output::show;
use crate::config::flags::{DEFAULT_RETENTION, DEFAULT_SEGMENT_SIZE, advertised, segment_size};
use crate::handlers::CHECK_HEADROOM_BYTES;
use crate::java_store::{JavaStore, Pending};
use crate::server::folder::DataFolder;
use crate::server::resources;
use crate::server::settings::{Advertise, DEFAULT_PORT};
use crate::text;

const PARCEL_BYTES: usize = 2 << 20;
const PARCELS_AHEAD: usize = 4;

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
                    (mpsc::sync_channel(PARCELS_AHEAD), (&folder, catalog.clone()));
                (
                    sender,
                    scope.spawn(move || {
                        shard::write(folder, ShardId(id as u8), catalog, args.segment_size.as_u64(), &work)
                    }),
                )
            })
            .unzip();
        let tally = deal(&store, &mut plan, store_host, senders);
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
    store_host: Option<Host>,
    shards: Vec<mpsc::SyncSender<Work<'a>>>,
) -> anyhow::Result<Tally> {
    let send = |shard: ShardId, work| {
        shards[usize::from(shard.0)].send(work).map_err(|_| anyhow!("a shard has stopped"))
    };
    let arrival = |queue, mut record: Record<'a>, hold: Option<(Sort, i64)>| {
        let most_properties = MAX_PROPERTIES_BYTES - if hold.is_some() { CHECK_HEADROOM_BYTES } else { 0 };
        let fits = record.encoded_len() <= MAX_APPEND_BYTES && record.properties.len() <= most_properties;
        ensure!(fits, "the message at position {} is larger than hypergol can store", record.log_offset);
        record.origin.store_host = store_host.unwrap_or(record.origin.store_host);
        Ok(Arrival { queue, record, hold })
    };
    let (start, end) = (store.log.start(), store.log_end().max(store.log.start()));
    let (progress, mut shown) = (Progress::start("Importing", end - start), start);
    let (mut tally, mut pending) = (Tally::default(), Pending::default());
    let mut parcels: Vec<(Vec<Arrival<'a>>, usize)> = shards.iter().map(|_| Default::default()).collect();
    store.log.walk(end, |record| {
        pending.observe(&record)?;
        // Java gives these no place in a queue.
        let is_in_queue = record.origin.sys_flag & sys_flag::TRANSACTION_PREPARED == 0;
        let Some((queue, shard)) = is_in_queue.then(|| plan.take(&record)).transpose()?.flatten() else {
            return Ok(());
        };
        tally.messages += 1;
        tally.oldest_ms.get_or_insert(record.store_ms);
        let (parcel, bytes) = &mut parcels[usize::from(shard.0)];
        parcel.push(arrival(queue, record, None)?);
        *bytes += record.encoded_len() + size_of::<Arrival<'_>>();
        if *bytes >= PARCEL_BYTES {
            *bytes = 0;
            send(shard, Work::Append(std::mem::replace(parcel, Vec::with_capacity(parcel.len()))))?;
            progress.advance(record.log_offset - std::mem::replace(&mut shown, record.log_offset));
        }
        Ok(())
    })?;
    drop(progress);

    let mut held: Vec<Vec<Arrival<'a>>> = shards.iter().map(|_| Vec::new()).collect();
    for waiting in pending.finish(store, wall_ms())? {
        let topic = String::from_utf8_lossy(waiting.record.topic);
        match plan.locate(&topic, waiting.record.queue_id) {
            Some((queue, shard)) => {
                held[usize::from(shard.0)].push(arrival(
                    queue,
                    waiting.record,
                    Some((waiting.sort, waiting.due_ms)),
                )?);
                *if waiting.sort == Sort::Timer { &mut tally.timers } else { &mut tally.halves } += 1;
            }
            None => *tally.undeliverable.entry(topic.into()).or_default() += 1,
        }
    }
    eprintln!("Reading it back");
    let endings = plan.endings().context("the commit log and the consume queues disagree")?;
    for (number, ((parcel, _), (held, ending))) in
        parcels.into_iter().zip(held.into_iter().zip(endings)).enumerate()
    {
        send(ShardId(number as u8), Work::Append(parcel))?;
        send(ShardId(number as u8), Work::Finish { held, ending })?;
    }
    Ok(tally)
}
