//! Where queues end, and how far behind their groups are.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hypergol_shards::catalog::{Catalog, Group, Topic};
use hypergol_shards::{GroupId, GroupQueue, Outcome, QueueKey, Request, ShardId, Standing, TopicId};

use super::Admin;
use crate::access::{Caller, Right};
use crate::control::Members;
use crate::core::ClientId;
use crate::refusal::{Refusal, unexpected};

/// A shard answers this many in some tens of microseconds.
const QUEUES_PER_REQUEST: usize = 128;

#[derive(Debug, Clone, Copy)]
pub struct QueueState {
    pub key: QueueKey,
    pub shard: ShardId,
    pub standing: Standing,
    /// Where the group's last pull ended, and who made it.
    pub last_pull: Option<(u64, ClientId)>,
}

impl QueueState {
    pub fn messages(&self) -> u64 {
        self.standing.max - self.standing.min
    }

    /// The group's next message that is still there.
    pub fn position(&self) -> u64 {
        self.standing.committed.unwrap_or(0).clamp(self.standing.min, self.standing.max)
    }

    pub fn pulled(&self) -> u64 {
        self.last_pull.map_or(0, |(offset, _)| offset).clamp(self.position(), self.standing.max)
    }

    pub fn lag(&self) -> u64 {
        self.standing.max - self.position()
    }
}

/// One group in one topic.
#[derive(Debug)]
pub struct Progress<'a> {
    pub group: &'a Group,
    pub topic: &'a Topic,
    pub queues: Vec<QueueState>,
}

impl Progress<'_> {
    pub fn lag(&self) -> u64 {
        self.queues.iter().map(QueueState::lag).sum()
    }

    pub fn in_flight(&self) -> u64 {
        self.queues.iter().map(|queue| queue.pulled() - queue.position()).sum()
    }
}

#[derive(Debug, Clone, Copy)]
pub enum Scope<'a> {
    All,
    Group(&'a Group),
    Topic(&'a Topic),
}

impl Admin {
    /// Who reads what: each group that has an offset in a topic, or a member that will commit one.
    pub(super) async fn readers<'a>(
        &self,
        catalog: &'a Catalog,
        caller: &Caller,
        scope: Scope<'_>,
    ) -> Result<Vec<(&'a Group, &'a Topic)>, Refusal> {
        let online = match scope {
            Scope::All => self.online_groups(Members::shared_topics).await?,
            Scope::Group(group) => {
                let name = Arc::clone(&group.name);
                self.members(move |members| vec![(Arc::clone(&name), members.shared_topics(&name))]).await?
            }
            Scope::Topic(topic) => {
                let names = BTreeSet::from([Arc::clone(&topic.name)]);
                let look = move |members: &Members| {
                    let groups = members.subscribers_of(&names).into_iter();
                    groups.map(|group| (Arc::clone(&group), members.shared_topics(&group))).collect()
                };
                self.members(look).await?
            }
        };
        let mut pairs = BTreeSet::new();
        for (group, topics) in self.paced(&online) {
            let ids = |topic: &String| Some((catalog.group(group)?.id, catalog.topic(topic)?.id));
            pairs.extend(topics.iter().filter_map(ids));
        }

        let ledger = self.ledger().await?;
        let (first, last) = match scope {
            Scope::Group(group) => (group.id, group.id),
            _ => (GroupId(0), GroupId(u32::MAX)),
        };
        if let Scope::Topic(topic) = scope {
            pairs.retain(|&(_, id)| id == topic.id);
            let known = ledger.readers_by_topic.range((topic.id, first)..=(topic.id, last));
            pairs.extend(self.paced(known).map(|&(topic, group)| (group, topic)));
        } else {
            let known = self.paced(ledger.readers.range((first, TopicId(0))..=(last, TopicId(u32::MAX))));
            pairs.extend(known.filter(|(_, totals)| totals.has_offsets).map(|(&pair, _)| pair));
        }
        let live = self
            .paced(pairs)
            .filter_map(|(group, topic)| catalog.group_by_id(group).zip(catalog.topic_by_id(topic)));
        Ok(live
            .filter(|(group, topic)| {
                caller.may(Right::Group, &group.name) && caller.may(Right::Inspect, &topic.name)
            })
            .collect())
    }

    /// In the queues that are readable.
    pub(super) async fn progress<'a>(
        &self,
        readers: &[(&'a Group, &'a Topic)],
    ) -> Result<Vec<Progress<'a>>, Refusal> {
        let readable = |topic: &Topic| usize::from(topic.settings.read_queues);
        let wanted = self.paced(readers).flat_map(|&(group, topic)| {
            topic.queues().take(readable(topic)).map(move |(key, shard)| (shard, (key, Some(group.id))))
        });
        let mut states = self.describe(wanted.collect()).await?.into_iter();
        let ledger = self.ledger.lock().await;
        let all = self.paced(readers).map(|&(group, topic)| {
            let queues = states.by_ref().take(readable(topic)).map(|state| {
                let last_pull = ledger.last_pulls.get(&GroupQueue { group: group.id, queue: state.key });
                QueueState {
                    last_pull: last_pull.map(|pull| (pull.next_offset, ClientId(pull.client))),
                    ..state
                }
            });
            Progress { group, topic, queues: queues.collect() }
        });
        Ok(all.collect())
    }

    /// [`Self::progress`] of all the [`Self::readers`].
    pub(super) async fn progress_in<'a>(
        &self,
        catalog: &'a Catalog,
        caller: &Caller,
        scope: Scope<'_>,
    ) -> Result<Vec<Progress<'a>>, Refusal> {
        self.progress(&self.readers(catalog, caller, scope).await?).await
    }

    pub(super) async fn message_count(&self, topic: &Topic) -> Result<u64, Refusal> {
        Ok(self.queues_of(topic).await?.iter().map(QueueState::messages).sum())
    }

    /// Every queue that the topic has ever had.
    pub(super) async fn queues_of(&self, topic: &Topic) -> Result<Vec<QueueState>, Refusal> {
        self.describe(topic.queues().map(|(key, shard)| (shard, (key, None))).collect()).await
    }

    async fn describe(
        &self,
        wanted: Vec<(ShardId, (QueueKey, Option<GroupId>))>,
    ) -> Result<Vec<QueueState>, Refusal> {
        let standings = self.ask_about(&wanted, Request::Describe, |outcome| match outcome {
            Outcome::Standings(standings) => Ok(standings),
            other => Err(unexpected(other)),
        });
        let states = self.paced(standings.await?).zip(wanted);
        Ok(states
            .map(|(standing, (shard, (key, _)))| QueueState { key, shard, standing, last_pull: None })
            .collect())
    }

    /// For each queue, when the message at the chosen offset was stored, if it is there.
    pub(super) async fn store_times<'a>(
        &self,
        queues: impl IntoIterator<Item = &'a QueueState>,
        offset: impl Fn(&QueueState) -> Option<u64>,
    ) -> Result<Vec<Option<i64>>, Refusal> {
        let there = |queue: &QueueState| {
            offset(queue).filter(|offset| (queue.standing.min..queue.standing.max).contains(offset))
        };
        let wanted =
            self.paced(queues).map(|queue| there(queue).map(|offset| (queue.shard, (queue.key, offset))));
        let wanted: Vec<_> = wanted.collect();
        let times = |outcome| match outcome {
            Outcome::Times(times) => Ok(times),
            other => Err(unexpected(other)),
        };
        let mut found = self
            .ask_about(
                &self.paced(&wanted).flatten().copied().collect::<Vec<_>>(),
                Request::StoreTimes,
                times,
            )
            .await?
            .into_iter();
        Ok(wanted.iter().map(|wanted| wanted.and_then(|_| found.next()?)).collect())
    }

    /// For each reader, when the oldest of the messages at the chosen offsets was stored.
    pub(super) async fn oldest_times(
        &self,
        all: &[Progress<'_>],
        offset: fn(&QueueState) -> u64,
    ) -> Result<Vec<Option<i64>>, Refusal> {
        let queues = all.iter().flat_map(|progress| &progress.queues);
        let mut times = self.store_times(queues, |queue| Some(offset(queue))).await?.into_iter();
        Ok(self
            .paced(all)
            .map(|progress| times.by_ref().take(progress.queues.len()).flatten().min())
            .collect())
    }

    /// When the oldest batch of any shard was written.
    pub(super) async fn log_start_ms(&self) -> Result<Option<i64>, Refusal> {
        let mut times = Vec::new();
        for shard in 0..self.catalog().shard_count() {
            match self.ask(ShardId(shard as u8), Request::LogStartTime).await? {
                Outcome::Time(time_ms) => times.extend(time_ms),
                other => return Err(unexpected(other)),
            }
        }
        Ok(times.into_iter().min())
    }

    /// The values come in the order of `wanted`.
    async fn ask_about<K: Copy, V: Clone + Default>(
        &self,
        wanted: &[(ShardId, K)],
        request: fn(Vec<K>) -> Request,
        values: fn(Outcome) -> Result<Vec<V>, Refusal>,
    ) -> Result<Vec<V>, Refusal> {
        let (mut by_shard, mut found) = (BTreeMap::<_, Vec<usize>>::new(), vec![V::default(); wanted.len()]);
        self.paced(wanted)
            .enumerate()
            .for_each(|(number, &(shard, _))| by_shard.entry(shard).or_default().push(number));
        for (shard, numbers) in by_shard {
            for numbers in numbers.chunks(QUEUES_PER_REQUEST) {
                let outcome = self
                    .ask(shard, request(numbers.iter().map(|&number| wanted[number].1).collect()))
                    .await?;
                numbers.iter().zip(values(outcome)?).for_each(|(&number, value)| found[number] = value);
            }
        }
        Ok(found)
    }
}
