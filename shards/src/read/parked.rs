//! Long polls. A commit wakes those of its queues; one sweep serves all the deadlines.

use std::collections::HashSet;
use std::time::Duration;

use foldhash::fast::FixedState;

use super::pull::PullState;
use crate::IdMap;
use crate::ids::QueueKey;
use crate::request::Ticket;

/// A sweep visits every parked pull, so sweeps keep this far apart. A deadline is late by at most that.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

pub type Parked = (Ticket, PullState);

#[derive(Debug, Default)]
pub struct ParkedPulls {
    by_queue: IdMap<QueueKey, Vec<Parked>>,
    /// Clients that have left since the last sweep.
    gone: HashSet<u64, FixedState>,
    sweep_at: Option<Duration>,
    last_sweep: Duration,
}

impl ParkedPulls {
    pub fn park(&mut self, ticket: Ticket, pull: PullState) {
        self.sweep_by(pull.deadline);
        self.by_queue.entry(pull.key.queue).or_default().push((ticket, pull));
    }

    #[inline]
    pub fn wake(&mut self, queue: QueueKey, woken: &mut Vec<Parked>) {
        if let Some(parked) = self.by_queue.get_mut(&queue) {
            woken.append(parked);
        }
    }

    pub fn forget(&mut self, client: u64) {
        self.gone.insert(client);
        self.sweep_by(Duration::ZERO);
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.sweep_at
    }

    /// Moves the pulls whose deadline is at or before `now` to `expired`.
    pub fn sweep(&mut self, now: Duration, expired: &mut Vec<Parked>) {
        self.by_queue.retain(|_, parked| {
            parked.retain(|(ticket, _)| !self.gone.contains(&ticket.client));
            expired.extend(parked.extract_if(.., |(_, pull)| pull.deadline <= now));
            !parked.is_empty()
        });
        self.gone.clear();
        (self.last_sweep, self.sweep_at) = (now, None);
        if let Some(earliest) = self.by_queue.values().flatten().map(|(_, pull)| pull.deadline).min() {
            self.sweep_by(earliest);
        }
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Parked> {
        self.by_queue.drain().flat_map(|(_, parked)| parked)
    }

    fn sweep_by(&mut self, deadline: Duration) {
        let at = deadline.max(self.last_sweep + SWEEP_INTERVAL);
        self.sweep_at = Some(self.sweep_at.map_or(at, |earlier| earlier.min(at)));
    }
}
