//! Pulls and lite pulls.

use std::time::Duration;

use bytes::Bytes;
use hypergol_remoting::Head;
use hypergol_remoting::bodies::MASTER_ID;
use hypergol_remoting::code::response;
use hypergol_remoting::headers::{PullMessage, PullReply, perm, pull_flag};
use hypergol_shards::filter::Filter;
use hypergol_shards::{Pull, PullStatus, Pulled, Request};

use super::clients::parse_filter;
use super::reply::Shape;
use super::{Call, Handled, Next, locate};
use crate::control::Command;
use crate::core::Connection;
use crate::refusal::{Refusal, refuse};

pub(super) fn pull(call: &Call<'_>) -> Handled {
    let header: PullMessage<'_> = call.command.fields()?;
    let topic = call.topic(header.topic)?;
    if topic.settings.perm & perm::READ == 0 {
        refuse!(NO_PERMISSION, "the topic {} is not readable", topic.name);
    }
    let (queue, shard) = locate(topic, header.queue_id, topic.settings.read_queues)?;
    let Some(group) = call.catalog.group(header.group) else {
        return Ok(Next::Create(Box::new(Command::AutoCreateGroup(header.group.to_owned()))));
    };
    let if_flagged =
        |flag: i32, value: Option<i64>| u64::try_from(value.filter(|_| header.sys_flag & flag != 0)?).ok();
    let pull = Pull {
        queue,
        offset: header.queue_offset,
        max_messages: header.max_messages.max(0) as u32,
        filter: filter(call, &header)?,
        wait: Duration::from_millis(if_flagged(pull_flag::SUSPEND, header.suspend_ms).unwrap_or(0)),
        commit: if_flagged(pull_flag::COMMIT_OFFSET, header.commit_offset).map(|offset| (group.id, offset)),
    };
    call.submit(shard, Request::Pull(pull), Shape::Pull { offset: header.queue_offset })
}

fn filter(call: &Call<'_>, header: &PullMessage<'_>) -> Result<Filter, Refusal> {
    let expression_type = header.expression_type.unwrap_or_default();
    if header.sys_flag & pull_flag::SUBSCRIPTION != 0 {
        return parse_filter(expression_type, header.subscription.unwrap_or_default());
    }
    let session = call.connection.session.borrow();
    match session.subscription(header.group, header.topic) {
        Some(known) if known.version >= header.subscription_version.unwrap_or(0) => known.filter.clone(),
        // The pull has overtaken its heartbeat. Clients check tags again, so sending everything is safe.
        _ => parse_filter(expression_type, "*"),
    }
}

pub(super) fn reply(connection: &Connection, request: Head, asked_offset: i64, mut pulled: Pulled) {
    let (mut code, mut remark) = match pulled.status {
        PullStatus::Found => (response::SUCCESS, "FOUND"),
        PullStatus::NoMatch => (response::PULL_RETRY_IMMEDIATELY, "NO_MATCHED_MESSAGE"),
        PullStatus::NothingNew if pulled.max_offset == 0 => (response::PULL_NOT_FOUND, "NO_MESSAGE_IN_QUEUE"),
        PullStatus::NothingNew => (response::PULL_NOT_FOUND, "OFFSET_OVERFLOW_ONE"),
        _ if pulled.max_offset == 0 => (response::PULL_OFFSET_MOVED, "NO_MESSAGE_IN_QUEUE"),
        PullStatus::OffsetTooSmall => (response::PULL_OFFSET_MOVED, "OFFSET_TOO_SMALL"),
        PullStatus::OffsetTooLarge => (response::PULL_OFFSET_MOVED, "OFFSET_OVERFLOW_BADLY"),
    };
    // A consumer that does not read its socket must not pin more of the caches. It can ask again.
    if pulled.status == PullStatus::Found && connection.is_backlogged() {
        (code, remark) = (response::PULL_RETRY_IMMEDIATELY, "earlier replies are still unread");
        (pulled.next_offset, pulled.records) = (asked_offset as u64, Vec::new());
    }
    let fields = PullReply {
        next_offset: pulled.next_offset as i64,
        min_offset: pulled.min_offset as i64,
        max_offset: pulled.max_offset as i64,
        suggested_broker_id: MASTER_ID as i64,
    };
    let mut output = connection.output.borrow_mut();
    request.reply(code).encode_header(
        output.text(),
        remark,
        &fields,
        pulled.records.iter().map(Bytes::len).sum(),
    );
    pulled.records.into_iter().for_each(|slice| output.push_slice(slice));
}
