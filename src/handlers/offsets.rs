//! Consumer offsets, and the bounds of queues.

use hypergol_remoting::code::response;
use hypergol_remoting::headers::{
    OfQueue, OffsetReply, QueryConsumerOffset, SearchOffset, TimeReply, UpdateConsumerOffset,
};
use hypergol_shards::{Boundary, QueueKey, Request, ShardId};

use super::reply::Shape;
use super::{Call, Handled};
use crate::refusal::{Refusal, refuse};

pub(super) fn none_stored() -> Refusal {
    Refusal::new(response::QUERY_NOT_FOUND, "the group has no offset in this queue")
}

/// As in Java, a queue that does not exist reads as an empty one.
fn find(call: &Call<'_>, topic: &str, queue_id: i32) -> Option<(QueueKey, ShardId)> {
    call.catalog.topic(topic)?.locate(queue_id.try_into().ok()?)
}

pub(super) fn query(call: &Call<'_>) -> Handled {
    let header: QueryConsumerOffset<'_> = call.command.fields()?;
    let (queue, shard) = find(call, header.topic, header.queue_id).ok_or_else(none_stored)?;
    let group = call.catalog.group(header.group).map(|group| group.id);
    let zero_if_young = header.zero_if_not_found.unwrap_or(true);
    call.submit(shard, Request::QueryOffset { queue, group, zero_if_young }, Shape::Plain)
}

pub(super) fn update(call: &Call<'_>) -> Handled {
    let header: UpdateConsumerOffset<'_> = call.command.fields()?;
    let group = call.catalog.group(header.group).ok_or_else(|| Refusal::no_such_group(header.group))?.id;
    let topic = call.topic(header.topic)?;
    let Some((queue, shard)) = find(call, header.topic, header.queue_id) else {
        refuse!(INVALID_PARAMETER, "the topic {} has no queue {}", topic.name, header.queue_id);
    };
    let Ok(offset) = u64::try_from(header.offset) else {
        refuse!(INVALID_PARAMETER, "the offset {} is negative", header.offset);
    };
    let confirm = !call.command.head.is_oneway();
    call.submit(shard, Request::CommitOffset { queue, group, offset, confirm }, Shape::Plain)
}

pub(super) fn of_queue(call: &Call<'_>, request: fn(QueueKey) -> Request) -> Handled {
    let header: OfQueue<'_> = call.command.fields()?;
    match find(call, header.topic, header.queue_id) {
        Some((queue, shard)) => call.submit(shard, request(queue), Shape::Plain),
        None => call.succeed(&OffsetReply { offset: 0 }, &[]),
    }
}

pub(super) fn earliest_time(call: &Call<'_>) -> Handled {
    let header: OfQueue<'_> = call.command.fields()?;
    match find(call, header.topic, header.queue_id) {
        Some((queue, shard)) => call.submit(shard, Request::EarliestTime(queue), Shape::Plain),
        None => call.succeed(&TimeReply { time_ms: -1 }, &[]),
    }
}

pub(super) fn search(call: &Call<'_>) -> Handled {
    let header: SearchOffset<'_> = call.command.fields()?;
    let is_upper = header.boundary.is_some_and(|boundary| boundary.eq_ignore_ascii_case("upper"));
    let boundary = if is_upper { Boundary::Upper } else { Boundary::Lower };
    match find(call, header.topic, header.queue_id) {
        Some((queue, shard)) => {
            call.submit(shard, Request::SearchTime { queue, time_ms: header.time_ms, boundary }, Shape::Plain)
        }
        None => call.succeed(&OffsetReply { offset: 0 }, &[]),
    }
}
