//! Registering with other name servers, as a Java broker does. Each has a thread, so that none delays another.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::ensure;
use hypergol_remoting::admin::{DataVersion, Registration, TopicConfig, TopicTable};
use hypergol_remoting::client::Client;
use hypergol_remoting::code::request;
use hypergol_remoting::headers::{RegisterBroker, TEMPLATE_TOPIC};
use hypergol_remoting::record::body_crc;
use hypergol_shards::catalog::Catalog;
use hypergol_shards::uring::wall_ms;

use crate::core::Node;

/// A name server forgets a broker that has been silent for two minutes.
const HEARTBEAT: Duration = Duration::from_secs(30);
const LOOK_INTERVAL: Duration = Duration::from_millis(100);
const RETRY_PAUSE: Duration = Duration::from_secs(1);
/// So many fit in a frame with the longest attributes.
const TOPICS_PER_REQUEST: usize = 2000;

pub fn spawn(node: &Arc<Node>) -> io::Result<()> {
    for address in node.settings.name_servers.clone() {
        let node = Arc::clone(node);
        let keep_registered = move || {
            let mut last_error = String::new();
            while let Err(error) = stay_registered(&node, &address, &mut last_error) {
                let error = format!("{error:#}");
                if std::mem::replace(&mut last_error, error.clone()) != error {
                    tracing::warn!(
                        "cannot register with the name server {address}, and will keep trying: {error}"
                    );
                }
                thread::sleep(RETRY_PAUSE);
            }
        };
        thread::Builder::new().name("register".into()).spawn(keep_registered)?;
    }
    Ok(())
}

/// Until the broker stops. The name server drops its routes when this connection closes.
fn stay_registered(node: &Node, address: &str, last_error: &mut String) -> anyhow::Result<()> {
    let (settings, mut client) = (&node.settings, Client::connect(address)?);
    let (local, peer) = (client.socket().local_addr()?, client.socket().peer_addr()?);
    let is_here = peer.ip().is_loopback() || peer.ip() == local.ip();
    if is_here && Some(peer.port()) == settings.namesrv_port {
        return Ok(());
    }
    ensure!(
        is_here || !settings.listen.is_loopback(),
        "its clients could not reach this broker; give --listen"
    );
    let own_address =
        settings.route_address(if settings.listen.is_unspecified() { local.ip() } else { settings.listen });

    let mut version = DataVersion { timestamp: wall_ms(), ..DataVersion::default() };
    let (mut known, mut seen_version, mut all_due) = (BTreeMap::new(), None, Instant::now());
    while !node.is_stopping.load(Ordering::Relaxed) {
        let (catalog, is_due) = (node.catalog.load_full(), Instant::now() >= all_due);
        if seen_version.replace(catalog.version()) != Some(catalog.version()) || is_due {
            let topics = routes(node, &catalog);
            let news: Vec<_> = topics
                .values()
                .filter(|topic| is_due || known.get(&topic.topic_name) != Some(*topic))
                .collect();
            for part in news.chunks(TOPICS_PER_REQUEST) {
                // Only a new version changes a route. Without a change it must stay, or it would undo wipeWritePerm.
                version.counter +=
                    u64::from(part.iter().any(|&topic| known.get(&topic.topic_name) != Some(topic)));
                register(node, &mut client, &own_address, part, version)?;
            }
            if known.is_empty() {
                tracing::info!("registered with the name server {address} as {own_address}");
                last_error.clear();
            }
            known = topics;
            if is_due {
                all_due = Instant::now() + HEARTBEAT;
            }
        }
        thread::sleep(LOOK_INTERVAL);
    }
    Ok(())
}

fn routes(node: &Node, catalog: &Catalog) -> BTreeMap<String, TopicConfig> {
    let controls = node.settings.controls(catalog);
    let topics = catalog.topics().map(|topic| {
        // A registration cannot take a route back, but one without permissions is of no use.
        let is_closed = *topic.name == *TEMPLATE_TOPIC && !controls.creates_topics;
        let perm = if is_closed { 0 } else { controls.route_perm(topic.settings.perm) };
        (topic.name.to_string(), TopicConfig { perm, ..topic.config() })
    });
    topics.collect()
}

fn register(
    node: &Node,
    client: &mut Client,
    address: &str,
    topics: &[&TopicConfig],
    data_version: DataVersion,
) -> anyhow::Result<()> {
    let topic_config_table = topics.iter().map(|&topic| (topic.topic_name.clone(), topic.clone())).collect();
    let body = serde_json::to_vec(&Registration {
        topic_config_serialize_wrapper: TopicTable { topic_config_table, data_version },
        filter_server_list: [],
    })?;
    let fields = RegisterBroker {
        cluster: &node.settings.cluster,
        broker_name: &node.settings.broker_name,
        address,
        replication_address: address,
        body_crc: body_crc(&body) as i32,
        ..RegisterBroker::default()
    };
    Ok(client.call(request::REGISTER_BROKER, &fields, &body).map(drop)?)
}
