//! What has not gone through: open transactions, retries and dead letters.

use bytes::Bytes;
use hypergol_remoting::properties;
use hypergol_shards::{Held, Sort};
use maud::html;

use super::messages::{self, message_link, preview, resend_button};
use super::parts::{action, age, badge, count, row, table, topic_link, url};
use super::{Page, Shown, Visit};
use crate::admin::messages::{MAX_FOUND, MAX_OPEN_TRANSACTIONS, Start};
use crate::admin::queues::Progress;
use crate::records::{decode, property};
use crate::{names, text};

pub(super) async fn transactions(visit: &Visit<'_>) -> Shown {
    let all = visit.admin.open_transactions(visit.caller).await?;
    let (open, pages) = visit.page_of(&all);
    let rows = visit.admin.paced(open).map(|open| {
        let checks = html! { @if open.is_stuck { (badge("stuck")) " " } (open.checks) };
        let recheck = action("/transaction/recheck", &[("id", &open.offset_id)], "", "Check again");
        let link = message_link(&open.offset_id, &text::time(open.store_ms));
        row![
            link,
            topic_link(&open.topic),
            open.producer_group,
            open.keys,
            age(Some(open.store_ms)),
            checks,
            recheck
        ]
    });
    let body = html! {
        p.quiet {
            "Open one to commit it or roll it back. A stuck one has used up its checks."
            @if all.len() == MAX_OPEN_TRANSACTIONS { " These are the oldest " (count(MAX_OPEN_TRANSACTIONS as u64)) "." }
        }
        (table(["Stored", "Topic", "Producer group", "Keys", "#Open for", "#Checks", "#"], rows, "No transaction is open."))
        (pages)
    };
    Page::new("Open transactions", body)
}

pub(super) async fn retries(visit: &Visit<'_>) -> Shown {
    let (admin, all) = (visit.admin, visit.matching_groups());
    let ((groups, pages), mut counts) = (visit.page_of(&all), Vec::new());
    for &group in groups {
        let retry_topic = visit.catalog.topic(&names::retry_topic(&group.name));
        let due = admin
            .progress(retry_topic.map(|topic| (group, topic)).as_slice())
            .await?
            .iter()
            .map(Progress::lag)
            .sum();
        let dead = match visit.catalog.topic(&names::dead_letter_topic(&group.name)) {
            Some(topic) => admin.message_count(topic).await?,
            None => 0,
        };
        counts.push((group, retry_topic, due, dead));
    }
    let ledger = admin.ledger().await?;
    let rows = admin.paced(counts).map(|(group, retry_topic, due, dead)| {
        let link = html! { a href=(url("/retries", &[("group", &group.name)])) { (group.name) } };
        row![
            link,
            count(retry_topic.map_or(0, |topic| ledger.held(topic.id, Sort::Timer))),
            count(due),
            count(dead)
        ]
    });
    let body = html! {
        (visit.search_form(None))
        (table(["Group", "#Retries waiting", "#Retries due", "#Dead letters"], rows, "No groups, so nothing is retried."))
        (pages)
    };
    Page::new("Retries and dead letters", body)
}

pub(super) async fn of_group(visit: &Visit<'_>) -> Shown {
    let (admin, name) = (visit.admin, &*visit.group()?.name);
    let waiting_row = |held: Held, bytes: Bytes| {
        let record = decode(&bytes);
        let link = message_link(&record.offset_id(), &text::time(held.due_ms));
        row![
            link,
            topic_link(&property(&record, properties::RETRY_TOPIC)),
            record.origin.reconsume_times,
            preview(&record)
        ]
    };
    let waiting = match visit.catalog.topic(&names::retry_topic(name)) {
        Some(topic) => {
            admin.held(visit.caller, (Sort::Timer, Some(topic.id)), MAX_FOUND, waiting_row).await?
        }
        None => Vec::new(),
    };
    let dead_topic = names::dead_letter_topic(name);
    let dead = match visit.catalog.topic(&dead_topic) {
        Some(topic) => admin.browse(visit.caller, topic, None, Start::Latest).await?,
        None => Vec::new(),
    };
    let body = html! {
        h2 { "Dead letters" }
        @if !dead.is_empty() {
            p.quiet {
                "The newest are here. " a href=(url("/messages", &[("topic", &dead_topic)])) { "Search them all" }
                ", or resend all with " code { "hypergol message redrive " (name) } ". A letter that is resent stays listed."
            }
        }
        (messages::list(&dead, |record| resend_button(record, name), "It has no dead letters."))
        h2 { "Retries that wait" }
        (table(["Due", "Topic", "#Retry", "Body"], waiting, "No retry waits."))
    };
    Page::new(&format!("Retries of {name}"), body)
}
