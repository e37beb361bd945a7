//! Writing one shard of an import, and checking it.

use std::sync::Arc;
use std::sync::mpsc::Receiver;

use anyhow::{Context, bail, ensure};
use hypergol_remoting::record::{Host, MAX_PROPERTIES_BYTES, Record, body_crc};
use hypergol_shards::catalog::SharedCatalog;
use hypergol_shards::offline::{Arrival, Filler};
use hypergol_shards::uring::wall_ms;
use hypergol_shards::{MAX_APPEND_BYTES, Outcome, QueueKey, Request, ShardId};

use super::plan::Ending;
use crate::cli::store::on_ring;
use crate::cli::store::opened::OpenedShard;
use crate::handlers::CHECK_HEADROOM_BYTES;
use crate::java_store::Piece;
use crate::server::folder::DataFolder;

pub enum Work<'a> {
    /// With the numbers of the shard's own records in it.
    Append(Arc<Piece>, Vec<(usize, QueueKey)>),
    Finish {
        held: Vec<Arrival<'a>>,
        ending: Ending,
    },
}

/// If the work stops short, the reason is the sender's to tell.
pub fn write(
    folder: &DataFolder,
    id: ShardId,
    catalog: SharedCatalog,
    segment_bytes: u64,
    store_host: Option<Host>,
    work: &Receiver<Work<'_>>,
) -> anyhow::Result<()> {
    let cannot_write = || format!("cannot write {}", folder.shard_path(id).display());
    on_ring(async {
        let mut filler = Filler::new(id, folder.shard(id, false)?, &catalog.load(), segment_bytes);
        // Nothing else runs on this executor, so it may block.
        for work in work {
            match work {
                Work::Append(piece, share) => {
                    let arrivals = share.into_iter().map(|(number, queue)| {
                        admit(Arrival { queue, record: piece.record(number)?, hold: None }, store_host)
                    });
                    filler
                        .append(&arrivals.collect::<anyhow::Result<Vec<_>>>()?)
                        .await
                        .with_context(cannot_write)?;
                }
                Work::Finish { held, ending } => {
                    let held = held
                        .into_iter()
                        .map(|arrival| admit(arrival, store_host))
                        .collect::<anyhow::Result<Vec<_>>>()?;
                    let ends: Vec<_> =
                        ending.queues.iter().map(|(key, offsets)| (*key, offsets.end)).collect();
                    filler
                        .finish(&ends, &ending.offsets, &held, wall_ms())
                        .await
                        .with_context(cannot_write)?;
                    let shard = OpenedShard::open(folder, id, catalog).await?;
                    return verify(&shard, &ending, held.len())
                        .await
                        .with_context(|| format!("shard {} does not read back as it was written", id.0));
                }
            }
        }
        Ok(())
    })
}

fn admit(mut arrival: Arrival<'_>, store_host: Option<Host>) -> anyhow::Result<Arrival<'_>> {
    let record = &mut arrival.record;
    record.origin.store_host = store_host.unwrap_or(record.origin.store_host);
    let most_properties =
        MAX_PROPERTIES_BYTES - if arrival.hold.is_some() { CHECK_HEADROOM_BYTES } else { 0 };
    let fault = if body_crc(record.body) != record.body_crc {
        "fails its checksum"
    } else if record.encoded_len() > MAX_APPEND_BYTES || record.properties.len() > most_properties {
        "is larger than hypergol can store"
    } else {
        return Ok(arrival);
    };
    let Record { log_offset, queue_id, topic, .. } = record;
    bail!(
        "the message at position {log_offset} of Java's log, for {} queue {queue_id}, {fault}",
        topic.escape_ascii()
    )
}

/// Recovery has read every record, and counted those that fail their checksums.
async fn verify(shard: &OpenedShard, ending: &Ending, held_count: usize) -> anyhow::Result<()> {
    let requests = vec![
        Request::Describe(ending.queues.iter().map(|&(key, _)| (key, None)).collect()),
        Request::Describe(ending.offsets.iter().map(|(key, _)| (key.queue, Some(key.group))).collect()),
        Request::ReadMeters(Box::default()),
    ];
    let [Outcome::Standings(queues), Outcome::Standings(offsets), Outcome::Vitals(vitals)] =
        &shard.ask(requests).await[..]
    else {
        bail!("it does not answer");
    };
    ensure!(vitals.work.damage_found == 0, "{} records are damaged", vitals.work.damage_found);
    ensure!(
        queues
            .iter()
            .map(|queue| queue.min..queue.max)
            .eq(ending.queues.iter().map(|(_, offsets)| offsets.clone())),
        "the queues differ"
    );
    ensure!(
        offsets
            .iter()
            .map(|queue| queue.committed)
            .eq(ending.offsets.iter().map(|&(_, offset)| Some(offset))),
        "the consumer offsets differ"
    );
    ensure!(vitals.held.values().sum::<u64>() == held_count as u64, "the delayed and half messages differ");
    Ok(())
}
