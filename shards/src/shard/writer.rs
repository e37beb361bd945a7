//! The loop that owns a shard's log. There is no linger timer: it writes whenever it can.

use std::io;
use std::time::Duration;

use super::{Phase, RETRY_PAUSE, Shard, earliest};
use crate::host::{Clock, Disk};
use crate::index::file::Summary;
use crate::log::Log;
use crate::log::batch::Kind;
use crate::request::Refusal;

/// How long the log is idle before an empty batch vouches for the last one.
const VOUCH_AFTER: Duration = Duration::from_millis(100);
/// An index entry may sit in a half-empty vector, beside those of a segment that is being sealed.
const INDEX_OVERHEAD_FACTOR: usize = 3;

pub struct Writer<'a, D: Disk, C> {
    shard: &'a Shard<D, C>,
    log: Log<D>,
    last_write: Duration,
    /// Set while the disk is full: when to try allocating again.
    retry_allocation_at: Option<Duration>,
}

impl<'a, D: Disk, C: Clock> Writer<'a, D, C> {
    pub fn new(shard: &'a Shard<D, C>, log: Log<D>) -> Self {
        Self { shard, log, last_write: Duration::ZERO, retry_allocation_at: None }
    }

    pub async fn run(mut self) -> io::Result<()> {
        let shard = self.shard;
        while shard.phase.get() == Phase::Serving {
            // While the disk is full this tries again now and then, since timers wait for it.
            let has_space = self.retry_allocation_at.is_none() || self.has_spare().await?;
            let now = shard.clock.now();
            shard.state().release(now, has_space);
            let vouch_at = self.log.wants_vouching().then_some(self.last_write + VOUCH_AFTER);
            let write_at = earliest([vouch_at, shard.state().offsets.write_by()]);
            if self.has_work() || write_at.is_some_and(|at| at <= now.steady) {
                if !self.write_batch().await? {
                    self.idle_until(self.retry_allocation_at).await;
                }
            } else if self.log.wants_zeroing() {
                self.log.zero_ahead().await?;
            } else {
                let release_at = shard.state().next_release(now, has_space);
                // Never at once, so that releases which write nothing still let the core do other work.
                let release_at = release_at.map(|at| at.max(now.steady + Duration::from_micros(100)));
                self.idle_until(earliest([write_at, release_at, self.retry_allocation_at])).await;
            }
        }
        self.finish().await
    }

    fn has_work(&self) -> bool {
        self.shard.state().has_writes()
    }

    async fn idle_until(&self, deadline: Option<Duration>) {
        self.shard.wake_writer_at.set(deadline);
        self.shard.wake_loader_and_timer(&self.shard.state());
        self.shard.signals.write.wait().await;
    }

    /// False means that the disk has no room even for state records.
    async fn write_batch(&mut self) -> io::Result<bool> {
        let shard = self.shard;
        shard.state().fill_journal();
        if !self.make_room().await? {
            return Ok(false);
        }
        let now = shard.clock.now();
        let mut writer = self.log.batch(shard.state().plan_batch(self.log.room()));
        let stamp = shard.state().encode(&mut writer, now);
        let batch = self.log.write(writer, stamp).await?;

        self.last_write = shard.clock.now().steady;
        let state = &mut *shard.state();
        state.publish(batch, self.last_write);
        if state.checkpoints.is_due(self.log.tip().end) {
            state.begin_checkpoint(self.last_write);
        }
        if self.log.durability().is_behind() {
            shard.signals.sync.raise();
        }
        shard.wake_loader_and_timer(state);
        Ok(true)
    }

    /// Sends are taken only while there is a spare segment. Without one, what is left of the open
    /// segment is kept for state records, and half of it for commits, so that consumers can go on.
    async fn make_room(&mut self) -> io::Result<bool> {
        let shard = self.shard;
        loop {
            if !self.has_spare().await? {
                let (mut state, room) = (shard.state(), self.log.room());
                let takes_releases =
                    room as u64 > shard.config.segment_bytes / 2 + state.least_batch_len() as u64;
                state.refuse_appends(&Refusal::DiskFull, |_, kind| {
                    !(takes_releases && kind == Kind::RELEASED)
                });
                return Ok(room >= state.least_batch_len());
            }
            let fits = {
                let state = shard.state();
                self.log.room() >= state.least_batch_len()
                    && state.commit.open_index_bytes * INDEX_OVERHEAD_FACTOR <= shard.config.index_bytes
            };
            if fits {
                return Ok(true);
            }
            let base = self.log.roll().await?;
            let mut state = shard.state();
            let summary =
                Summary { base, tip: self.log.tip(), stamp: state.last_segment().stamp, sealed: None };
            state.caches.segments.push_back(summary);
            state.commit.open_index_bytes = 0;
            assert!(self.log.room() >= state.least_batch_len(), "a segment has room for the largest append");
            shard.open_segment.set(Some(base));
            shard.signals.seal.raise();
        }
    }

    async fn has_spare(&mut self) -> io::Result<bool> {
        if self.log.has_spare() {
            return Ok(true);
        }
        let (now, shard) = (self.shard.clock.now().steady, self.shard.config.id.0);
        if self.retry_allocation_at.is_some_and(|at| now < at) {
            return Ok(false);
        }
        let allocated = self.log.allocate_spare().await?;
        match (allocated, self.retry_allocation_at) {
            (false, None) => tracing::error!("shard {shard}: the disk is full, so sends are refused"),
            (true, Some(_)) => tracing::info!("shard {shard}: the disk has space again"),
            _ => {}
        }
        self.retry_allocation_at = (!allocated).then_some(now + RETRY_PAUSE);
        Ok(allocated)
    }

    /// Writes what waits, then a checkpoint, so that the next start has next to nothing to replay.
    async fn finish(mut self) -> io::Result<()> {
        let shard = self.shard;
        shard.state().release(shard.clock.now(), false);
        while (self.has_work() || shard.state().offsets.write_by().is_some()) && self.write_batch().await? {}
        if shard.open_segment.get().is_some() && !self.has_work() {
            shard.state().begin_checkpoint(self.last_write);
            while self.has_work() && self.write_batch().await? {}
            self.log.durability().sync().await?;
            if self.log.wants_vouching() {
                self.write_batch().await?;
            }
        }
        self.log.close_segment().await?;
        shard.open_segment.set(None);
        Ok(())
    }
}
