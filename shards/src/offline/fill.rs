//! Writing a new shard's log from messages that have their offsets and times already.
//!
//! It writes no index. Recovery builds those, and so reads back and checks all that was written.

use std::io;
use std::rc::Rc;

use hypergol_remoting::record::Record;

use crate::catalog::Catalog;
use crate::held::Sort;
use crate::host::Disk;
use crate::ids::{GroupQueue, Handle, QueueKey, ShardId};
use crate::journal::{Journal, Row};
use crate::log::batch::{BatchWriter, Kind, Label, Size, Stamp};
use crate::log::segment::Tip;
use crate::log::{Flush, Log};

const TARGET_BATCH_BYTES: usize = 2 << 20;

#[derive(Debug, Clone, Copy)]
pub struct Arrival<'a> {
    pub queue: QueueKey,
    /// At most [`crate::MAX_APPEND_BYTES`]. It gets a new `log_offset`, and keeps all else.
    pub record: Record<'a>,
    pub hold: Option<(Sort, i64)>,
}

pub struct Filler<D: Disk> {
    id: ShardId,
    log: Log<D>,
    segment_bytes: u64,
    stamp: Stamp,
}

impl<D: Disk> Filler<D> {
    /// `disk` must be empty, and `catalog` durable.
    pub fn new(id: ShardId, disk: D, catalog: &Catalog, segment_bytes: u64) -> Self {
        let stamp = Stamp { epoch: catalog.epoch(), catalog: catalog.position(), ..Stamp::default() };
        Self {
            id,
            log: Log::new(Rc::new(disk), Flush::Async, segment_bytes, Tip::default()),
            segment_bytes,
            stamp,
        }
    }

    /// They stay in their order, which search by key takes to be that of their times.
    pub async fn append(&mut self, mut arrivals: &[Arrival<'_>]) -> io::Result<()> {
        let size_of = |arrival: &Arrival<'_>| Size::of_record(arrival.record.encoded_len());
        while let Some(first) = arrivals.first() {
            let mut size = size_of(first);
            self.make_room(size).await?;
            let limit = self.log.room().min(TARGET_BATCH_BYTES);
            while let Some(more) = arrivals.get(size.records).map(|next| size + size_of(next))
                && more.batch_len() <= limit
            {
                size = more;
            }
            let (mut writer, mut cursor) = (self.log.batch(size), Size::default());
            for arrival in arrivals.split_off(..size.records).expect("they were counted") {
                self.put(&mut writer, &mut cursor, arrival);
            }
            self.log.write(writer, self.stamp).await?;
        }
        Ok(())
    }

    fn put(
        &mut self,
        writer: &mut BatchWriter,
        cursor: &mut Size,
        &Arrival { queue, record, hold }: &Arrival<'_>,
    ) {
        let (kind, number) = match hold {
            None => (Kind::MESSAGE, record.queue_offset),
            Some((Sort::Timer, due_ms)) => (Kind::TIMER, due_ms as u64),
            Some((Sort::Half, due_ms)) => (Kind::HALF, due_ms as u64),
        };
        self.stamp.time_ms = self.stamp.time_ms.max(record.store_ms);
        writer.put(cursor, Label { kind, queue, number }, record.encoded_len(), |out, position| {
            Record { log_offset: Handle::new(self.id, position).0, ..record }.encode(out);
        });
    }

    /// Writes the rest of the shard's state as its first checkpoint, and makes all durable.
    pub async fn finish(
        mut self,
        ends: &[(QueueKey, u64)],
        offsets: &[(GroupQueue, u64)],
        held: &[Arrival<'_>],
        now_ms: i64,
    ) -> io::Result<()> {
        if self.stamp.time_ms == 0 {
            self.stamp.time_ms = now_ms;
        }
        self.make_room(Size::default()).await?;
        self.stamp.checkpoint = self.log.tip().end;

        let mut journal = Journal::new(self.segment_bytes);
        ends.iter().for_each(|&(queue, end)| journal.push(Row::QueueEnd { queue, end }));
        offsets.iter().for_each(|&(key, offset)| journal.push(Row::Offset { key, offset, is_reset: false }));
        for page in journal.pages {
            let size = Size::of_record(page.rows.len());
            self.make_room(size).await?;
            let mut writer = self.log.batch(size);
            writer.put_bytes(&mut Size::default(), Kind::STATE.into(), &page.rows);
            self.log.write(writer, self.stamp).await?;
        }
        self.append(held).await?;

        // An empty batch vouches for the rest.
        self.make_room(Size::default()).await?;
        self.log.durability().sync().await?;
        self.log.write(self.log.batch(Size::default()), self.stamp).await?;
        self.log.close_segment().await
    }

    async fn make_room(&mut self, size: Size) -> io::Result<()> {
        if self.log.room() < size.batch_len() {
            if !self.log.allocate_spare().await? {
                return Err(io::Error::new(io::ErrorKind::StorageFull, "the disk is full"));
            }
            self.log.roll().await?;
        }
        Ok(())
    }
}
