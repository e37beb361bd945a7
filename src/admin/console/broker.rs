//! The load of each shard, and the settings that change at run time.

use hypergol_shards::ShardId;
use maud::{Markup, html};

use super::parts::{self, action, badge, bytes, choice, consent, millis, rate, row, table};
use super::{Page, Shown, Visit};
use crate::admin::rates::Window;
use crate::server::controls::{CREATES_GROUPS, CREATES_TOPICS, PERMISSION, RETENTION};
use crate::text;

pub(super) async fn shards(visit: &Visit<'_>) -> Shown {
    let (node, ledger) = (&visit.admin.node, visit.admin.ledger().await?);
    let now = ledger.load();
    let earlier = ledger.loads.front().unwrap_or(&now);
    let seconds = (now.at - earlier.at).as_secs_f64().max(0.001);
    let rows = ledger.shards.iter().enumerate().map(|(number, shard)| {
        let (core, put) = (node.core_of(ShardId(number as u8)), ledger.lately(&shard.put, Window::Now));
        let ((cpu, stalls), (earlier_cpu, earlier_stalls)) = (now.cores[core.0], earlier.cores[core.0]);
        let commits = now.shards[number].commit_times.since(&earlier.shards[number].commit_times);
        let batches = now.shards[number].batch_sizes.since(&earlier.shards[number].batch_sizes);
        let (busy, reads) = ((cpu - earlier_cpu).as_secs_f64() / seconds, shard.vitals.cache_reads);
        let hits = reads.tail + reads.blocks;
        row![
            html! { (number) @if shard.vitals.is_full { " " (badge("full")) } },
            node.settings.cores[core.0],
            html! { meter value=(format!("{busy:.2}")) high="0.8" optimum="0" {} (format!(" {:.0}%", busy * 100.0)) },
            rate(put.rate()),
            millis(commits.quantile(0.5)),
            millis(commits.quantile(0.99)),
            batches.mean().map_or("-".into(), bytes),
            millis(stalls.since(&earlier_stalls).quantile(0.99)),
            node.mailbox_depth(core),
            if hits == 0 { "-".into() } else { format!("{:.1}%", 100.0 * hits as f64 / (hits + reads.missed) as f64) },
            bytes(shard.vitals.stored_bytes as f64),
        ]
    });
    let headings = [
        "Shard",
        "#Core",
        "CPU",
        "#In/s",
        "#Commit median",
        "#Commit p99",
        "#Batch",
        "#Stall p99",
        "#Mailbox",
        "#Cache hits",
        "#Stored",
    ];
    let disk = node.settings.disk_space();
    let body = html! {
        (parts::tiles(&[
            ("Disk free", format!("{} of {}", bytes(disk.free as f64), bytes(disk.total as f64))),
            ("Memory budget", node.settings.memory.to_string()),
            ("Running for", parts::age(Some(visit.admin.started_ms))),
        ]))
        p.quiet { "Over the last ten seconds. Cache hits count from the start." }
        (table(headings, rows, ""))
    };
    Page::live("Shards", body)
}

pub(super) fn controls(visit: &Visit<'_>) -> Shown {
    let settings = visit.admin.settings();
    let (now, configured) = (settings.controls(visit.catalog), settings.configured_controls());
    let control = |name: &str, key: &str, configured: String, field: Markup| {
        row![name, html! { code { (key) } }, configured, action("/controls", &[("key", key)], field, "Set")]
    };
    let switch = |name, key, configured: bool, now: bool| {
        control(name, key, configured.to_string(), choice(name, &["true", "false"], &now.to_string()))
    };
    let time = |time| humantime::format_duration(time).to_string();
    let retention = html! { input.narrow name="value" value=(time(now.retention)) aria-label="Retention"; (consent("Older messages are dropped at once")) };
    let rows = [
        control(
            "Permission",
            PERMISSION,
            text::permission(configured.permission).into(),
            parts::permission_choice(now.permission),
        ),
        switch("Create topics on demand", CREATES_TOPICS, configured.creates_topics, now.creates_topics),
        switch("Create groups on demand", CREATES_GROUPS, configured.creates_groups, now.creates_groups),
        control("Retention", RETENTION, time(configured.retention), retention),
    ];
    let body = html! {
        p.quiet { "A change holds at once, and across restarts until the configured value changes. It is logged with who made it." }
        (table(["Setting", "Key", "Configured", "In force"], rows, ""))
    };
    Page::new("Controls", body)
}
