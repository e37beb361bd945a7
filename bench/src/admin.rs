//! An operator's requests, made while the loads run.

use std::time::{Duration, Instant};

use anyhow::ensure;
use hypergol_remoting::client::{Client, ClientError};
use hypergol_remoting::code::{request, response};
use hypergol_remoting::headers::{DeleteGroup, GetGroup, UpdateConsumerOffset};

use crate::flow::Measured;
use crate::interrupt;
use crate::producer::plain_send;
use crate::scenario::fresh_name;
use crate::topics::Topics;

/// A round has eight requests, which makes 200 a second.
pub const ROUND_INTERVAL: Duration = Duration::from_millis(40);
const QUEUES: u16 = 4;

pub struct Admin {
    prefix: String,
    topic_count: u32,
    pub measured: Measured,
}

impl Admin {
    pub fn new(topic_count: u32, topics: &mut Topics<'_>) -> anyhow::Result<Self> {
        let (prefix, topic_count) = (fresh_name(), topic_count.max(1));
        let group = &topics.create_group(format!("{prefix}-readers"))?;
        for topic in (0..topic_count).map(|number| format!("{prefix}-{number}")) {
            interrupt::check()?;
            topics.create(topic.clone(), QUEUES)?;
            put_to_use(&mut topics.broker, &topic, group)?;
        }
        Ok(Self { prefix, topic_count, measured: Measured::default() })
    }

    /// Makes each kind of request once, and leaves all as it was.
    pub fn round(&mut self, topics: &mut Topics<'_>) -> anyhow::Result<()> {
        let (topic, group) =
            (&format!("{}-{}", self.prefix, fastrand::u32(..self.topic_count)), &self.prefix);
        let Topics { namesrv, broker, .. } = topics;
        let mut last_end = Instant::now();
        let mut lap = || {
            let took = std::mem::replace(&mut last_end, Instant::now()).elapsed();
            self.measured.record(1, Duration::ZERO, took, &(Duration::ZERO..Duration::MAX));
        };
        namesrv.route(topic).map(|_| lap())?;
        namesrv.masters().map(|_| lap())?;
        broker.max_offset(topic, 0).map(|_| lap())?;
        broker.create_topic(topic, 2 * QUEUES).map(|()| lap())?;
        broker.delete_topic(topic).map(|()| lap())?;
        broker.create_topic(topic, QUEUES).map(|()| lap())?;
        broker.call(request::GET_SUBSCRIPTIONGROUP_CONFIG, &GetGroup { group }, &[]).map(|_| lap())?;
        Ok(broker.call(request::DELETE_SUBSCRIPTIONGROUP, &DeleteGroup { group }, &[]).map(|_| lap())?)
    }
}

/// Gives each queue a message and a consumer offset, since a broker may keep nothing for an unused one.
fn put_to_use(broker: &mut Client, topic: &str, group: &str) -> anyhow::Result<()> {
    for queue_id in 0..QUEUES.into() {
        broker.start(request::SEND_MESSAGE, &plain_send(topic, queue_id), b"in use")?;
        let commit = UpdateConsumerOffset { group, topic, queue_id, offset: 0 };
        broker.start(request::UPDATE_CONSUMER_OFFSET, &commit, &[])?;
    }
    for _ in 0..2 * QUEUES {
        let reply = broker.receive()?;
        ensure!(reply.head.code == response::SUCCESS, ClientError::refused(&reply));
    }
    Ok(())
}
