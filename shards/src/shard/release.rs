//! What happens to held messages: timers fire, transactions are settled or checked, recalls are made.
//!
//! All of it needs the message's record, and passes through one queue. So the first decision wins, and
//! timers keep their order even when some are in memory and some on the disk. The writer takes a bounded
//! share from that queue for each batch, which paces a burst.

use std::collections::{HashSet, VecDeque};
use std::time::Duration;

use bytes::Bytes;
use foldhash::fast::FixedState;
use hypergol_remoting::properties;
use hypergol_remoting::record::{Origin, Record, sys_flag};

use super::state::State;
use crate::held::{Held, NEVER, Sort};
use crate::host::Now;
use crate::ids::{Handle, LogPosition};
use crate::index::keys::Marks;
use crate::journal::Row;
use crate::log::batch::{Extent, Kind};
use crate::read::blocks::{BlockKey, Grain};
use crate::read::{Miss, Slice};
use crate::request::{Append, CheckBack, Content, Outcome, Refusal, Ticket, Verdict};

/// A batch takes timers up to about this size, so a live send waits little longer than it would alone.
const TIMER_BYTES_PER_BATCH: usize = 128 << 10;
/// Decisions are paced by their clients. This only bounds how long they hold the core.
const BYTES_PER_BATCH: usize = 1 << 20;
const CHECK_BYTES_PER_ROUND: usize = 64 << 10;
/// Checks write nothing that would pace them, so rounds of them keep this far apart.
const CHECK_ROUND: Duration = Duration::from_millis(10);
/// How many records behind a missing one are loaded with it.
const PREFETCH: usize = 16;
const RETRY_AFTER_MS: i64 = 1000;
/// The wall clock can jump, so a far deadline is looked at again this often.
const MAX_SLEEP: Duration = Duration::from_secs(1);

#[derive(Debug)]
enum Action {
    Fire,
    Check,
    /// Copy it forward, so that its segment can go.
    Carry,
    Decide(Ticket, Verdict),
}

#[derive(Debug, Default)]
pub struct Releases {
    queue: VecDeque<(LogPosition, Action)>,
    /// What the first in the queue waits for.
    awaited: Option<BlockKey>,
    load_failed: bool,
    /// Those whose delivery waits for its batch. They are still held, and no longer open to a decision.
    leaving: HashSet<LogPosition, FixedState>,
    next_check_round: Duration,
    /// These wait apart, so that they are paced and hold up no decision.
    to_carry: VecDeque<LogPosition>,
}

impl Releases {
    pub fn decide(&mut self, ticket: Ticket, id: LogPosition, verdict: Verdict) {
        self.queue.push_back((id, Action::Decide(ticket, verdict)));
    }

    pub fn carry(&mut self, id: LogPosition) {
        self.to_carry.push_back(id);
    }

    pub fn can_go_on(&self) -> bool {
        self.awaited.is_none() && !(self.queue.is_empty() && self.to_carry.is_empty())
    }

    pub fn block_loaded(&mut self, key: BlockKey, failed: bool) {
        if self.awaited.take_if(|awaited| *awaited == key).is_some() {
            self.load_failed = failed;
        }
    }

    pub fn into_tickets(self) -> impl Iterator<Item = Ticket> {
        self.queue.into_iter().filter_map(|(_, action)| {
            if let Action::Decide(ticket, _) = action { Some(ticket) } else { None }
        })
    }
}

impl State {
    /// When [`Self::release`] will find something due. While the disk is full, timers wait.
    pub fn next_release(&self, now: Now, has_space: bool) -> Option<Duration> {
        if !(self.releases.queue.is_empty() && self.releases.to_carry.is_empty()) {
            return self.releases.can_go_on().then_some(now.steady);
        }
        let due = |sort: Sort| {
            let left_ms = self.held.next_due_ms(sort)?.saturating_sub(now.wall_ms).max(0);
            Some(now.steady + Duration::from_millis(left_ms as u64).min(MAX_SLEEP))
        };
        let (timer, check) = (
            due(Sort::Timer).filter(|_| has_space),
            due(Sort::Half).map(|at| at.max(self.releases.next_check_round)),
        );
        super::earliest([timer, check])
    }

    pub fn is_carrying(&self) -> bool {
        let is_queued = self.releases.queue.iter().any(|(_, action)| matches!(action, Action::Carry));
        is_queued || !self.releases.to_carry.is_empty() || self.commit.is_carrying()
    }

    /// Does one batch's share of the work.
    pub fn release(&mut self, now: Now, has_space: bool) {
        if self.releases.awaited.is_some() {
            return;
        }
        let mut carried_bytes = if self.releases.queue.is_empty() { 0 } else { TIMER_BYTES_PER_BATCH };
        while carried_bytes < TIMER_BYTES_PER_BATCH
            && let Some(id) = self.releases.to_carry.pop_front()
        {
            carried_bytes += self.held.get(id).map_or(1, |held| held.extent.len as usize);
            self.releases.queue.push_back((id, Action::Carry));
        }
        if has_space {
            self.queue_due(Sort::Timer, TIMER_BYTES_PER_BATCH, now);
        }
        if now.steady >= self.releases.next_check_round
            && self.queue_due(Sort::Half, CHECK_BYTES_PER_ROUND, now)
        {
            self.releases.next_check_round = now.steady + CHECK_ROUND;
        }
        let mut bytes = 0;
        while bytes < BYTES_PER_BATCH
            && let Some((id, action)) = self.releases.queue.pop_front()
        {
            let load_failed = std::mem::take(&mut self.releases.load_failed);
            let Some(held) = self.open_held(id) else {
                self.refuse(action, Refusal::NotHeld);
                continue;
            };
            match self.caches.record(held.extent, Grain::Fine).map(|record| record.map(Slice::into_bytes)) {
                Ok(Some(record)) => self.act(held, action, record, now),
                Ok(None) => {
                    tracing::error!(
                        "shard {}: the held message at position {} is damaged",
                        self.config.id.0,
                        held.extent.position
                    );
                    match action {
                        // It has outlived the retention time, as any other damaged message may.
                        Action::Carry => self.drop_held(Ticket::NOBODY, held),
                        Action::Decide(ticket, Verdict::GiveUp) => self.drop_held(ticket, held),
                        _ => {
                            self.update_held(held.due_at(NEVER));
                            self.refuse(action, Refusal::Unreadable);
                        }
                    }
                }
                Err(_) if load_failed => {
                    if matches!(action, Action::Fire | Action::Check) {
                        self.held.put(held.due_at(now.wall_ms + RETRY_AFTER_MS));
                    }
                    self.refuse(action, Refusal::Unreadable);
                }
                Err(Miss(block)) => {
                    for held in
                        self.releases.queue.iter().take(PREFETCH).filter_map(|&(id, _)| self.held.get(id))
                    {
                        let _ = self.caches.unchecked(held.extent.position, 1, Grain::Fine);
                    }
                    self.releases.queue.push_front((id, action));
                    self.releases.awaited = Some(block);
                    return;
                }
            }
            bytes += held.extent.len as usize;
        }
    }

    /// Tops the queue up with what is due, and says whether there was any.
    fn queue_due(&mut self, sort: Sort, limit_bytes: usize, now: Now) -> bool {
        // What is left over from a cold read or a crowded batch is share enough.
        if self.releases.queue.back().is_some_and(|(_, action)| {
            matches!((action, sort), (Action::Fire, Sort::Timer) | (Action::Check, _))
        }) {
            return false;
        }
        let mut bytes = 0;
        while bytes < limit_bytes
            && let Some(held) = self.held.take_due(sort, now.wall_ms)
        {
            self.releases
                .queue
                .push_back((held.id, if sort == Sort::Timer { Action::Fire } else { Action::Check }));
            bytes += held.extent.len as usize;
        }
        bytes > 0
    }

    fn open_held(&mut self, id: LogPosition) -> Option<Held> {
        let held = self.held.get(id).filter(|_| !self.releases.leaving.contains(&id))?;
        if self.queues.get_or_create(held.queue(), &self.catalog).is_none() {
            self.held.remove(id);
            return None;
        }
        Some(held)
    }

    fn refuse(&self, action: Action, refusal: Refusal) {
        if let Action::Decide(ticket, _) = action {
            self.outbox.push(ticket, Outcome::Refused(refusal));
        }
    }

    fn act(&mut self, held: Held, action: Action, bytes: Bytes, now: Now) {
        let record = Record::parse(&bytes).expect("we wrote it, and its checksum holds");
        let has = |name: &[u8], value: &[u8]| properties::get(record.properties, name) == Some(value);
        match action {
            Action::Fire => {
                self.meters.work.timers_fired += 1;
                self.deliver(Ticket::NOBODY, held, &record, &bytes);
            }
            Action::Carry => {
                let content = Content::Stored { id: held.id, record: bytes.clone() };
                self.accept(
                    Ticket::NOBODY,
                    Kind::CARRIED,
                    Append { queue: held.queue(), origin: record.origin, content, hold: None },
                );
            }
            Action::Check => self.check(held, bytes.clone(), now),
            Action::Decide(ticket, verdict) => match (held.sort, verdict) {
                (Sort::Half, Verdict::Commit { producer_group })
                    if has(properties::PGROUP, &producer_group) =>
                {
                    self.meters.decisions(held.queue().topic).commits += 1;
                    self.deliver(ticket, held, &record, &bytes);
                }
                (Sort::Half, Verdict::Rollback { producer_group })
                    if has(properties::PGROUP, &producer_group) =>
                {
                    self.meters.decisions(held.queue().topic).rollbacks += 1;
                    self.drop_held(ticket, held);
                }
                (Sort::Half, Verdict::Recheck) => {
                    let mut renewed = held.due_at(now.wall_ms);
                    renewed.checks = 0;
                    self.update_held(renewed);
                    self.journal.confirm(ticket, Outcome::Done);
                }
                (Sort::Timer, Verdict::Recall { topic, unique_key })
                    if topic == held.queue().topic && has(properties::UNIQ_KEY, &unique_key) =>
                {
                    self.drop_held(ticket, held);
                }
                _ => self.outbox.push(ticket, Outcome::Refused(Refusal::NotHeld)),
            },
        }
    }

    fn deliver(&mut self, ticket: Ticket, held: Held, record: &Record<'_>, bytes: &Bytes) {
        let mut origin = Origin { prepared_offset: Handle::new(self.config.id, held.id).0, ..record.origin };
        let mut encoded = bytes.slice_ref(record.properties);
        if held.sort == Sort::Half {
            origin.sys_flag = origin.sys_flag & !sys_flag::TRANSACTION_MASK | sys_flag::TRANSACTION_COMMIT;
        }
        if held.checks > 0 {
            encoded = properties::with(
                &encoded,
                &[(properties::TRANSACTION_CHECK_TIMES, held.checks.to_string().as_bytes())],
            )
            .into();
        }
        let content = Content::One {
            flag: record.flag,
            marks: Marks::of(&encoded),
            body: bytes.slice_ref(record.body),
            properties: encoded,
        };
        self.releases.leaving.insert(held.id);
        self.accept(ticket, Kind::RELEASED, Append { queue: held.queue(), origin, content, hold: None });
    }

    /// Called when the record that delivers a held message is encoded.
    pub(super) fn finish_release(held: &mut crate::held::Schedule, releases: &mut Releases, append: &Append) {
        let id = Handle(append.origin.prepared_offset).position();
        held.remove(id);
        releases.leaving.remove(&id);
    }

    /// Called when a delivery cannot be written. A timer falls due again, and a transaction stays open.
    pub(super) fn cancel_release(&mut self, append: &Append) {
        let id = Handle(append.origin.prepared_offset).position();
        self.releases.leaving.remove(&id);
        self.held.get(id).into_iter().for_each(|held| self.held.put(held));
    }

    /// Called when a copy is committed. Its message may have been delivered or dropped meanwhile.
    pub(super) fn finish_carry(&mut self, id: LogPosition, extent: Extent) {
        if let Some(mut held) = self.held.get(id) {
            held.extent = extent;
            self.update_held(held);
        }
    }

    fn drop_held(&mut self, ticket: Ticket, held: Held) {
        self.held.remove(held.id);
        self.journal.push(Row::Dropped(held.id));
        self.journal.confirm(ticket, Outcome::Done);
    }

    fn check(&mut self, held: Held, record: Bytes, now: Now) {
        let is_exhausted = held.checks >= self.config.transaction_check_limit;
        if is_exhausted {
            self.update_held(held.due_at(NEVER));
        } else {
            let interval_ms = self.config.transaction_check_interval.as_millis() as i64;
            self.held.put(held.due_at(now.wall_ms + interval_ms));
        }
        let check = CheckBack { record, checks: held.checks, is_exhausted };
        self.outbox.push(Ticket::NOBODY, Outcome::CheckBack(check));
    }

    pub(super) fn count_check(&mut self, id: LogPosition) {
        if let Some(mut held) = self.open_held(id).filter(|held| held.sort == Sort::Half) {
            held.checks = held.checks.saturating_add(1);
            self.update_held(held);
        }
    }

    pub(super) fn update_held(&mut self, held: Held) {
        self.held.put(held);
        self.journal.push(Row::Held(held));
    }
}
