//! The commit log: an append-only run of batches, in segment files.
//!
//! A batch is *written* when its write has returned, which is enough to survive `kill -9`. It is
//! *durable* when it would survive a power cut. It is *vouched for* once a later header says that it was
//! durable, so that recovery takes a bad checksum in it for damage, and not for a torn write.
//!
//! One write is in flight at a time, and no sector is written twice: each start begins a new segment.

pub mod batch;
pub mod scan;
pub mod segment;

use std::cell::{Cell, RefCell};
use std::io;
use std::rc::Rc;

use futures::lock::Mutex;

use self::batch::{Batch, BatchWriter, Size, Stamp};
use self::segment::Tip;
use crate::host::{Access, Disk, File, IoBuffer, PAGE_BYTES, is_disk_full};
use crate::ids::LogPosition;

/// The next segment, allocated ahead so that the log can go on for a while when the disk fills.
const SPARE: &str = "spare";
/// From this size on a batch ends on a page, which spares the file system a partial block. Below it,
/// that padding would cost more than an eighth.
const PAGE_ALIGNED_FROM_BYTES: usize = 32 << 10;
/// A durable write into blocks that were written before takes about half the time, as no extent changes.
/// That repays zeroing ahead while batches are small; for large ones it would halve the bandwidth.
const ZERO_BELOW_BATCH_BYTES: u32 = 96 << 10;
const ZERO_STEP_BYTES: u64 = 256 << 10;
const ZERO_AHEAD_BYTES: u64 = 2 << 20;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Flush {
    /// Nothing is acknowledged, or shown to a consumer, before it would survive a power cut.
    #[default]
    Sync,
    /// What is acknowledged survives `kill -9`. A power cut loses at most the last 500 ms.
    Async,
}

/// The part of a log that a sync shares with the writes that run beside it.
pub struct Durability<F> {
    file: RefCell<Option<Rc<F>>>,
    written: Cell<LogPosition>,
    durable: Cell<LogPosition>,
    /// Set for good by a failed sync. The kernel reports a loss once, so a retry would falsely succeed.
    failed: Mutex<bool>,
}

impl<F: File> Durability<F> {
    pub fn is_behind(&self) -> bool {
        self.durable.get() < self.written.get()
    }

    /// Makes everything written so far durable.
    pub async fn sync(&self) -> io::Result<()> {
        let mut failed = self.failed.lock().await;
        if *failed {
            return Err(io::Error::other("an earlier sync failed"));
        }
        let (file, written) = (self.file.borrow().clone(), self.written.get());
        if let Some(file) = file.filter(|_| self.is_behind()) {
            file.sync().await.inspect_err(|_| *failed = true)?;
            self.durable.set(written);
        }
        Ok(())
    }
}

struct OpenSegment<F> {
    file: Rc<F>,
    base: LogPosition,
    limit: LogPosition,
    salt: u64,
    zeroed: LogPosition,
}

pub struct Log<D: Disk> {
    disk: Rc<D>,
    flush: Flush,
    segment_bytes: u64,
    open: Option<OpenSegment<D::File>>,
    has_spare: bool,
    tip: Tip,
    durability: Rc<Durability<D::File>>,
    /// The end of the last batch with records, while no header vouches for it.
    unvouched: Option<LogPosition>,
    last_batch_len: u32,
}

impl<D: Disk> Log<D> {
    /// Continues a log that is durable up to `tip`. Nothing can be written before [`Self::roll`].
    pub fn new(disk: Rc<D>, flush: Flush, segment_bytes: u64, tip: Tip) -> Self {
        assert!(segment_bytes.is_multiple_of(PAGE_BYTES));
        let durability = Rc::new(Durability {
            file: RefCell::new(None),
            written: Cell::new(tip.end),
            durable: Cell::new(tip.end),
            failed: Mutex::new(false),
        });
        Self {
            disk,
            flush,
            segment_bytes,
            open: None,
            has_spare: false,
            tip,
            durability,
            unvouched: None,
            last_batch_len: 0,
        }
    }

    pub fn tip(&self) -> Tip {
        self.tip
    }

    pub fn durability(&self) -> &Rc<Durability<D::File>> {
        &self.durability
    }

    /// The longest batch that the open segment has space for.
    pub fn room(&self) -> usize {
        self.open.as_ref().map_or(0, |open| (open.limit - self.tip.end) as usize)
    }

    pub fn has_spare(&self) -> bool {
        self.has_spare
    }

    /// Allocates the next segment unless that is done. False means that the disk is full.
    pub async fn allocate_spare(&mut self) -> io::Result<bool> {
        if !self.has_spare {
            let allocate =
                async { self.disk.open(SPARE, Access::Write).await?.allocate(self.segment_bytes).await };
            match allocate.await {
                Ok(()) => self.has_spare = true,
                Err(error) if is_disk_full(&error) => {
                    // A failed allocation keeps what it got, which other logs may need.
                    self.disk.remove(SPARE).await.or_else(ignore_missing)?;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(self.has_spare)
    }

    /// Closes the open segment and turns the spare into the next, whose base it returns.
    pub async fn roll(&mut self) -> io::Result<LogPosition> {
        assert!(std::mem::take(&mut self.has_spare));
        self.close_segment().await?;
        let header = segment::Header {
            base: self.tip.end.align_up(PAGE_BYTES),
            salt: self.disk.salt(),
            previous: self.tip,
        };
        let spare = self.disk.open(SPARE, Access::Write).await?;
        spare.write(0, header.encode()).await?;
        spare.sync().await?;
        let name = segment::name(header.base);
        self.disk.rename(SPARE, &name).await?;
        self.disk.sync().await?;

        let access = if self.flush == Flush::Sync { Access::WriteThrough } else { Access::Write };
        let file = Rc::new(self.disk.open(&name, access).await?);
        let (base, start) = (header.base, header.base + segment::HEADER_BYTES);
        self.durability.file.replace(Some(Rc::clone(&file)));
        self.open = Some(OpenSegment {
            file,
            base,
            limit: base + self.segment_bytes,
            salt: header.salt,
            zeroed: start,
        });
        self.tip.end = start;
        self.unvouched = None;
        Ok(base)
    }

    /// Makes the open segment durable, and gives back its unused space.
    pub async fn close_segment(&mut self) -> io::Result<()> {
        self.durability.sync().await?;
        if let Some(open) = self.open.take()
            && open.limit - self.tip.end > self.segment_bytes / 16
        {
            // Cutting inside a page would have the kernel rewrite it.
            open.file.truncate(self.tip.end.align_up(PAGE_BYTES) - open.base).await?;
        }
        Ok(())
    }

    /// Starts the next batch, which must fit in [`Self::room`].
    pub fn batch(&self, size: Size) -> BatchWriter {
        let (open, len) = (self.open.as_ref().expect("there is room"), size.batch_len());
        assert!(len <= self.room());
        let alignment = if len >= PAGE_ALIGNED_FROM_BYTES { PAGE_BYTES } else { open.file.alignment() };
        let end = (self.tip.end + len as u64).align_up(alignment);
        BatchWriter::new(self.tip.end, size, (end - self.tip.end) as usize)
    }

    /// After an error the batch may or may not be in the log, and only recovery can tell.
    pub async fn write(&mut self, writer: BatchWriter, stamp: Stamp) -> io::Result<Batch> {
        let (open, position) = (self.open.as_ref().expect("there is a batch"), writer.position());
        assert_eq!(position, self.tip.end);
        let (buffer, header) = writer.finish(open.salt, self.tip.crc, self.durability.durable.get(), stamp);
        let batch = Batch { position, header, bytes: open.file.write(position - open.base, buffer).await? };

        self.tip = Tip { end: batch.end(), crc: header.crc };
        self.durability.written.set(self.tip.end);
        if self.flush == Flush::Sync {
            self.durability.durable.set(self.tip.end);
        }
        self.unvouched = if header.records > 0 {
            Some(self.tip.end)
        } else {
            self.unvouched.filter(|&end| end > header.durable)
        };
        self.last_batch_len = header.len;
        Ok(batch)
    }

    /// Whether an empty batch would now vouch for records that nothing vouches for yet.
    pub fn wants_vouching(&self) -> bool {
        self.unvouched.is_some_and(|end| end <= self.durability.durable.get())
    }

    pub fn wants_zeroing(&self) -> bool {
        self.flush == Flush::Sync
            && self.last_batch_len < ZERO_BELOW_BATCH_BYTES
            && self.open.as_ref().is_some_and(|open| {
                let from = open.zeroed.max(self.tip.end.align_up(PAGE_BYTES));
                from < open.limit.min(self.tip.end + ZERO_AHEAD_BYTES)
            })
    }

    /// Zeroes one more step ahead. It takes the writer's turn, so it cannot race with a batch.
    pub async fn zero_ahead(&mut self) -> io::Result<()> {
        let open = self.open.as_mut().expect("zeroing is wanted");
        let from = open.zeroed.max(self.tip.end.align_up(PAGE_BYTES));
        open.zeroed = open.limit.min(from + ZERO_STEP_BYTES);
        open.file.write(from - open.base, IoBuffer::zeroed((open.zeroed - from) as usize)).await.map(drop)
    }
}

pub fn ignore_missing(error: io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::NotFound { Ok(()) } else { Err(error) }
}
