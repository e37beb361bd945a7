//! The loop that owns a shard's log. There is no linger timer: it writes whenever it can.

use std::io;
use std::time::Duration;

use super::{Phase, RETRY_PAUSE, Shard};
use crate::host::{Clock, Disk};
use crate::index::Entry;
use crate::index::file::Summary;
use crate::log::Log;
use crate::request::Refusal;

/// How long the log is idle before an empty batch vouches for the last one.
const VOUCH_AFTER: Duration = Duration::from_millis(100);
/// An entry's share of memory: it may sit in a half-empty vector, beside those of a segment being sealed.
const ENTRY_FOOTPRINT_BYTES: usize = 3 * size_of::<Entry>();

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
            let vouch_at = self.log.wants_vouching().then_some(self.last_write + VOUCH_AFTER);
            let write_at = [vouch_at, shard.state().offsets.write_by()].into_iter().flatten().min();
            if self.has_work() || write_at.is_some_and(|at| at <= shard.clock.now().steady) {
                if !self.write_batch().await? {
                    self.idle_until(self.retry_allocation_at).await;
                }
            } else if self.log.wants_zeroing() {
                self.log.zero_ahead().await?;
            } else {
                self.idle_until(write_at).await;
            }
        }
        self.finish().await
    }

    fn has_work(&self) -> bool {
        let state = self.shard.state();
        state.commit.has_waiters() || state.commit.has_staged_rows() || state.checkpoints.is_underway()
    }

    async fn idle_until(&self, deadline: Option<Duration>) {
        self.shard.wake_writer_at.set(deadline);
        self.shard.wake_loader_and_timer(&self.shard.state());
        self.shard.signals.write.wait().await;
    }

    /// False means that the disk has no room even for state records.
    async fn write_batch(&mut self) -> io::Result<bool> {
        let shard = self.shard;
        shard.state().stage_rows();
        if !self.make_room().await? {
            return Ok(false);
        }
        let now = shard.clock.now();
        let mut writer = self.log.batch(shard.state().commit.plan(self.log.room()));
        let stamp = shard.state().encode(&mut writer, now);
        let batch = self.log.write(writer, stamp).await?;

        self.last_write = shard.clock.now().steady;
        let state = &mut *shard.state();
        state.publish(batch, self.last_write);
        if state.checkpoints.is_due(self.log.tip().end) {
            state.checkpoints.begin(&state.queues, &state.offsets);
        }
        if self.log.durability().is_behind() {
            shard.signals.sync.raise();
        }
        shard.wake_loader_and_timer(state);
        Ok(true)
    }

    /// Sends are taken only while there is a spare segment. Without one, what is left of the open
    /// segment is kept for state records, so that consumers can go on.
    async fn make_room(&mut self) -> io::Result<bool> {
        let shard = self.shard;
        loop {
            if !self.has_spare().await? {
                shard.state().refuse_appends(&Refusal::DiskFull);
                return Ok(self.log.room() >= shard.state().commit.least_len());
            }
            let fits = {
                let commit = &shard.state().commit;
                self.log.room() >= commit.least_len()
                    && commit.open_entries * ENTRY_FOOTPRINT_BYTES <= shard.config.index_bytes
            };
            if fits {
                return Ok(true);
            }
            let base = self.log.roll().await?;
            let mut state = shard.state();
            let summary =
                Summary { base, tip: self.log.tip(), stamp: state.last_segment().stamp, index_bytes: None };
            state.caches.segments.push_back(summary);
            state.commit.open_entries = 0;
            assert!(self.log.room() >= state.commit.least_len(), "a segment has room for the largest append");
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
        while (self.has_work() || shard.state().offsets.unwritten_count() > 0) && self.write_batch().await? {}
        if shard.open_segment.get().is_some() && !self.has_work() {
            {
                let state = &mut *shard.state();
                state.checkpoints.begin(&state.queues, &state.offsets);
            }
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
