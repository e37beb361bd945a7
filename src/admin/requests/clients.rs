//! Who is connected, and the questions that tools put to a consumer through us.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use futures::channel::oneshot;
use hypergol_remoting::admin::ConsumerConnections;
use hypergol_remoting::headers::{OfGroup, OfMember, OfMessage, OfProducerGroup};
use hypergol_shards::uring::wall_ms;
use serde_json::json;

use super::{Call, Reply, Served};
use crate::access::Right;
use crate::admin::changes::log_change;
use crate::control::{MemberView, Members};
use crate::core::Mail;
use crate::handlers::{Push, Question};
use crate::records::decode;
use crate::refusal::{Refusal, refuse};

/// As long as Java waits.
const ANSWER_PATIENCE: Duration = Duration::from_secs(10);

async fn members_of(call: &Call<'_>, group: &str) -> Result<Vec<MemberView>, Refusal> {
    call.caller.permit(Right::Group, group)?;
    let group = group.to_owned();
    call.admin.members(move |members| members.of_group(&group)).await
}

pub(super) async fn consumers(call: &Call<'_>) -> Served {
    let group = call.command.fields::<OfGroup<'_>>()?.group;
    let members = members_of(call, group).await?;
    let Some(&MemberView { model: message_model, consume_type, from: consume_from_where, .. }) =
        members.last()
    else {
        refuse!(CONSUMER_NOT_ONLINE, "the group {group:?} has no consumers");
    };
    let connection_set = members.iter().map(|member| member.client.clone()).collect();
    let mut subscription_table: BTreeMap<_, _> =
        members.into_iter().flat_map(|member| member.subscriptions).collect();
    subscription_table
        .values_mut()
        .filter(|data| !data.is_sql())
        .for_each(|data| data.expression_type = "TAG".into());
    let connections = ConsumerConnections {
        connection_set,
        subscription_table,
        consume_type,
        message_model,
        consume_from_where,
    };
    let mut body = serde_json::to_value(&connections)?;
    // Tools tell by the tags whether a message was filtered out.
    for (topic, data) in connections.subscription_table.iter().filter(|(_, data)| !data.is_sql()) {
        let tags = data.sub_string.split("||").map(str::trim).filter(|tag| !matches!(*tag, "" | "*"));
        body["subscriptionTable"][topic]["tagsSet"] = tags.collect();
    }
    call.json(&body)
}

pub(super) async fn producers(call: &Call<'_>) -> Served {
    call.caller.check_admin_if_known()?;
    let wanted = call.command.fields::<OfProducerGroup<'_>>()?.group;
    let all = call.admin.members(Members::all_producers).await?;
    let clients: Vec<_> =
        all.into_iter().filter(|(group, ..)| **group == *wanted).map(|(_, client, _)| client).collect();
    if clients.is_empty() {
        refuse!(SYSTEM_ERROR, "the producer group {wanted:?} has no connections");
    }
    call.json(&json!({ "connectionSet": clients }))
}

pub(super) async fn all_producers(call: &Call<'_>) -> Served {
    call.caller.check_admin_if_known()?;
    let mut by_group = BTreeMap::<_, Vec<_>>::new();
    for (group, client, silence) in call.admin.paced(call.admin.members(Members::all_producers).await?) {
        by_group.entry(group).or_default().push(json!({
            "clientId": client.client_id,
            "remoteIP": format!("/{}", client.client_addr),
            "language": client.language,
            "version": client.version,
            "lastUpdateTimestamp": wall_ms() - silence.as_millis() as i64,
        }));
    }
    call.json(&json!({ "data": by_group }))
}

pub(super) async fn running_info(call: &Call<'_>) -> Served {
    let wants_stack = call.command.fields::<OfMember<'_>>()?.wants_stack;
    pass_on(call, vec![("jstackEnable", wants_stack.to_string())], Bytes::new()).await
}

pub(super) async fn consume_directly(call: &Call<'_>) -> Served {
    call.caller.check_admin()?;
    let (member, message) = (call.command.fields::<OfMember<'_>>()?, call.command.fields::<OfMessage<'_>>()?);
    let record = call.admin.fetch(call.caller, call.admin.resolve(message.offset_id)?).await?;
    let (offset_id, topic) =
        (decode(&record).offset_id(), String::from_utf8_lossy(decode(&record).topic).into());
    log_change(
        call.caller,
        format_args!("gave the message {offset_id} to {:?} of {:?}", member.client_id, member.group),
    );
    let broker_name = call.admin.settings().broker_name.clone();
    pass_on(call, vec![("msgId", offset_id), ("topic", topic), ("brokerName", broker_name)], record).await
}

async fn pass_on(call: &Call<'_>, mut fields: Vec<(&'static str, String)>, body: Bytes) -> Served {
    let OfMember { group, client_id, .. } = call.command.fields()?;
    let members = members_of(call, group).await?;
    let Some(member) = members.iter().rfind(|member| member.client.client_id == client_id) else {
        refuse!(SYSTEM_ERROR, "the consumer {client_id:?} of {group:?} is not online");
    };
    fields.extend([("consumerGroup", group.to_owned()), ("clientId", client_id.to_owned())]);
    let (answer, answered) = oneshot::channel();
    let question = Box::new(Question { code: call.command.head.code, fields, body, answer });
    call.admin.node.post(member.connection.core(), Mail::Push(member.connection, Push::Question(question)));
    match tokio::time::timeout(ANSWER_PATIENCE, answered).await {
        Ok(Ok(answer)) => answer.map(Reply::from),
        Ok(Err(_)) | Err(_) => refuse!(CONSUME_MSG_TIMEOUT, "the consumer {client_id:?} did not answer"),
    }
}
