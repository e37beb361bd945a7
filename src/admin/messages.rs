//! Looking at stored messages. No group notices it.

use bytes::Bytes;
use hypergol_remoting::admin::OpenTransaction;
use hypergol_remoting::properties;
use hypergol_remoting::record::{self, records};
use hypergol_shards::catalog::Topic;
use hypergol_shards::{
    Boundary, GroupQueue, Handle, Held, KeyKind, KeyQuery, LogPosition, NEVER, Outcome, Pull, Request,
    ShardId, Sort, TopicId,
};

use super::Admin;
use crate::access::{Caller, Right};
use crate::records::{self, decode, property};
use crate::refusal::{Refusal, refuse, unexpected};

/// The most that one look finds.
pub const MAX_FOUND: usize = 50;
pub const MAX_OPEN_TRANSACTIONS: usize = 1000;
const MAX_BROWSED_QUEUES: usize = 256;

#[derive(Debug, Clone, Copy)]
pub enum Start {
    /// So far before the end that there are enough.
    Latest,
    Time(i64),
    Offset(u64),
}

impl Admin {
    pub(super) fn resolve(&self, offset_id: &str) -> Result<Handle, Refusal> {
        let Some((_, offset)) = record::parse_offset_id(offset_id.trim()) else {
            refuse!(INVALID_PARAMETER, "{offset_id:?} is not an offset id");
        };
        records::resolve(&self.catalog(), offset)
    }

    /// A message in its queue, or one that is held.
    pub(super) async fn fetch(&self, caller: &Caller, handle: Handle) -> Result<Bytes, Refusal> {
        let outcome = self.ask(handle.shard(), Request::Fetch { handle, or_held: true }).await?;
        records::readable(&self.catalog(), caller.user.as_ref(), outcome)
    }

    pub(super) async fn is_in_its_queue(&self, handle: Handle) -> Result<bool, Refusal> {
        Ok(matches!(
            self.ask(handle.shard(), Request::Fetch { handle, or_held: false }).await?,
            Outcome::Found(_)
        ))
    }

    /// By a key or by the producer's message id, newest first.
    pub(super) async fn find(
        &self,
        caller: &Caller,
        topic: &Topic,
        key: &str,
    ) -> Result<Vec<Bytes>, Refusal> {
        check_may_read(caller, topic)?;
        let mut found = Vec::new();
        for (shard, kind) in
            topic.shards().into_iter().flat_map(|shard| [(shard, KeyKind::Key), (shard, KeyKind::Unique)])
        {
            let key = Bytes::copy_from_slice(key.as_bytes());
            let query =
                KeyQuery { topic: topic.id, kind, key, times_ms: 0..=i64::MAX, max_messages: MAX_FOUND };
            match self.ask(shard, Request::Query(query)).await? {
                Outcome::Found(more) => keep_first(&mut found, more, true),
                other => return Err(unexpected(other)),
            }
        }
        Ok(found)
    }

    /// The latest come newest first, and the others oldest first.
    pub(super) async fn browse(
        &self,
        caller: &Caller,
        topic: &Topic,
        queue_id: Option<u16>,
        start: Start,
    ) -> Result<Vec<Bytes>, Refusal> {
        check_may_read(caller, topic)?;
        let mut queues = self.queues_of(topic).await?;
        queues.retain(|queue| queue.messages() > 0 && queue_id.is_none_or(|id| id == queue.key.queue));
        if queues.len() > MAX_BROWSED_QUEUES {
            refuse!(
                INVALID_PARAMETER,
                "over {MAX_BROWSED_QUEUES} queues of {} have messages; choose one",
                topic.name
            );
        }
        let mut found = Vec::new();
        for queue in queues {
            let first = match start {
                Start::Latest => queue.standing.max.saturating_sub(MAX_FOUND as u64),
                Start::Offset(offset) => offset.min(queue.standing.max),
                Start::Time(time_ms) => {
                    let search = Request::SearchTime { queue: queue.key, time_ms, boundary: Boundary::Lower };
                    match self.ask(queue.shard, search).await? {
                        Outcome::Offset(Some(offset)) => offset,
                        other => return Err(unexpected(other)),
                    }
                }
            };
            let mut next = first.max(queue.standing.min);
            let end = queue.standing.max.min(next + MAX_FOUND as u64);
            // A reply ends at a size too.
            while next < end {
                let key = GroupQueue { queue: queue.key, ..GroupQueue::default() };
                let pull =
                    Pull { key, offset: next as i64, max_messages: (end - next) as u32, ..Pull::default() };
                let pulled = match self.ask(queue.shard, Request::Pull(pull)).await? {
                    Outcome::Pulled(pulled) => pulled,
                    other => return Err(unexpected(other)),
                };
                keep_first(
                    &mut found,
                    pulled.records.iter().flat_map(one_by_one),
                    matches!(start, Start::Latest),
                );
                next = pulled.next_offset.max(next + 1);
            }
        }
        Ok(found)
    }

    /// Up to `limit` of each shard's held messages that the caller may read, each made into a `T`.
    pub(super) async fn held<T>(
        &self,
        caller: &Caller,
        (sort, topic): (Sort, Option<TopicId>),
        limit: usize,
        show: impl Fn(Held, Bytes) -> T,
    ) -> Result<Vec<T>, Refusal> {
        let mut shown = Vec::new();
        for shard in (0..self.catalog().shard_count()).map(|shard| ShardId(shard as u8)) {
            let (mut cursor, end) = (Some(LogPosition::default()), shown.len() + limit);
            while let Some(from) = cursor.filter(|_| shown.len() < end) {
                let (found, next) = match self.ask(shard, Request::ListHeld { sort, topic, from }).await? {
                    Outcome::Held { found, next } => (found, next),
                    other => return Err(unexpected(other)),
                };
                for held in found {
                    // It may have been delivered meanwhile.
                    if shown.len() < end
                        && let Ok(record) = self.fetch(caller, Handle::new(shard, held.id)).await
                    {
                        shown.push(show(held, record));
                    }
                }
                cursor = next;
            }
        }
        Ok(shown)
    }

    /// The oldest first.
    pub(super) async fn open_transactions(&self, caller: &Caller) -> Result<Vec<OpenTransaction>, Refusal> {
        let show = |held: Held, bytes: Bytes| {
            let record = decode(&bytes);
            let short = |name| property(&record, name).chars().take(256).collect();
            OpenTransaction {
                offset_id: record.offset_id(),
                topic: String::from_utf8_lossy(record.topic).into(),
                producer_group: short(properties::PGROUP),
                keys: short(properties::KEYS),
                store_ms: record.store_ms,
                checks: held.checks,
                is_stuck: held.due_ms == NEVER,
            }
        };
        let mut open = self.held(caller, (Sort::Half, None), MAX_OPEN_TRANSACTIONS, show).await?;
        open.sort_by_key(|transaction| transaction.store_ms);
        open.truncate(MAX_OPEN_TRANSACTIONS);
        Ok(open)
    }
}

fn check_may_read(caller: &Caller, topic: &Topic) -> Result<(), Refusal> {
    caller.permit(Right::Subscribe, &topic.name).and_then(|()| records::check_readable(topic))
}

fn one_by_one(run: &Bytes) -> impl Iterator<Item = Bytes> {
    records(run).flatten().scan(run.clone(), |rest, record| Some(rest.split_to(record.encoded_len())))
}

fn keep_first(found: &mut Vec<Bytes>, more: impl IntoIterator<Item = Bytes>, is_newest_first: bool) {
    let place = |bytes: &Bytes| (decode(bytes).store_ms, decode(bytes).log_offset);
    found.extend(more);
    found.sort_by_cached_key(place);
    found.dedup_by_key(|bytes| place(bytes));
    if is_newest_first {
        found.reverse();
    }
    found.truncate(MAX_FOUND);
}
