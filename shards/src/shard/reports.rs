//! What a shard tells of itself. Each answer takes a bounded time, so that watching it costs no latency.

use super::state::State;
use crate::held::Sort;
use crate::ids::{GroupId, GroupQueue, LogPosition, QueueKey, TopicId};
use crate::index::file::Summary;
use crate::meters::{Traffic, Vitals};
use crate::request::{Outcome, Standing};

const HELD_PER_ANSWER: usize = 2048;

impl State {
    pub(super) fn describe(&self, wanted: &[(QueueKey, Option<GroupId>)]) -> Outcome {
        let standing = |&(queue, group): &(QueueKey, Option<GroupId>)| Standing {
            min: self.queues.get(queue).min_offset(),
            max: self.queues.get(queue).max_offset(),
            committed: group.and_then(|group| self.offsets.get(GroupQueue { group, queue })),
        };
        Outcome::Standings(wanted.iter().map(standing).collect())
    }

    pub(super) fn list_held(&self, sort: Sort, topic: Option<TopicId>, from: LogPosition) -> Outcome {
        let mut rest = self.held.from(from).copied();
        let examined = rest.by_ref().take(HELD_PER_ANSWER);
        let found = examined
            .filter(|held| held.sort == sort && topic.is_none_or(|topic| topic == held.queue().topic))
            .collect();
        Outcome::Held { found, next: rest.next().map(|held| held.id) }
    }

    pub(super) fn read_meters(&mut self, empty: Traffic) -> Outcome {
        let mut traffic = std::mem::replace(&mut self.meters.traffic, empty);
        traffic.new_offsets = std::mem::take(&mut self.offsets.new_keys);
        let segments = &self.caches.segments;
        Outcome::Vitals(Box::new(Vitals {
            traffic,
            work: self.meters.work,
            cache_reads: self.caches.reads,
            held: self.held.counts.clone(),
            next_timer_ms: self.held.next_due_ms(Sort::Timer),
            log: segments.front().map(|oldest| oldest.base).unwrap_or_default()..self.last_segment().tip.end,
            stored_bytes: segments.iter().map(Summary::stored_bytes).sum(),
            unsynced_bytes: self.meters.unsynced_bytes,
            is_full: self.is_disk_full || self.is_over_budget,
        }))
    }
}
