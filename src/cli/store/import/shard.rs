//! Writing one shard of an import, and checking it.

use std::sync::mpsc::Receiver;

use anyhow::{Context, bail, ensure};
use hypergol_remoting::record::body_crc;
use hypergol_shards::catalog::SharedCatalog;
use hypergol_shards::offline::{Arrival, Filler};
use hypergol_shards::uring::wall_ms;
use hypergol_shards::{Outcome, Request, ShardId};

use super::plan::Ending;
use crate::cli::store::on_ring;
use crate::cli::store::opened::OpenedShard;
use crate::server::folder::DataFolder;

pub enum Work<'a> {
    Append(Vec<Arrival<'a>>),
    Finish { held: Vec<Arrival<'a>>, ending: Ending },
}

/// If the work stops short, the reason is the sender's to tell.
pub fn write(
    folder: &DataFolder,
    id: ShardId,
    catalog: SharedCatalog,
    segment_bytes: u64,
    work: &Receiver<Work<'_>>,
) -> anyhow::Result<()> {
    let cannot_write = || format!("cannot write {}", folder.shard_path(id).display());
    on_ring(async {
        let mut filler = Filler::new(id, folder.shard(id, false)?, &catalog.load(), segment_bytes);
        // Nothing else runs on this executor, so it may block.
        for work in work {
            match work {
                Work::Append(arrivals) => {
                    filler.append(checked(&arrivals)?).await.with_context(cannot_write)?
                }
                Work::Finish { held, ending } => {
                    let ends: Vec<_> =
                        ending.queues.iter().map(|(key, offsets)| (*key, offsets.end)).collect();
                    filler
                        .finish(&ends, &ending.offsets, checked(&held)?, wall_ms())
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

fn checked<'a, 'b>(arrivals: &'a [Arrival<'b>]) -> anyhow::Result<&'a [Arrival<'b>]> {
    match arrivals
        .iter()
        .map(|arrival| &arrival.record)
        .find(|record| body_crc(record.body) != record.body_crc)
    {
        Some(record) => bail!(
            "the message at position {} of Java's log, offset {} of {} queue {}, fails its checksum",
            record.log_offset,
            record.queue_offset,
            record.topic.escape_ascii(),
            record.queue_id
        ),
        None => Ok(arrivals),
    }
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
