//! `hypergol message redrive`. It sends to the group's retry topic, so no other group sees a message twice.
//!
//! A group of its own keeps how far it has come. That moves after the sends, so an interruption may repeat a
//! few, and loses none.

use std::ops::Range;

use anyhow::{Context, ensure};
use hypergol_remoting::client::Client;
use hypergol_remoting::code::{request, response};
use hypergol_remoting::headers::{
    PullMessage, PullReply, QueryConsumerOffset, SendMessage, TEMPLATE_TOPIC, UpdateConsumerOffset,
};
use hypergol_remoting::record::records;
use serde_json::json;

use crate::cli::brokers::{Selection, unless};
use crate::cli::output::{Consent, show};
use crate::names::{self, REDRIVE_GROUP};
use crate::records::revived;

#[derive(Debug, clap::Args)]
pub struct Args {
    group: String,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    on: Selection,
}

pub fn run(Args { group, consent, on }: &Args) -> anyhow::Result<()> {
    let (topic, mut work) = (&*names::dead_letter_topic(group), Vec::new());
    for mut broker in on.with_group(group)? {
        let mut queues = Vec::new();
        for (queue, stats) in
            unless(response::TOPIC_NOT_EXIST, broker.queues(topic))?.into_iter().flat_map(|table| table.rows)
        {
            let fields = QueryConsumerOffset {
                group: REDRIVE_GROUP,
                topic,
                queue_id: queue.queue_id,
                zero_if_not_found: Some(false),
            };
            let done = unless(
                response::QUERY_NOT_FOUND,
                broker.client.offset(request::QUERY_CONSUMER_OFFSET, &fields),
            )?;
            let end = stats.max_offset as i64;
            queues.push((queue.queue_id, done.unwrap_or(0).clamp(stats.min_offset as i64, end)..end));
        }
        work.push((broker, queues));
    }
    let count: i64 =
        work.iter().flat_map(|(_, queues)| queues).map(|(_, offsets)| offsets.end - offsets.start).sum();
    if count > 0 {
        consent.ask(&format!("give {count} dead letters to the group {group} again"))?;
    }
    let rows = work.into_iter().map(|(mut broker, queues)| {
        let sent = queues
            .into_iter()
            .map(|(queue_id, offsets)| redrive(&mut broker.client, group, queue_id, offsets));
        let sent = sent.sum::<anyhow::Result<u64>>().with_context(|| broker.name.clone())?;
        Ok(json!({ "group": group, "broker": broker.name, "redriven": sent }))
    });
    show(on.remote.format, &rows.collect::<anyhow::Result<_>>()?)
}

/// What dies again meanwhile lies past `offsets`, and waits for the next run.
fn redrive(client: &mut Client, group: &str, queue_id: i32, mut offsets: Range<i64>) -> anyhow::Result<u64> {
    let (topic, retry_topic, mut sent) = (&*names::dead_letter_topic(group), names::retry_topic(group), 0);
    while !offsets.is_empty() {
        let max_messages = (offsets.end - offsets.start).min(32) as i32;
        let reply = client.exchange(
            request::PULL_MESSAGE,
            &PullMessage {
                max_messages,
                ..PullMessage::long_poll(REDRIVE_GROUP, topic, queue_id, offsets.start)
            },
            &[],
        )?;
        let is_answered = matches!(
            reply.head.code,
            response::SUCCESS | response::PULL_RETRY_IMMEDIATELY | response::PULL_OFFSET_MOVED
        );
        ensure!(is_answered, "cannot read {topic}: {}", reply.remark());
        let (next_offset, body) = (reply.fields::<PullReply>()?.next_offset, reply.body.to_vec());
        for record in records(&body) {
            let record = record?;
            let (sys_flag, encoded) = revived(&record);
            let fields = SendMessage {
                producer_group: Some(REDRIVE_GROUP.as_bytes()),
                topic: &retry_topic,
                default_topic: Some(TEMPLATE_TOPIC.as_bytes()),
                default_topic_queues: Some(1),
                sys_flag,
                born_ms: record.origin.born_ms,
                flag: record.flag,
                properties: Some(&encoded),
                reconsume_times: Some(0),
                max_reconsume_times: Some(i32::MAX),
                ..SendMessage::default()
            };
            client.call(request::SEND_MESSAGE, &fields, record.body)?;
            sent += 1;
        }
        client.call(
            request::UPDATE_CONSUMER_OFFSET,
            &UpdateConsumerOffset { group: REDRIVE_GROUP, topic, queue_id, offset: next_offset },
            &[],
        )?;
        offsets.start = next_offset;
    }
    Ok(sent)
}
