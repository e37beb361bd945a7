//! The list of topics, and the page of one.

use hypergol_shards::Sort;
use maud::html;

use super::parts::{self, action, bytes, count, group_link, rate, row, table, topic_link, url};
use super::{Page, Shown, Visit};
use crate::access::Right;
use crate::admin::queues::{QueueState, Scope};
use crate::admin::rates::Window;
use crate::{names, text};

pub(super) async fn list(visit: &Visit<'_>) -> Shown {
    let is_shown = |name: &str| {
        let is_plain = || !visit.admin.settings().is_built_in(name) && names::owner_of(name).is_none();
        (!visit.fields.all.is_empty() || is_plain()) && visit.caller.may(Right::Inspect, name)
    };
    let all = visit.matching(
        visit.catalog.topics().map(|topic| (&*topic.name, topic)).filter(|(name, _)| is_shown(name)),
    );
    let ((topics, pages), mut stored) = (visit.page_of(&all), Vec::new());
    for topic in topics {
        stored.push(visit.admin.message_count(topic).await?);
    }
    let ledger = visit.admin.ledger().await?;
    let rows = visit.admin.paced(topics).zip(stored).map(|(topic, stored)| {
        let put = ledger.lately(ledger.put_to(topic.id), Window::Now);
        let (permission, delayed) =
            (text::permission(topic.settings.perm), count(ledger.held(topic.id, Sort::Timer)));
        row![
            topic_link(&topic.name),
            permission,
            topic.settings.write_queues,
            count(stored),
            delayed,
            rate(put.rate()),
            bytes(put.byte_rate())
        ]
    });
    let headings = ["Topic", "Permission", "#Queues", "#Messages", "#Delayed", "#In/s", "#Stored/s"];
    let body = html! {
        (visit.search_form(Some("With system, retry and dead-letter topics")))
        (table(headings, rows, "No topics. Try: hypergol topic create orders"))
        (pages)
    };
    Page::new("Topics", body)
}

pub(super) async fn one(visit: &Visit<'_>) -> Shown {
    let (admin, topic) = (visit.admin, visit.topic()?);
    let (all, name) = (admin.queues_of(topic).await?, &*topic.name);
    let (queues, pages) = visit.page_of(&all);
    let times = admin.store_times(queues, |queue| queue.standing.max.checked_sub(1)).await?;
    let readers = admin.progress_in(visit.catalog, visit.caller, Scope::Topic(topic)).await?;
    let ledger = admin.ledger().await?;

    let tiles = parts::tiles(&[
        ("Messages", count(all.iter().map(QueueState::messages).sum())),
        ("In/s", rate(ledger.rate(ledger.put_to(topic.id)))),
        ("Delayed", count(ledger.held(topic.id, Sort::Timer))),
        ("Open transactions", count(ledger.held(topic.id, Sort::Half))),
        (
            "Queues to write and read",
            format!("{} and {}", topic.settings.write_queues, topic.settings.read_queues),
        ),
    ]);
    let groups = admin.paced(&readers).map(|progress| {
        row![
            group_link(&progress.group.name),
            count(progress.lag()),
            rate(ledger.rate(ledger.got_by(progress.group.id, topic.id)))
        ]
    });
    let rows = queues.iter().zip(times).map(|(queue, last_ms)| {
        let id = queue.key.queue.to_string();
        let link = html! { a href=(url("/messages", &[("topic", name), ("queue", &id)])) { (id) } };
        row![
            link,
            queue.shard.0,
            count(queue.standing.min),
            count(queue.standing.max),
            count(queue.messages()),
            text::time(last_ms.unwrap_or(0))
        ]
    });
    let body = html! {
        (tiles)
        div.actions {
            a.button href=(url("/messages", &[("topic", name)])) { "Latest messages" }
            (action("/topic/permission", &[("topic", name)], parts::permission_choice(topic.settings.perm), "Set permission"))
            @for (key, value) in &topic.settings.attributes { code { (key) "=" (value) } }
        }
        h2 { "Groups" }
        (table(["Group", "#Behind by", "#Out/s"], groups, "No group consumes it."))
        h2 { "Queues" }
        (table(["Queue", "#Shard", "#First offset", "#End", "#Messages", "#Last stored"], rows, "It has no queues."))
        (pages)
    };
    Page::new(name, body)
}
