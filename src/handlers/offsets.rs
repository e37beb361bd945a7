//! Consumer offsets, and the bounds of queues.

use hypergol_remoting::bodies::{MessageQueue, offset_table};
use hypergol_remoting::code::response;
use hypergol_remoting::headers::{
    OfQueue, OffsetReply, QueryConsumerOffset, ResetOffset, SearchOffset, TimeReply, UpdateConsumerOffset,
};
use hypergol_shards::{Boundary, Fallback, GroupQueue, Outcome, QueueKey, Request, ResetTo};

use super::reply::{Shape, unexpected};
use super::{Call, Handled, locate};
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

pub(super) fn reset(call: &Call<'_>) -> Handled {
    let header: ResetOffset<'_> = call.command.fields()?;
    call.check_admin()?;
    let topic = call.topic(header.topic)?;
    let group = call.catalog.group(header.group).ok_or_else(|| Refusal::no_such_group(header.group))?.id;
    let by_time = if header.time_ms < 0 { ResetTo::End } else { ResetTo::Time(header.time_ms) };
    let (queue_ids, to) = match (header.queue_id, header.offset) {
        (Some(id @ 0..), Some(offset @ 0..)) => (id..=id, ResetTo::Offset(offset as u64)),
        (Some(id @ 0..), _) => (id..=id, by_time),
        _ => (0..=i32::from(topic.settings.read_queues) - 1, by_time),
    };
    let queues = queue_ids
        .clone()
        .map(|id| locate(topic, id, topic.settings.read_queues))
        .collect::<Result<Vec<_>, _>>()?;
    let requests = queues
        .into_iter()
        .map(|(queue, shard)| (shard, Request::ResetOffset { key: GroupQueue { group, queue }, to }));
    let topic = topic.name.to_string();
    call.gather(requests, move |responder, outcomes| {
        let broker_name = &responder.settings().broker_name;
        let rows = queue_ids.zip(outcomes).map(|(queue_id, outcome)| match outcome {
            Outcome::Offset(Some(offset)) => Ok((
                MessageQueue { broker_name: broker_name.clone(), queue_id, topic: topic.clone() },
                offset,
            )),
            other => Err(unexpected(other)),
        });
        responder.succeed(&(), offset_table(rows.collect::<Result<Vec<_>, _>>()?)?.as_bytes())
    })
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
