//! Finding messages, and the page of one.

use bytes::Bytes;
use hypergol_remoting::properties;
use hypergol_remoting::record::{Record, parse_offset_id};
use maud::{Markup, html};

use super::actions::invalid;
use super::parts::{action, bytes, consent, row, table, topic_link, url};
use super::{Fields, Page, Shown, Visit};
use crate::admin::messages::{MAX_FOUND, Start};
use crate::records::{self, decode, property};
use crate::refusal::Refusal;
use crate::{names, text};

const PREVIEW_BYTES: usize = 96;
const SHOWN_BYTES: usize = 64 << 10;

pub(super) async fn search(visit: &Visit<'_>) -> Shown {
    let Fields { topic, id, queue, from, .. } = &visit.fields;
    let found = match (topic.trim(), id.trim()) {
        ("", "") => html! { p.empty { "Name a topic to see its latest messages, or give an offset id." } },
        _ => list(&look_up(visit).await?, |_| html! {}, "No such message."),
    };
    let body = html! {
        form.search {
            label { "Topic" input name="topic" value=(topic); }
            label { "Key, message id or offset id" input.wide name="id" value=(id); }
            label { "Queue" input.narrow name="queue" value=(queue) placeholder="all"; }
            label { "From a time, an age or an offset" input.wide name="from" value=(from) placeholder="2027-01-04T16:00:00Z, 15m or 1200"; }
            button { "Find" }
        }
        (found)
    };
    Page::new("Messages", body)
}

async fn look_up(visit: &Visit<'_>) -> Result<Vec<Bytes>, Refusal> {
    let (admin, Fields { topic, id, queue, from, .. }) = (visit.admin, &visit.fields);
    let id = id.trim();
    if topic.trim().is_empty() || parse_offset_id(id).is_some() {
        match async { admin.fetch(visit.caller, admin.resolve(id)?).await }.await {
            // It may be a key that only looks like an offset id.
            Err(_) if !topic.trim().is_empty() => {}
            found => return Ok(vec![found?]),
        }
    }
    if !id.is_empty() {
        return admin.find(visit.caller, visit.topic()?, id).await;
    }
    let queue_id = Some(queue.trim()).filter(|queue| !queue.is_empty()).map(str::parse).transpose();
    let queue_id = queue_id.map_err(|_| invalid(format!("the queue {queue:?} is not a number")))?;
    let start = match (from.trim(), from.trim().parse()) {
        ("", _) => Start::Latest,
        (_, Ok(offset)) => Start::Offset(offset),
        (time, _) => Start::Time(text::parse_time(time).map_err(invalid)?),
    };
    admin.browse(visit.caller, visit.topic()?, queue_id, start).await
}

pub fn message_link(offset_id: &str, label: &str) -> Markup {
    html! { a href=(url("/message", &[("id", offset_id)])) { (label) } }
}

pub fn preview(record: &Record<'_>) -> Markup {
    let body = records::body(record, PREVIEW_BYTES as u64 + 1);
    html! { code { (text::printable(&body[..body.len().min(PREVIEW_BYTES)])) @if body.len() > PREVIEW_BYTES { "…" } } }
}

pub fn list(found: &[Bytes], last_cell: impl Fn(&Record<'_>) -> Markup, if_empty: &str) -> Markup {
    let rows = found.iter().map(|bytes| decode(bytes)).map(|record| {
        let link = message_link(&record.offset_id(), &text::time(record.store_ms));
        let [tag, keys] = [properties::TAGS, properties::KEYS]
            .map(|name| property(&record, name).chars().take(64).collect::<String>());
        row![link, record.queue_id, record.queue_offset, tag, keys, preview(&record), last_cell(&record)]
    });
    html! {
        (table(["Stored", "#Queue", "#Offset", "Tag", "Keys", "Body", ""], rows, if_empty))
        @if found.len() == MAX_FOUND { p.pages.quiet { "At most " (MAX_FOUND) " are shown." } }
    }
}

pub fn resend_button(record: &Record<'_>, group: &str) -> Markup {
    action("/dead-letter/resend", &[("id", &record.offset_id()), ("group", group)], "", "Resend")
}

pub(super) async fn one(visit: &Visit<'_>) -> Shown {
    let handle = visit.admin.resolve(&visit.fields.id)?;
    let (stored, is_in_queue) =
        (visit.admin.fetch(visit.caller, handle).await?, visit.admin.is_in_its_queue(handle).await?);
    let record = decode(&stored);
    let (topic, offset_id, body) = (
        String::from_utf8_lossy(record.topic),
        record.offset_id(),
        records::body(&record, SHOWN_BYTES as u64 + 1),
    );
    let is_half = property(&record, properties::TRAN_MSG).eq_ignore_ascii_case("true")
        && record.origin.reconsume_times == 0;
    let is_open_half = is_half && !is_in_queue || topic == names::EXHAUSTED_TOPIC;
    let facts = [
        row!["Topic", topic_link(&topic)],
        row!["Queue", record.queue_id],
        row![
            "Offset",
            if is_in_queue { record.queue_offset.to_string() } else { "none, since it is held back".into() }
        ],
        row!["Offset id", offset_id],
        row!["Stored", text::time(record.store_ms)],
        row!["Sent", format!("{} from {}", text::time(record.origin.born_ms), record.origin.born_host)],
        row!["Retries", record.origin.reconsume_times],
        row!["Stored body", bytes(record.body.len() as f64)],
    ];
    let named = properties::iter(record.properties)
        .map(|(name, value)| row![text::printable(name), text::printable(value)]);
    let (shown, id) = (&body[..body.len().min(SHOWN_BYTES)], [("id", &*offset_id)]);
    // A cut may fall inside a character.
    let is_text = str::from_utf8(shown).err().is_none_or(|error| error.error_len().is_none());
    let page = html! {
        div.actions {
            @if let Some(group) = topic.strip_prefix(names::DEAD_LETTER_PREFIX) { (resend_button(&record, group)) }
            @if is_open_half {
                (action("/transaction/recheck", &id, "", "Check again"))
                (action("/transaction/commit", &id, consent("Deliver it"), "Commit"))
                (action("/transaction/rollback", &id, consent("Drop it for good"), "Roll back"))
            }
        }
        div.pair { (table(["Message", ""], facts, "")) (table(["Property", ""], named, "It has no properties.")) }
        h2 { "Body" @if !is_text { ", in hex" } @if body.len() > SHOWN_BYTES { ", the first " (bytes(SHOWN_BYTES as f64)) } }
        // A browser drops one line break here, which must not be the message's own.
        pre { "\n" @if is_text { (String::from_utf8_lossy(shown)) } @else { (const_hex::encode(shown)) } }
    };
    Page::new("Message", page)
}
