//! A shard's memory, and the requests that it can answer from there. Nothing here does I/O.

use std::collections::{HashSet, VecDeque};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;

use super::Config;
use super::checkpoint::Checkpoints;
use super::commit::GroupCommit;
use crate::IdMap;
use crate::catalog::Catalog;
use crate::host::Now;
use crate::ids::{LogPosition, QueueKey, ShardId};
use crate::index::Queues;
use crate::index::file::Summary;
use crate::log::segment;
use crate::offsets::{OffsetKey, Offsets};
use crate::read::blocks::{BlockCache, BlockKey};
use crate::read::parked::{Parked, ParkedPulls};
use crate::read::pull::PullState;
use crate::read::search::TimeSearch;
use crate::read::tail::TailCache;
use crate::read::{Caches, Stall};
use crate::request::{Outbox, Outcome, Refusal, Request, Ticket};

/// A new group reads a queue from its start if that is this close to the log's end. Otherwise it would
/// miss the messages sent between the topic's creation and its own first pull.
const YOUNG_QUEUE_BYTES: u64 = 1 << 30;

/// A request that may need the disk.
#[derive(Debug)]
enum Read {
    Pull(PullState),
    Search(TimeSearch),
    EarliestTime(QueueKey),
}

pub struct State {
    pub id: ShardId,
    pub catalog: Arc<Catalog>,
    pub outbox: Rc<Outbox>,
    pub queues: Queues,
    pub offsets: Offsets,
    pub caches: Caches,
    pub commit: GroupCommit,
    pub checkpoints: Checkpoints,
    pub parked: ParkedPulls,
    /// The process is stopping, so pulls do not wait.
    draining: bool,
    stalled: IdMap<BlockKey, Vec<(Ticket, Read)>>,
    woken: Vec<Parked>,
    /// Consumers retry a damaged message every second, and once in the log is enough.
    reported_damage: HashSet<(QueueKey, u64)>,
}

impl State {
    pub fn new(config: &Config, catalog: Arc<Catalog>, outbox: Rc<Outbox>) -> Self {
        Self {
            id: config.id,
            catalog,
            outbox,
            queues: Queues::default(),
            offsets: Offsets::default(),
            caches: Caches {
                segments: VecDeque::new(),
                tail: TailCache::new(config.tail_cache_bytes),
                blocks: BlockCache::new(config.block_cache_bytes),
            },
            commit: GroupCommit::default(),
            checkpoints: Checkpoints::new(config.segment_bytes),
            parked: ParkedPulls::default(),
            draining: false,
            stalled: IdMap::default(),
            woken: Vec::new(),
            reported_damage: HashSet::new(),
        }
    }

    /// The newest segment, as far as it is committed.
    pub fn last_segment(&self) -> Summary {
        self.caches.segments.back().copied().unwrap_or_default()
    }

    #[inline]
    pub fn submit(&mut self, ticket: Ticket, request: Request, now: Now) {
        let outcome = match request {
            Request::Append(append) => return self.accept_append(ticket, append),
            Request::Pull(pull) => {
                // Only on arrival: by the time that a parked pull wakes, its commit is stale.
                if let Some((group, offset)) = pull.commit {
                    self.offsets.commit(OffsetKey { group, queue: pull.queue }, offset, now.steady);
                }
                return self.read(ticket, Read::Pull(PullState::new(pull, now.steady)), now.steady);
            }
            Request::CommitOffset { queue, group, offset, confirm } => {
                self.offsets.commit(OffsetKey { group, queue }, offset, now.steady);
                if confirm {
                    return self.commit.confirm_offset(ticket, OffsetKey { group, queue });
                }
                Outcome::Done
            }
            Request::QueryOffset { queue, group, zero_if_young } => {
                let stored = group.and_then(|group| self.offsets.get(OffsetKey { group, queue }));
                Outcome::Offset(stored.or_else(|| (zero_if_young && self.is_young(queue)).then_some(0)))
            }
            Request::MinOffset(queue) => Outcome::Offset(Some(self.queues.get(queue).min_offset())),
            Request::MaxOffset(queue) => Outcome::Offset(Some(self.queues.get(queue).max_offset())),
            Request::SearchTime { queue, time_ms, boundary } => {
                let search = TimeSearch::new(queue, self.queues.get(queue), time_ms, boundary);
                return self.read(ticket, Read::Search(search), now.steady);
            }
            Request::EarliestTime(queue) => return self.read(ticket, Read::EarliestTime(queue), now.steady),
            Request::Forget => return self.parked.forget(ticket.client),
        };
        self.outbox.push(ticket, outcome);
    }

    fn is_young(&self, key: QueueKey) -> bool {
        let (queue, end) = (self.queues.get(key), self.last_segment().tip.end);
        queue.min_offset() == 0
            && queue.oldest_position().is_none_or(|oldest| oldest + YOUNG_QUEUE_BYTES > end)
    }

    fn read(&mut self, ticket: Ticket, mut read: Read, now: Duration) {
        let key = match &read {
            Read::Pull(pull) => pull.queue,
            Read::Search(search) => search.queue,
            Read::EarliestTime(key) => *key,
        };
        let (queue, caches) = (self.queues.get(key), &mut self.caches);
        let attempt = match &mut read {
            Read::Pull(pull) => {
                let now = if self.draining { Duration::MAX } else { now };
                pull.run(queue, caches, now).map(|pulled| pulled.map(Outcome::Pulled))
            }
            Read::Search(search) => {
                search.run(queue, caches).map(|offset| Some(Outcome::Offset(Some(offset))))
            }
            Read::EarliestTime(_) if queue.min_offset() >= queue.max_offset() => {
                Ok(Some(Outcome::Time(None)))
            }
            Read::EarliestTime(_) => {
                caches.entry(queue, queue.min_offset()).map(|entry| Some(Outcome::Time(Some(entry.store_ms))))
            }
        };
        match (attempt, read) {
            (Ok(Some(outcome)), _) => self.outbox.push(ticket, outcome),
            (Ok(None), Read::Pull(pull)) => self.parked.park(ticket, pull),
            (Ok(None), _) => unreachable!("only pulls wait"),
            (Err(Stall::Miss(block)), read) => self.stalled.entry(block).or_default().push((ticket, read)),
            (Err(Stall::Damaged { offset, position }), _) => {
                self.report_damage(key, offset, position);
                self.outbox.push(ticket, Outcome::Refused(Refusal::Damaged(offset)));
            }
        }
    }

    fn report_damage(&mut self, key: QueueKey, offset: u64, position: Option<LogPosition>) {
        if self.reported_damage.insert((key, offset)) {
            let segment = position.and_then(|position| self.caches.segment_holding(position));
            let file = segment.map_or_else(|| "a lost batch".into(), |segment| segment::name(segment.base));
            let (shard, topic, queue) = (self.id.0, &self.queues.get(key).topic, key.queue);
            tracing::error!("shard {shard}: offset {offset} of {topic} queue {queue} is damaged, in {file}");
        }
    }

    /// Resumes the reads that wait for a block. `None` means that it could not be read.
    pub fn block_loaded(&mut self, key: BlockKey, bytes: Option<Bytes>, now: Duration) {
        let failed = bytes.is_none();
        self.caches.blocks.loaded(key, bytes);
        for (ticket, read) in self.stalled.remove(&key).unwrap_or_default() {
            if failed {
                self.outbox.push(ticket, Outcome::Refused(Refusal::Unreadable));
            } else {
                self.read(ticket, read, now);
            }
        }
    }

    /// Runs the pulls that wait at the end of `queue`.
    #[inline]
    pub fn wake_pulls(&mut self, queue: QueueKey, now: Duration) {
        self.parked.wake(queue, &mut self.woken);
        self.run_woken(now);
    }

    pub fn on_time(&mut self, now: Duration) {
        if self.parked.next_deadline().is_some_and(|deadline| deadline <= now) {
            self.parked.sweep(now, &mut self.woken);
            self.run_woken(now);
        }
    }

    /// Answers the parked pulls, and parks no more.
    pub fn drain(&mut self, now: Duration) {
        self.draining = true;
        self.woken.extend(self.parked.drain());
        self.run_woken(now);
    }

    fn run_woken(&mut self, now: Duration) {
        if !self.woken.is_empty() {
            let mut woken = std::mem::take(&mut self.woken);
            woken.drain(..).for_each(|(ticket, pull)| self.read(ticket, Read::Pull(pull), now));
            self.woken = woken;
        }
    }

    /// Ends every open request, because this state is about to be dropped.
    pub fn abandon(mut self) {
        let reads = self.stalled.into_values().flatten().map(|(ticket, _)| ticket);
        for ticket in reads.chain(self.parked.drain().map(|(ticket, _)| ticket)) {
            self.outbox.push(ticket, Outcome::Refused(Refusal::Unreadable));
        }
        self.commit.into_tickets().for_each(|ticket| self.outbox.push(ticket, Outcome::Unknown));
    }
}
