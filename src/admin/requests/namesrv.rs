//! What tools ask of the name server besides routes.

use hypergol_remoting::admin::TopicList;
use hypergol_remoting::code::request::*;
use hypergol_remoting::headers::{KeyValue, OfBroker, OfCluster, OfTopic};

use super::{Call, Reply, Served, topics};
use crate::refusal::refuse;

/// Tools note the queues of an ordered topic here. It is the only namespace, and follows from the catalog.
const ORDERED_TOPICS: &str = "ORDER_TOPIC_CONFIG";

pub(super) fn serve(call: &Call<'_>) -> Served {
    let settings = call.admin.settings();
    match call.command.head.code {
        GET_ALL_TOPIC_LIST_FROM_NAMESERVER => list(call, true),
        GET_TOPICS_BY_CLUSTER => {
            list(call, call.command.fields::<OfCluster<'_>>()?.cluster == settings.cluster)
        }
        GET_SYSTEM_TOPIC_LIST_FROM_NS => topics::built_in(call, Some(settings.route_address(call.local_ip))),
        DELETE_TOPIC_IN_NAMESRV => delete_route(call),
        WIPE_WRITE_PERM_OF_BROKER => set_writable(call, false, "wipeTopicCount"),
        ADD_WRITE_PERM_OF_BROKER => set_writable(call, true, "addTopicCount"),
        PUT_KV_CONFIG | GET_KV_CONFIG | DELETE_KV_CONFIG => key_value(call),
        code => refuse!(REQUEST_CODE_NOT_SUPPORTED, "the name server does not support request code {code}"),
    }
}

fn list(call: &Call<'_>, is_ours: bool) -> Served {
    let topic_list = topics::visible(call).filter(|_| is_ours).map(|topic| topic.name.to_string()).collect();
    call.json(&TopicList { topic_list, broker_addr: None })
}

/// Tools ask for this after they have deleted the topic on the broker, which took the route with it.
fn delete_route(call: &Call<'_>) -> Served {
    call.caller.check_admin_if_known()?;
    if let Some(topic) = call.catalog.topic(call.command.fields::<OfTopic<'_>>()?.topic) {
        refuse!(SYSTEM_ERROR, "the topic {} still exists; delete it on the broker", topic.name);
    }
    Ok(Reply::default())
}

fn set_writable(call: &Call<'_>, is_writable: bool, count_key: &'static str) -> Served {
    let (name, ours) =
        (call.command.fields::<OfBroker<'_>>()?.broker_name, &call.admin.settings().broker_name);
    if name != ours {
        refuse!(INVALID_PARAMETER, "there is no broker {name:?}; this name server knows {ours}");
    }
    call.admin.set_routes_writable(call.caller, is_writable)?;
    Ok(Reply::default().with(count_key, call.catalog.topic_count()))
}

fn key_value(call: &Call<'_>) -> Served {
    let KeyValue { namespace, key, value } = call.command.fields()?;
    let topic = call.catalog.topic(key).filter(|topic| topic.settings.ordered && namespace == ORDERED_TOPICS);
    let current =
        topic.map(|topic| format!("{}:{}", call.admin.settings().broker_name, topic.settings.write_queues));
    match (call.command.head.code, current) {
        (GET_KV_CONFIG, Some(current)) => Ok(Reply::default().with("value", current)),
        (GET_KV_CONFIG, None) => refuse!(QUERY_NOT_FOUND, "there is no {key:?} in {namespace:?}"),
        // What is asked for is so already.
        (PUT_KV_CONFIG, Some(current))
            if value.map(|value| value.trim_end_matches(';')) == Some(&current) =>
        {
            Ok(Reply::default())
        }
        (DELETE_KV_CONFIG, None) => Ok(Reply::default()),
        _ => refuse!(
            REQUEST_CODE_NOT_SUPPORTED,
            "the name server keeps no keys but those of {ORDERED_TOPICS}, which follow from the topics"
        ),
    }
}
