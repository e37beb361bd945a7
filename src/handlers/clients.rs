//! Heartbeats and group membership.

use foldhash::HashMap;
use hypergol_remoting::bodies::Heartbeat;
use hypergol_remoting::code::request;
use hypergol_remoting::headers::{OfGroup, UnregisterClient};
use hypergol_remoting::{Format, Head};
use hypergol_shards::filter::Filter;

use super::{Call, Handled, Next};
use crate::control::Command;
use crate::core::Connection;
use crate::refusal::{Refusal, refuse};

const MAX_EXPRESSION_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Subscription {
    pub version: i64,
    /// A bad expression fails the pulls that rely on it, and not the client's other subscriptions.
    pub filter: Result<Filter, Refusal>,
}

/// What a connection's heartbeats have said.
///
/// Pulls are filtered by their own connection's subscription. Java keeps one for the whole group, so there
/// a member with another expression makes the rest miss messages.
#[derive(Debug, Default)]
pub struct Session {
    pub has_joined: bool,
    /// For our requests to the client.
    format: Format,
    /// By group and topic.
    subscriptions: HashMap<String, HashMap<String, Subscription>>,
}

impl Session {
    pub(super) fn subscription(&self, group: &str, topic: &str) -> Option<&Subscription> {
        self.subscriptions.get(group)?.get(topic)
    }
}

pub(super) fn parse_filter(expression_type: &str, expression: &str) -> Result<Filter, Refusal> {
    if expression.len() > MAX_EXPRESSION_BYTES {
        refuse!(SUBSCRIPTION_PARSE_FAILED, "the filter is longer than {MAX_EXPRESSION_BYTES} bytes");
    }
    match expression_type {
        "" | "TAG" => Ok(Filter::tags(expression)),
        other => refuse!(SYSTEM_ERROR, "filters of type {other:?} are not supported"),
    }
}

pub(super) fn heartbeat(call: &Call<'_>) -> Handled {
    let heartbeat: Heartbeat = serde_json::from_slice(call.command.body)?;
    let session = &mut *call.connection.session.borrow_mut();
    session.has_joined = true;
    session.format = call.command.head.format;
    for consumer in &heartbeat.consumer_data_set {
        let subscriptions = consumer.subscription_data_set.iter().map(|data| {
            let filter = parse_filter(&data.expression_type, &data.sub_string);
            (data.topic.clone(), Subscription { version: data.sub_version, filter })
        });
        session.subscriptions.insert(consumer.group_name.clone(), subscriptions.collect());
    }
    // The reply does not offer heartbeat V2, so clients always send their subscriptions.
    Ok(Next::Ask(Box::new(Command::Heartbeat(call.connection.id, heartbeat))))
}

pub(super) fn unregister(call: &Call<'_>) -> Handled {
    let header: UnregisterClient<'_> = call.command.fields()?;
    let Some(group) = header.consumer_group else { return call.succeed(&(), &[]) };
    call.connection.session.borrow_mut().subscriptions.remove(group);
    Ok(Next::Ask(Box::new(Command::Leave(call.connection.id, group.to_owned()))))
}

pub(super) fn list_consumers(call: &Call<'_>) -> Handled {
    let header: OfGroup<'_> = call.command.fields()?;
    Ok(Next::Ask(Box::new(Command::ListConsumers(header.group.to_owned()))))
}

pub fn notify_rebalance(connection: &Connection, group: &str) {
    // Such a client rebalances on its own timer once it reads again.
    if !connection.is_backlogged() {
        let head = Head::request(connection.session.borrow().format, request::NOTIFY_CONSUMER_IDS_CHANGED, 0);
        head.oneway().encode(connection.output.borrow_mut().text(), &OfGroup { group }, &[]);
    }
}
