//! The metrics that are ours alone. Shards that share a core show the same figures for it.

use std::sync::atomic::Ordering;
use std::time::Duration;

use hypergol_shards::ShardId;
use hypergol_shards::meters::{CacheReads, Times, Work};

use super::exposition::{Exposition, Rows};
use crate::admin::Admin;
use crate::admin::ledger::Ledger;

const MICROS: f64 = 1e6;

struct Shard {
    work: Work,
    reads: CacheReads,
    messages: u64,
    stored_bytes: u64,
    is_full: bool,
    stalls: Times,
    cpu: Duration,
    mailbox_depth: usize,
}

pub(super) fn write(admin: &Admin, ledger: &Ledger, out: &mut Exposition) {
    let names: Vec<String> = (0..ledger.shards.len()).map(|shard| shard.to_string()).collect();
    let shards = Rows::new(ledger.shards.iter().enumerate().map(|(number, shard)| {
        let (vitals, core) = (&shard.vitals, admin.node.core_of(ShardId(number as u8)));
        let figures = Shard {
            work: vitals.work,
            reads: vitals.cache_reads,
            messages: shard.put.total.messages,
            stored_bytes: vitals.stored_bytes,
            is_full: vitals.is_full,
            stalls: ledger.cores[core.0].stalls,
            cpu: ledger.cores[core.0].cpu,
            mailbox_depth: admin.node.mailbox_depth(core),
        };
        ([("shard", &*names[number])], figures)
    }));
    out.histogram(
        "hypergol_commit_duration_seconds",
        "From encoding a batch to committing it",
        &shards,
        MICROS,
        |shard| &shard.work.commit_times,
    );
    out.histogram("hypergol_batch_size_bytes", "What one write puts in the log", &shards, 1.0, |shard| {
        &shard.work.batch_sizes
    });
    out.histogram(
        "hypergol_loop_stall_seconds",
        "How late a timer of the shard's core is",
        &shards,
        MICROS,
        |shard| &shard.stalls,
    );
    out.gauge("hypergol_mailbox_depth", "Hand-overs that wait for the shard's core", &shards, |shard| {
        shard.mailbox_depth
    });
    out.counter("hypergol_core_cpu_seconds_total", "CPU time of the shard's core", &shards, |shard| {
        shard.cpu.as_secs_f64()
    });
    out.counter("hypergol_messages_in_total", "Messages stored", &shards, |shard| shard.messages);
    out.gauge("hypergol_stored_bytes", "Segments and their indexes", &shards, |shard| shard.stored_bytes);
    out.gauge("hypergol_full", "1 while sends are refused for lack of space", &shards, |shard| {
        u8::from(shard.is_full)
    });
    out.counter(
        "hypergol_damage_found_total",
        "Damaged records and batches that were met",
        &shards,
        |shard| shard.work.damage_found,
    );
    out.counter(
        "hypergol_cache_misses_total",
        "Reads of a record that waited for the disk",
        &shards,
        |shard| shard.reads.missed,
    );

    let hits = Rows::new(ledger.shards.iter().zip(&names).flat_map(|(shard, name)| {
        let CacheReads { tail, blocks, .. } = shard.vitals.cache_reads;
        [("tail", tail), ("block", blocks)]
            .map(|(cache, count)| ([("shard", &**name), ("cache", cache)], count))
    }));
    out.counter("hypergol_cache_hits_total", "Records read from memory", &hits, |&count| count);

    let broker =
        Rows::one(&[], (admin.settings().disk_space(), admin.node.connection_count.load(Ordering::Relaxed)));
    out.gauge("hypergol_disk_size_bytes", "Of the data folder's file system", &broker, |(disk, _)| {
        disk.total
    });
    out.gauge("hypergol_disk_free_bytes", "Of the data folder's file system", &broker, |(disk, _)| disk.free);
    out.gauge("hypergol_connections", "Remoting connections", &broker, |&(_, connections)| connections);
}
