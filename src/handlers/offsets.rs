//! Consumer offsets, and the bounds of queues.

use hypergol_remoting::code::response;
use hypergol_remoting::headers::{
    OfQueue, OffsetReply, QueryConsumerOffset, SearchOffset, TimeReply, UpdateConsumerOffset,
};
use hypergol_shards::{Boundary, Fallback, GroupQueue, QueueKey, Request};

use super::reply::Shape;
use super::{Call, Handled};
use crate::access::Right;
use crate::refusal::{Refusal, refuse};

pub(super) fn none_stored() -> Refusal {
    Refusal::new(response::QUERY_NOT_FOUND, "the group has no offset in this queue")
}

pub(super) fn query(call: &Call<'_>) -> Handled {
    let header: QueryConsumerOffset<'_> = call.command.fields()?;
    call.permit_consumer(header.group, header.topic)?;
    let (queue, shard) = call.find_queue(header.topic, header.queue_id).ok_or_else(none_stored)?;
    let (group, topic) = (call.catalog.group(header.group), call.topic(header.topic)?);
    let fallback = match group {
        _ if header.zero_if_not_found == Some(false) => Fallback::None,
        Some(group) if group.predates(topic, queue.queue) => Fallback::Start,
        _ => Fallback::StartIfYoung,
    };
    call.submit(
        shard,
        Request::QueryOffset { queue, group: group.map(|group| group.id), fallback },
        Shape::Plain,
    )
}

pub(super) fn update(call: &Call<'_>) -> Handled {
    let header: UpdateConsumerOffset<'_> = call.command.fields()?;
    call.permit_consumer(header.group, header.topic)?;
    let group = call.catalog.group(header.group).ok_or_else(|| Refusal::no_such_group(header.group))?.id;
    let topic = call.topic(header.topic)?;
    let Some((queue, shard)) = call.find_queue(header.topic, header.queue_id) else {
        refuse!(INVALID_PARAMETER, "the topic {} has no queue {}", topic.name, header.queue_id);
    };
    let Ok(offset) = u64::try_from(header.offset) else {
        refuse!(INVALID_PARAMETER, "the offset {} is negative", header.offset);
    };
    let confirm = !call.command.head.is_oneway();
    call.submit(
        shard,
        Request::CommitOffset { key: GroupQueue { group, queue }, offset, confirm },
        Shape::Plain,
    )
}

/// As in Java, a queue that does not exist reads as an empty one, here and below.
pub(super) fn of_queue(call: &Call<'_>, request: fn(QueueKey) -> Request) -> Handled {
    let header: OfQueue<'_> = call.command.fields()?;
    call.permit(Right::Inspect, header.topic)?;
    match call.find_queue(header.topic, header.queue_id) {
        Some((queue, shard)) => call.submit(shard, request(queue), Shape::Plain),
        None => call.succeed(&OffsetReply { offset: 0 }, &[]),
    }
}

pub(super) fn earliest_time(call: &Call<'_>) -> Handled {
    let header: OfQueue<'_> = call.command.fields()?;
    call.permit(Right::Inspect, header.topic)?;
    match call.find_queue(header.topic, header.queue_id) {
        Some((queue, shard)) => call.submit(shard, Request::EarliestTime(queue), Shape::Plain),
        None => call.succeed(&TimeReply { time_ms: -1 }, &[]),
    }
}

pub(super) fn search(call: &Call<'_>) -> Handled {
    let header: SearchOffset<'_> = call.command.fields()?;
    call.permit(Right::Inspect, header.topic)?;
    let is_upper = header.boundary.is_some_and(|boundary| boundary.eq_ignore_ascii_case("upper"));
    let boundary = if is_upper { Boundary::Upper } else { Boundary::Lower };
    match call.find_queue(header.topic, header.queue_id) {
        Some((queue, shard)) => {
            call.submit(shard, Request::SearchTime { queue, time_ms: header.time_ms, boundary }, Shape::Plain)
        }
        None => call.succeed(&OffsetReply { offset: 0 }, &[]),
    }
}
