//! Creating, changing and deleting topics.

use hypergol_remoting::headers::{OfTopic, UpdateTopic, perm};
use hypergol_shards::catalog::TopicSettings;

use super::{Call, Handled, Next};
use crate::control::Command;
use crate::names;
use crate::refusal::{Refusal, refuse};

pub(super) fn update(call: &Call<'_>) -> Handled {
    let header: UpdateTopic<'_> = call.command.fields()?;
    call.check_creator()?;
    check_is_users(header.topic)?;
    let all_permissions = perm::READ | perm::WRITE | perm::INHERIT;
    let Some(perm) = u8::try_from(header.perm).ok().filter(|&perm| perm <= all_permissions) else {
        refuse!(
            INVALID_PARAMETER,
            "perm is {}, and must be a sum of 4 (read), 2 (write) and 1 (inherit)",
            header.perm
        );
    };
    let settings = TopicSettings {
        read_queues: queue_count("readQueueNums", header.read_queues)?,
        write_queues: queue_count("writeQueueNums", header.write_queues)?,
        perm,
        sys_flag: header.sys_flag.unwrap_or(0),
        ordered: header.order,
        attributes: Default::default(),
    };
    Ok(Next::ask(Command::UpdateTopic {
        name: header.topic.to_owned(),
        settings,
        attribute_edits: header.attributes.unwrap_or_default().to_owned(),
        may_change: call.check_admin(),
    }))
}

fn queue_count(field: &str, count: i32) -> Result<u16, Refusal> {
    count
        .try_into()
        .or_else(|_| refuse!(INVALID_PARAMETER, "{field} is {count}, and must be from 0 to {}", u16::MAX))
}

pub(super) fn delete(call: &Call<'_>) -> Handled {
    let topic = call.command.fields::<OfTopic<'_>>()?.topic;
    check_is_users(topic)?;
    call.check_admin()?;
    Ok(Next::ask(Command::DeleteTopic(topic.to_owned())))
}

fn check_is_users(topic: &str) -> Result<(), Refusal> {
    if names::is_system(topic) {
        refuse!(INVALID_PARAMETER, "the topic {topic} belongs to the system");
    }
    names::check_topic(topic)
}
