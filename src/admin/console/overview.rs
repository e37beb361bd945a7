//! The first page: rates, latency, and who is behind.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use maud::{Markup, html};

use super::chart::chart;
use super::parts::{self, age, bytes, count, group_link, millis, rate, row, table, topic_link};
use super::{Page, Shown, Visit};
use crate::access::Right;
use crate::admin::ledger::{Ledger, Pulse};
use crate::admin::queues::{QueueState, Scope};
use crate::admin::rates::Window;
use crate::names;
use crate::refusal::Refusal;

const TOP_ROWS: usize = 10;
const LATENCY_SECONDS: usize = 10;

pub(super) async fn show(visit: &Visit<'_>) -> Shown {
    let behind = behind(visit).await?;
    let ledger = visit.admin.ledger().await?;
    let earlier = ledger.pulses.iter().rev().take(LATENCY_SECONDS).next_back().copied().unwrap_or_default();
    let (sends, put) =
        (ledger.pulse().send_times.since(&earlier.send_times), ledger.lately(&ledger.put, Window::Now));
    let tiles = parts::tiles(&[
        ("Messages in/s", rate(put.rate())),
        ("Messages out/s", rate(ledger.rate(&ledger.got))),
        ("Stored/s", bytes(put.byte_rate())),
        ("Send latency, median", millis(sends.quantile(0.5))),
        ("Send latency, p99", millis(sends.quantile(0.99))),
        ("Data on disk", bytes(ledger.sum(|vitals| vitals.stored_bytes) as f64)),
    ]);
    let each_second = |value: &dyn Fn(&Pulse, &Pulse) -> Option<f64>| {
        ledger
            .pulses
            .iter()
            .zip(ledger.pulses.iter().skip(1))
            .map(|(before, after)| value(before, after))
            .collect()
    };
    let rates = |total: fn(&Pulse) -> u64| {
        each_second(&|before, after| {
            Some((total(after) - total(before)) as f64 / (after.at - before.at).as_secs_f64().max(0.5))
        })
    };
    let latency = |quantile| {
        each_second(&|before, after| after.send_times.since(&before.send_times).quantile(quantile))
    };
    let body = html! {
        @if ledger.shards.iter().any(|shard| shard.vitals.is_full) {
            p.notice.bad { "Sends are refused for lack of space. " a href="/shards" { "See the shards" } }
        }
        (tiles)
        div.pair {
            (chart("Messages a second", &[("in", rates(|pulse| pulse.put)), ("out", rates(|pulse| pulse.got))], 20.0, rate))
            (chart("Send latency in the broker", &[("median", latency(0.5)), ("p99", latency(0.99))], 1000.0, |micros| millis(Some(micros))))
        }
        h2 { "Who is behind" }
        (behind)
        h2 { "Busiest topics" }
        (busiest(visit, &ledger))
    };
    Page::live("Overview", body)
}

/// The first few by a key, without sorting them all.
fn top<K: Ord, T>(visit: &Visit<'_>, all: impl IntoIterator<Item = (K, T)>) -> Vec<T> {
    let mut best = BTreeMap::new();
    for (key, item) in visit.admin.paced(all) {
        best.insert(key, item);
        if best.len() > TOP_ROWS {
            best.pop_last();
        }
    }
    best.into_values().collect()
}

async fn behind(visit: &Visit<'_>) -> Result<Markup, Refusal> {
    let admin = visit.admin;
    let all = admin.progress_in(visit.catalog, visit.caller, Scope::All).await?;
    let lagging = all
        .into_iter()
        .filter(|progress| progress.lag() > 0 && !names::is_system_group(&progress.group.name));
    let worst = top(
        visit,
        lagging.map(|progress| ((Reverse(progress.lag()), progress.group.id, progress.topic.id), progress)),
    );
    let times = admin.oldest_times(&worst, QueueState::position).await?;
    let ledger = admin.ledger().await?;
    let rows = worst.iter().zip(times).map(|(progress, oldest_ms)| {
        let (group, topic) = (progress.group, progress.topic);
        let rates = [ledger.put_to(topic.id), ledger.got_by(group.id, topic.id)]
            .map(|series| rate(ledger.rate(series)));
        row![
            group_link(&group.name),
            topic_link(&topic.name),
            count(progress.lag()),
            age(oldest_ms),
            rates[0],
            rates[1]
        ]
    });
    Ok(table(
        ["Group", "Topic", "#Behind by", "#Oldest waiting", "#In/s", "#Out/s"],
        rows,
        "No group is behind.",
    ))
}

fn busiest(visit: &Visit<'_>, ledger: &Ledger) -> Markup {
    let active = visit.admin.paced(&ledger.topics).filter_map(|(&id, totals)| {
        let (topic, put) = (visit.catalog.topic_by_id(id)?, ledger.lately(&totals.put, Window::Now));
        let is_shown = put.amount.messages > 0 && visit.caller.may(Right::Inspect, &topic.name);
        is_shown.then_some(((Reverse(put.amount.messages), id), (topic, put)))
    });
    let rows = top(visit, active)
        .into_iter()
        .map(|(topic, put)| row![topic_link(&topic.name), rate(put.rate()), bytes(put.byte_rate())]);
    table(
        ["Topic", "#In/s", "#Stored/s"],
        rows,
        "Nothing is being sent. Try: hypergol message send greetings hello",
    )
}
