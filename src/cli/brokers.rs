//! The brokers behind a name server, ours or Java's, and the questions that several commands put to them.

use std::net::ToSocketAddrs;

use anyhow::{Context, ensure};
use hypergol_bench::Remote;
use hypergol_remoting::admin::{GroupTable, QueueProgress, QueueStats, QueueTable, TopicConfig};
use hypergol_remoting::bodies::{ClusterInfo, MASTER_ID};
use hypergol_remoting::client::{Client, ClientError};
use hypergol_remoting::code::{request, response};
use hypergol_remoting::headers::{GetConsumeStats, OfTopic};
use hypergol_remoting::record::Host;

#[derive(Debug, clap::Args)]
pub struct Selection {
    /// Only the broker of this name [default: all]
    #[arg(short, long, value_name = "NAME")]
    broker: Option<String>,
    #[command(flatten)]
    pub remote: Remote,
}

/// A master.
pub struct Broker {
    pub name: String,
    pub cluster: String,
    pub client: Client,
}

impl Selection {
    /// From every name server. A route is that of all brokers, so it stays if only one was chosen.
    pub fn delete_route(&self, topic: &str) -> anyhow::Result<()> {
        for address in
            self.remote.namesrv.split(';').filter(|address| !address.is_empty() && self.broker.is_none())
        {
            self.remote.connect(address)?.call(request::DELETE_TOPIC_IN_NAMESRV, &OfTopic { topic }, &[])?;
        }
        Ok(())
    }

    pub fn cluster_info(&self) -> anyhow::Result<ClusterInfo> {
        let mut info: ClusterInfo = self.remote.namesrv()?.fetch(request::GET_BROKER_CLUSTER_INFO, &())?;
        info.broker_addr_table.retain(|name, _| self.broker.as_ref().is_none_or(|wanted| wanted == name));
        let named = self.broker.as_ref().map(|name| format!(" named {name}")).unwrap_or_default();
        ensure!(!info.broker_addr_table.is_empty(), "the name server knows no broker{named}");
        Ok(info)
    }

    /// It fails if any is down, since a command would then do or tell only a part.
    pub fn masters(&self) -> anyhow::Result<Vec<Broker>> {
        let brokers = self.cluster_info()?.broker_addr_table.into_iter().map(|(name, data)| {
            let address = data
                .broker_addrs
                .get(&MASTER_ID)
                .with_context(|| format!("{name} has no master; choose another with --broker"))?;
            Ok(Broker {
                client: self.remote.connect(address).with_context(|| name.clone())?,
                name,
                cluster: data.cluster,
            })
        });
        brokers.collect()
    }

    pub fn with_topic(&self, topic: &str) -> anyhow::Result<Vec<(Broker, TopicConfig)>> {
        let mut found = Vec::new();
        for mut broker in self.masters()? {
            found.extend(broker.topic(topic)?.map(|config| (broker, config)));
        }
        ensure!(!found.is_empty(), "the topic {topic} does not exist");
        Ok(found)
    }

    /// It does not ask for the one group, which would create it.
    pub fn with_group(&self, group: &str) -> anyhow::Result<Vec<Broker>> {
        let mut found = Vec::new();
        for mut broker in self.masters()? {
            if broker.groups()?.subscription_group_table.contains_key(group) {
                found.push(broker);
            }
        }
        ensure!(!found.is_empty(), "the group {group} does not exist");
        Ok(found)
    }
}

/// The broker that an offset id names. One of the name server's must match, so that an id cannot send us, with
/// our signature, to just any address. A lone broker may have moved since it stored the message.
pub fn address_of(remote: &Remote, host: Host) -> anyhow::Result<String> {
    let masters = remote.namesrv()?.masters()?;
    let is_it = |address: &&String| {
        address.to_socket_addrs().is_ok_and(|mut found| found.any(|at| Host::from(at) == host))
    };
    let found = masters.iter().find(is_it).or(masters.first().filter(|_| masters.len() == 1));
    found
        .cloned()
        .with_context(|| format!("the id is of a broker at {host}, which the name server does not know"))
}

/// Takes one refusal as there being nothing.
pub fn unless<T>(code: i32, outcome: Result<T, ClientError>) -> Result<Option<T>, ClientError> {
    outcome.map(Some).or_else(|error| if error.has_code(code) { Ok(None) } else { Err(error) })
}

impl Broker {
    pub fn topic(&mut self, topic: &str) -> Result<Option<TopicConfig>, ClientError> {
        unless(response::TOPIC_NOT_EXIST, self.client.fetch(request::GET_TOPIC_CONFIG, &OfTopic { topic }))
    }

    pub fn groups(&mut self) -> Result<GroupTable, ClientError> {
        self.client.fetch(request::GET_ALL_SUBSCRIPTIONGROUP_CONFIG, &())
    }

    pub fn queues(&mut self, topic: &str) -> Result<QueueTable<QueueStats>, ClientError> {
        Ok(QueueTable::decode(
            self.client.call(request::GET_TOPIC_STATS_INFO, &OfTopic { topic }, &[])?.body,
        )?)
    }

    pub fn progress(
        &mut self,
        group: &str,
        topic: Option<&str>,
    ) -> Result<QueueTable<QueueProgress>, ClientError> {
        let fields = GetConsumeStats { group, topic, topics: None };
        Ok(QueueTable::decode(self.client.call(request::GET_CONSUME_STATS, &fields, &[])?.body)?)
    }
}

pub fn lag(progress: &QueueProgress) -> i64 {
    (progress.broker_offset - progress.consumer_offset).max(0)
}
