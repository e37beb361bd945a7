//! The name server. It answers from the catalog, so a topic has its route the moment that it exists.

use std::sync::atomic::Ordering;

use hypergol_remoting::bodies::{BrokerData, ClusterInfo, MASTER_ID, QueueData, TopicRoute};
use hypergol_remoting::headers::{OfTopic, TEMPLATE_TOPIC, perm};
use hypergol_shards::catalog::TopicSettings;

use super::{Call, Handled};
use crate::names;
use crate::refusal::Refusal;

fn this_broker(call: &Call<'_>) -> BrokerData {
    let settings = call.settings();
    BrokerData {
        broker_addrs: [(MASTER_ID, settings.route_address(call.connection.local_ip))].into(),
        broker_name: settings.broker_name.clone(),
        cluster: settings.cluster.clone(),
        enable_acting_master: false,
    }
}

pub(super) fn route(call: &Call<'_>) -> Handled {
    let name = call.command.fields::<OfTopic<'_>>()?.topic;
    let coming = TopicSettings {
        read_queues: 1,
        write_queues: 1,
        perm: perm::READ | perm::WRITE,
        ..TopicSettings::default()
    };
    let topic = match call.topic(name) {
        Ok(_) if name == TEMPLATE_TOPIC && !call.controls().creates_topics => {
            return Err(Refusal::no_such_topic(name));
        }
        Ok(topic) => &topic.settings,
        // A consumer heartbeats only to brokers that some route names. This way it finds us even before
        // its topics exist, and that heartbeat creates the retry topic.
        Err(_)
            if name
                .strip_prefix(names::RETRY_PREFIX)
                .is_some_and(|group| names::check_group(group).is_ok()) =>
        {
            &coming
        }
        Err(refusal) => return Err(refusal),
    };
    let is_wiped = call.core.node.is_write_perm_wiped.load(Ordering::Relaxed);
    let queues = QueueData {
        broker_name: call.settings().broker_name.clone(),
        perm: call.controls().route_perm(topic.perm) & if is_wiped { !perm::WRITE } else { !0 },
        read_queue_nums: topic.read_queues.into(),
        write_queue_nums: topic.write_queues.into(),
        topic_sys_flag: topic.sys_flag,
    };
    call.succeed_with_json(&TopicRoute {
        broker_datas: vec![this_broker(call)],
        queue_datas: vec![queues],
        ..TopicRoute::default()
    })
}

pub(super) fn cluster_info(call: &Call<'_>) -> Handled {
    let broker = this_broker(call);
    call.succeed_with_json(&ClusterInfo {
        cluster_addr_table: [(broker.cluster.clone(), vec![broker.broker_name.clone()])].into(),
        broker_addr_table: [(broker.broker_name.clone(), broker)].into(),
    })
}
