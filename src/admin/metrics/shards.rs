//! The metrics that are ours alone. Shards that share a core show the same figures for it.

use std::sync::atomic::Ordering;

use hypergol_shards::ShardId;
use hypergol_shards::meters::Vitals;

use super::exposition::Exposition;
use super::exposition::Kind::{self, Counter, Gauge, Histogram};
use crate::admin::Admin;
use crate::admin::ledger::Ledger;
use crate::core::CoreId;

const MICROS: f64 = 1e6;

pub(super) fn write(admin: &Admin, ledger: &Ledger, out: &mut Exposition<'_>) {
    let names: Vec<String> = (0..ledger.shards.len()).map(|shard| shard.to_string()).collect();
    let shards = || {
        let numbered = ledger.shards.iter().zip(&names).enumerate();
        numbered.map(|(number, (shard, name))| {
            ([("shard", name.as_str())], shard, admin.node.core_of(ShardId(number as u8)))
        })
    };

    out.family("hypergol_commit_duration_seconds", Histogram, "From encoding a batch to committing it");
    shards().for_each(|(labels, shard, _)| out.histogram(&labels, &shard.vitals.work.commit_times, MICROS));
    out.family("hypergol_batch_size_bytes", Histogram, "What one write puts in the log");
    shards().for_each(|(labels, shard, _)| out.histogram(&labels, &shard.vitals.work.batch_sizes, 1.0));
    out.family(
        "hypergol_loop_stall_seconds",
        Histogram,
        "How late a timer of the shard's core is, ten times a second",
    );
    shards().for_each(|(labels, _, core)| out.histogram(&labels, &ledger.cores[core.0].stalls, MICROS));
    out.family("hypergol_messages_in_total", Counter, "Messages stored");
    shards().for_each(|(labels, shard, _)| out.sample(&labels, shard.put.total.messages));
    out.family("hypergol_cache_hits_total", Counter, "Records read from memory");
    for ([label], shard, _) in shards() {
        out.sample(&[label, ("cache", "tail")], shard.vitals.cache_reads.tail);
        out.sample(&[label, ("cache", "block")], shard.vitals.cache_reads.blocks);
    }

    let mut each = |name, kind: Kind, help, value: &dyn Fn(&Vitals, CoreId) -> f64| {
        out.family(name, kind, help);
        shards().for_each(|(labels, shard, core)| out.sample(&labels, value(&shard.vitals, core)));
    };
    each(
        "hypergol_cache_misses_total",
        Counter,
        "Reads of a record that waited for the disk",
        &|vitals, _| vitals.cache_reads.missed as f64,
    );
    each("hypergol_mailbox_depth", Gauge, "Hand-overs that wait for the shard's core", &|_, core| {
        admin.node.mailbox_depth(core) as f64
    });
    each("hypergol_core_cpu_seconds_total", Counter, "CPU time of the shard's core", &|_, core| {
        ledger.cores[core.0].cpu.as_secs_f64()
    });
    each("hypergol_stored_bytes", Gauge, "Segments and their indexes", &|vitals, _| {
        vitals.stored_bytes as f64
    });
    each("hypergol_full", Gauge, "1 while sends are refused for lack of space", &|vitals, _| {
        vitals.is_full.into()
    });
    each(
        "hypergol_damage_found_total",
        Counter,
        "Damaged records and batches that were met",
        &|vitals, _| vitals.work.damage_found as f64,
    );

    let disk = admin.settings().disk_space();
    out.family("hypergol_disk_size_bytes", Gauge, "Of the data folder's file system").sample(&[], disk.total);
    out.family("hypergol_disk_free_bytes", Gauge, "Of the data folder's file system").sample(&[], disk.free);
    out.family("hypergol_connections", Gauge, "Remoting connections")
        .sample(&[], admin.node.connection_count.load(Ordering::Relaxed));
}
