//! Finding messages by id and by key.

use std::cmp::Reverse;

use bytes::Bytes;
use hypergol_remoting::code::response;
use hypergol_remoting::headers::{QueryMessage, QueryReply, ViewMessage};
use hypergol_shards::uring::wall_ms;
use hypergol_shards::{KeyKind, KeyQuery, MAX_FOUND_BYTES, Outcome, Request};

use super::reply::Responder;
use super::{Call, Handled};
use crate::access::Right;
use crate::records::{self, decode};
use crate::refusal::{Refusal, refuse, unexpected};

const MAX_MESSAGES: usize = 64;

fn check_reading(responder: Responder<'_>) -> Result<(), Refusal> {
    if responder.connection.is_backlogged() {
        refuse!(SYSTEM_BUSY, "earlier replies are still unread");
    }
    Ok(())
}

pub(super) fn view(call: &Call<'_>) -> Handled {
    let header: ViewMessage<'_> = call.command.fields()?;
    let (handle, topic) = (records::resolve(call.catalog, header.handle)?, header.topic.map(str::to_owned));
    let user = call.user.cloned();
    call.submit_then(handle.shard(), Request::Fetch { handle, or_held: true }, move |responder, outcome| {
        let record = records::readable(&responder.core.node.catalog.load(), user.as_ref(), outcome)?;
        if let Some(topic) = topic.filter(|topic| topic.as_bytes() != decode(&record).topic) {
            refuse!(NO_PERMISSION, "the message at that offset is not of the topic {topic:?}");
        }
        check_reading(responder)?;
        responder.send_records(response::SUCCESS, "", &(), vec![record])
    })
}

pub(super) fn query(call: &Call<'_>) -> Handled {
    let header: QueryMessage<'_> = call.command.fields()?;
    let none_found = || Refusal::new(response::QUERY_NOT_FOUND, "no message has that key in that time range");
    call.permit(Right::Subscribe, header.topic)?;
    let topic = call.catalog.topic(header.topic).ok_or_else(none_found)?;
    records::check_readable(topic)?;
    let kind = match header.index_type {
        _ if header.is_unique_key => KeyKind::Unique,
        Some("U") => KeyKind::Unique,
        Some("K") | None => KeyKind::Key,
        Some("T") => KeyKind::Tag,
        Some(other) => refuse!(INVALID_PARAMETER, "indexType is {other:?}, and must be U, K or T"),
    };
    let max_messages = (header.max_messages.max(1) as usize).min(MAX_MESSAGES);
    let key = Bytes::copy_from_slice(header.key);
    let query =
        KeyQuery { topic: topic.id, kind, key, times_ms: header.begin_ms..=header.end_ms, max_messages };
    let requests = topic.shards().into_iter().map(|shard| (shard, Request::Query(query.clone())));
    call.gather(requests, move |responder, outcomes| {
        let mut records = Vec::new();
        for outcome in outcomes {
            let Outcome::Found(found) = outcome else { return Err(unexpected(outcome)) };
            records.extend(found);
        }
        records.sort_by_cached_key(|record| Reverse(decode(record).store_ms));
        records.truncate(max_messages);
        let mut bytes = 0;
        records.retain(|record| {
            bytes += record.len();
            bytes - record.len() < MAX_FOUND_BYTES
        });
        let newest = decode(records.first().ok_or_else(none_found)?).log_offset;
        check_reading(responder)?;
        // A message is indexed by the commit that stores it.
        let fields = QueryReply { indexed_until_ms: wall_ms(), indexed_until_offset: newest as i64 };
        responder.send_records(response::SUCCESS, "", &fields, records)
    })
}
