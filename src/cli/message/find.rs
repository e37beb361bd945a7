//! `hypergol message get` and `find`.

use anyhow::{Context, bail, ensure};
use hypergol_bench::OutputFormat;
use hypergol_remoting::code::{request, response};
use hypergol_remoting::headers::{PullMessage, QueryMessage, ViewMessage, pull_flag};
use hypergol_remoting::properties;
use hypergol_remoting::record::{Record, parse_offset_id, records};

use super::show;
use crate::cli::brokers::{Selection, address_of, unless};
use crate::cli::print;
use crate::records::property;
use crate::{names, text};

/// The most that a broker gives.
const MAX_FOUND: i32 = 64;

#[derive(Debug, clap::Args)]
pub struct GetArgs {
    topic: String,
    /// The id that a send's reply, `tail --format json` and the console show
    #[arg(required_unless_present = "offset", conflicts_with = "offset")]
    offset_id: Option<String>,
    /// The queue
    #[arg(long, value_name = "ID", requires = "offset")]
    queue: Option<u16>,
    /// The offset in that queue
    #[arg(long, value_name = "N", requires = "queue", value_parser = clap::value_parser!(i64).range(0..))]
    offset: Option<i64>,
    #[command(flatten)]
    on: Selection,
}

#[derive(Debug, clap::Args)]
pub struct FindArgs {
    topic: String,
    /// A key, or a message id
    key: String,
    /// Only those stored from this time in UTC on, or since this long ago
    #[arg(long, value_name = "TIME", value_parser = text::parse_time)]
    since: Option<i64>,
    /// Only those stored up to then
    #[arg(long, value_name = "TIME", value_parser = text::parse_time)]
    until: Option<i64>,
    #[command(flatten)]
    on: Selection,
}

fn print_all(found: &[Record<'_>], format: OutputFormat) -> anyhow::Result<()> {
    let heading = (format == OutputFormat::Table).then(show::heading);
    heading
        .into_iter()
        .chain(found.iter().map(|record| show::line(record, format)))
        .try_for_each(|line| print(&line))
}

pub fn get(GetArgs { topic, offset_id, queue, offset, on }: &GetArgs) -> anyhow::Result<()> {
    let body = if let Some(offset_id) = offset_id {
        let (host, handle) = parse_offset_id(offset_id)
            .with_context(|| format!("{offset_id:?} is not an offset id; try hypergol message find"))?;
        let mut broker = on.remote.connect(&address_of(&on.remote, host)?)?;
        broker
            .call(request::VIEW_MESSAGE_BY_ID, &ViewMessage { handle, topic: Some(topic) }, &[])?
            .body
            .to_vec()
    } else {
        let (queue, offset) = queue.zip(*offset).expect("clap requires both");
        let mut holders = on.with_topic(topic)?;
        let [(broker, _)] = &mut holders[..] else {
            bail!("several brokers have the topic {topic}; choose one with --broker")
        };
        let pull = PullMessage::long_poll(names::TOOLS_GROUP, topic, queue.into(), offset);
        let reply = broker.client.exchange(
            request::PULL_MESSAGE,
            &PullMessage { max_messages: 1, sys_flag: pull_flag::SUBSCRIPTION, ..pull },
            &[],
        )?;
        ensure!(
            reply.head.code == response::SUCCESS,
            "there is no message at offset {offset} of queue {queue}: {}",
            reply.remark()
        );
        reply.body.to_vec()
    };
    print_all(&[Record::parse(&body)?], on.remote.format)
}

pub fn find(FindArgs { topic, key, since, until, on }: &FindArgs) -> anyhow::Result<()> {
    let mut bodies = Vec::new();
    for (mut broker, _) in on.with_topic(topic)? {
        for is_unique_key in [false, true] {
            let query = QueryMessage {
                topic,
                key: key.as_bytes(),
                max_messages: MAX_FOUND,
                begin_ms: since.unwrap_or(0),
                end_ms: until.unwrap_or(i64::MAX),
                is_unique_key,
                index_type: Some(if is_unique_key { "U" } else { "K" }),
            };
            bodies.extend(
                unless(response::QUERY_NOT_FOUND, broker.client.call(request::QUERY_MESSAGE, &query, &[]))?
                    .map(|reply| reply.body.to_vec()),
            );
        }
    }
    let mut found = bodies.iter().flat_map(|body| records(body)).collect::<Result<Vec<_>, _>>()?;
    // Java answers with whatever has the same hash.
    found.retain(|record| {
        let has_key = property(record, properties::KEYS).split(' ').any(|word| word == key)
            || property(record, properties::UNIQ_KEY) == *key;
        has_key && record.topic == topic.as_bytes()
    });
    found.sort_by_key(|record| (record.store_ms, record.offset_id()));
    found.dedup();
    ensure!(!found.is_empty(), "no message of {topic} has the key or id {key:?}");
    print_all(&found, on.remote.format)
}
