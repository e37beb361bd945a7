//! `hypergol topic`.

use anyhow::{Context, ensure};
use clap::{Subcommand, value_parser};
use hypergol_remoting::admin::{GroupList, TopicConfig, TopicTable};
use hypergol_remoting::code::request;
use hypergol_remoting::headers::{OfTopic, TEMPLATE_TOPIC, UpdateTopic, perm};
use serde_json::{Value, json};

use super::brokers::{Broker, Selection, lag};
use super::output::{Consent, show};
use crate::server::controls::parse_permission;
use crate::{names, text};

const DEFAULT_QUEUES: u16 = 8;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Create a topic, with 8 queues on each broker unless told otherwise
    #[command(
        after_help = "Example:\n  hypergol topic create orders --queues 16 --attribute message.type=FIFO\n\nLike mqadmin updateTopic."
    )]
    Create(Edit),
    /// List the topics
    #[command(after_help = "Example:\n  hypergol topic list --format json\n\nLike mqadmin topicList.")]
    List {
        /// With system, retry and dead-letter topics
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        on: Selection,
    },
    /// Show a topic's queues, and the groups that consume it
    #[command(after_help = "Example:\n  hypergol topic describe orders\n\nLike mqadmin topicStatus.")]
    Describe {
        topic: String,
        #[command(flatten)]
        on: Selection,
    },
    /// Change what is given, and keep the rest
    #[command(
        after_help = "Example:\n  hypergol topic update orders --permission read-only\n\nLike mqadmin updateTopic and updateTopicPerm."
    )]
    Update {
        #[command(flatten)]
        edit: Edit,
        #[command(flatten)]
        consent: Consent,
    },
    /// Delete a topic with its messages and offsets
    #[command(after_help = "Example:\n  hypergol topic delete orders\n\nLike mqadmin deleteTopic.")]
    Delete {
        topic: String,
        #[command(flatten)]
        consent: Consent,
        #[command(flatten)]
        on: Selection,
    },
}

#[derive(Debug, clap::Args)]
pub struct Edit {
    topic: String,
    /// How many queues are written and read
    #[arg(short, long, value_name = "N", value_parser = value_parser!(u16).range(1..))]
    queues: Option<u16>,
    /// How many of them are written. Lower this first, and --queues once the rest are consumed
    #[arg(long, value_name = "N")]
    write_queues: Option<u16>,
    /// read-write, read-only, write-only or none
    #[arg(long, value_name = "WHAT", value_parser = parse_permission)]
    permission: Option<u8>,
    /// Set an attribute, or with no value remove it; may be repeated
    #[arg(long = "attribute", value_name = "KEY=VALUE")]
    attributes: Vec<String>,
    #[command(flatten)]
    on: Selection,
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Create(edit) => edit.create(),
            Self::List { all, on } => list(all, &on),
            Self::Describe { topic, on } => describe(&topic, &on),
            Self::Update { edit, consent } => edit.update(consent),
            Self::Delete { topic, consent, on } => delete(&topic, consent, &on),
        }
    }
}

fn row(broker: &Broker, config: &TopicConfig) -> Value {
    json!({
        "topic": config.topic_name,
        "broker": broker.name,
        "write_queues": config.write_queue_nums,
        "read_queues": config.read_queue_nums,
        "permission": text::permission(config.perm),
        "attributes": config.attributes,
    })
}

impl Edit {
    fn create(&self) -> anyhow::Result<()> {
        let mut brokers = self.on.masters()?;
        for broker in &mut brokers {
            ensure!(
                broker.topic(&self.topic)?.is_none(),
                "{} has the topic {} already; use hypergol topic update",
                broker.name,
                self.topic
            );
        }
        let (read_queue_nums, write_queue_nums) = (DEFAULT_QUEUES, DEFAULT_QUEUES);
        let new = TopicConfig {
            read_queue_nums,
            write_queue_nums,
            perm: perm::READ | perm::WRITE,
            ..TopicConfig::default()
        };
        self.apply(brokers.into_iter().map(|broker| (broker, new.clone())).collect())
    }

    fn update(&self, consent: Consent) -> anyhow::Result<()> {
        let changes_any = self.queues.or(self.write_queues).is_some()
            || self.permission.is_some()
            || !self.attributes.is_empty();
        ensure!(changes_any, "give --queues, --write-queues, --permission or --attribute");
        let holders = self.on.with_topic(&self.topic)?;
        if let Some(queues) =
            self.queues.filter(|&queues| holders.iter().any(|(_, config)| queues < config.read_queue_nums))
        {
            consent.ask(&format!(
                "hide from consumers all messages of {} in queue {queues} and above",
                self.topic
            ))?;
        }
        self.apply(holders)
    }

    fn apply(&self, brokers: Vec<(Broker, TopicConfig)>) -> anyhow::Result<()> {
        let edits = self.attributes.iter().map(|attribute| {
            match attribute.split_once('=').filter(|_| !attribute.contains(',')) {
                Some((key, "")) => Ok(format!("-{key}")),
                Some(_) => Ok(format!("+{attribute}")),
                None => Err(anyhow::anyhow!("--attribute {attribute:?} is not KEY=VALUE without a comma")),
            }
        });
        let (edits, mut rows) = (edits.collect::<anyhow::Result<Vec<_>>>()?.join(","), Vec::new());
        for (mut broker, config) in brokers {
            let fields = UpdateTopic {
                topic: &self.topic,
                default_topic: Some(TEMPLATE_TOPIC),
                read_queues: self.queues.unwrap_or(config.read_queue_nums).into(),
                write_queues: self.write_queues.or(self.queues).unwrap_or(config.write_queue_nums).into(),
                perm: self.permission.map_or(config.perm, |bits| bits | config.perm & perm::INHERIT).into(),
                filter_type: Some("SINGLE_TAG"),
                sys_flag: Some(config.topic_sys_flag),
                order: config.order,
                attributes: Some(&edits),
            };
            ensure!(
                fields.write_queues <= fields.read_queues,
                "messages in the queues that are written and not read would be stranded; raise --queues"
            );
            broker
                .client
                .call(request::UPDATE_AND_CREATE_TOPIC, &fields, &[])
                .with_context(|| broker.name.clone())?;
            rows.extend(broker.topic(&self.topic)?.map(|config| row(&broker, &config)));
        }
        show(self.on.remote.format, &rows.into())
    }
}

fn list(all: bool, on: &Selection) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for mut broker in on.masters()? {
        let table: TopicTable = broker.client.fetch(request::GET_ALL_TOPIC_CONFIG, &())?;
        let is_plain = |name: &str| {
            !names::is_built_in(name, &broker.cluster, &broker.name) && names::owner_of(name).is_none()
        };
        rows.extend(
            table
                .topic_config_table
                .values()
                .filter(|config| all || is_plain(&config.topic_name))
                .map(|config| row(&broker, config)),
        );
    }
    rows.sort_by(|this, that| this["topic"].as_str().cmp(&that["topic"].as_str()));
    show(on.remote.format, &rows.into())
}

fn describe(topic: &str, on: &Selection) -> anyhow::Result<()> {
    let (mut settings, mut queues, mut lags) =
        (Vec::new(), Vec::new(), std::collections::BTreeMap::<_, i64>::new());
    let (mut messages, mut per_second) = (0, 0.0);
    for (mut broker, config) in on.with_topic(topic)? {
        settings.push(row(&broker, &config));
        let table = broker.queues(topic)?;
        per_second += table.per_second;
        for (queue, stats) in table.rows {
            let (min, max) = (stats.min_offset, stats.max_offset);
            let last = (stats.last_update_timestamp > 0).then(|| text::time(stats.last_update_timestamp));
            queues.push(json!({ "broker": broker.name, "queue": queue.queue_id, "min": min, "max": max, "last_stored": last }));
            messages += max - min;
        }
        for group in broker
            .client
            .fetch::<GroupList>(request::QUERY_TOPIC_CONSUME_BY_WHO, &OfTopic { topic })?
            .group_list
        {
            let behind: i64 =
                broker.progress(&group, Some(topic))?.rows.iter().map(|(_, progress)| lag(progress)).sum();
            *lags.entry(group).or_default() += behind;
        }
    }
    let groups: Value = lags.into_iter().map(|(group, lag)| json!({ "group": group, "lag": lag })).collect();
    let all = json!({ "topic": topic, "messages": messages, "in_per_second": per_second, "brokers": settings, "queues": queues, "groups": groups });
    show(on.remote.format, &all)
}

fn delete(topic: &str, consent: Consent, on: &Selection) -> anyhow::Result<()> {
    let (mut holders, mut counts) = (on.with_topic(topic)?, Vec::new());
    for (broker, _) in &mut holders {
        counts.push(
            broker
                .queues(topic)?
                .rows
                .iter()
                .map(|(_, stats)| stats.max_offset - stats.min_offset)
                .sum::<u64>(),
        );
    }
    consent.ask(&format!("delete the topic {topic} with its {} messages", counts.iter().sum::<u64>()))?;
    let mut rows = Vec::new();
    for ((mut broker, _), count) in holders.into_iter().zip(counts) {
        broker.client.delete_topic(topic).with_context(|| broker.name.clone())?;
        rows.push(json!({ "topic": topic, "broker": broker.name, "deleted_messages": count }));
    }
    on.delete_route(topic)?;
    show(on.remote.format, &rows.into())
}
