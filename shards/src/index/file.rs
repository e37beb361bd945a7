//! The index file of a sealed segment. It is derived: any fault in one just has it rebuilt.
//!
//! The file is a run of 24-byte slots, packed into pages that each end in a checksum. The first slots are
//! the header, then comes a row for each queue, and then each queue's entries.

use std::io;

use bytes::BufMut;
use hypergol_remoting::reader::{Reader, Truncated};

use super::{Entry, Place, Queues, Span};
use crate::filter::TagHash;
use crate::host::{Access, Disk, File, IoBuffer, PAGE_BYTES};
use crate::ids::{LogPosition, QueueKey};
use crate::log::batch::{Extent, Stamp};
use crate::log::segment::Tip;

const MAGIC: [u8; 8] = *b"hypgIDX\n";
const FORMAT_VERSION: u32 = 1;
const PAGE: usize = PAGE_BYTES as usize;
const SLOT_BYTES: usize = 24;
const SLOTS_PER_PAGE: usize = (PAGE - 4) / SLOT_BYTES;
const HEADER_SLOTS: usize = 3;
/// Few enough that encoding them does not stall the core.
const PAGES_PER_WRITE: usize = 64;
const UNKNOWN_TAG_BIT: u32 = 1 << 31;
const UNFINISHED: &str = "index.tmp";

pub fn name(segment: LogPosition) -> String {
    format!("{:020}.index", segment.0)
}

/// What recovery needs to know of a segment, so that it need not read it.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Summary {
    pub base: LogPosition,
    pub tip: Tip,
    /// Of the last batch in or before the segment.
    pub stamp: Stamp,
    /// The length of the index file, once the segment is sealed.
    pub index_bytes: Option<u64>,
}

/// Where in the file a slot starts.
pub fn slot_offset(slot: u32) -> u64 {
    let slot = slot as usize;
    (slot / SLOTS_PER_PAGE * PAGE + slot % SLOTS_PER_PAGE * SLOT_BYTES) as u64
}

fn page_crc(segment: LogPosition, at: u64, page: &[u8]) -> [u8; 4] {
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(&segment.0.to_be_bytes());
    hasher.update(&at.to_be_bytes());
    hasher.update(&page[..PAGE - 4]);
    hasher.finalize().to_be_bytes()
}

/// Whether `pages`, read at `at`, are whole and belong there.
pub fn pages_are_intact(segment: LogPosition, at: u64, pages: &[u8]) -> bool {
    pages.len().is_multiple_of(PAGE)
        && pages
            .chunks(PAGE)
            .zip((at..).step_by(PAGE))
            .all(|(page, at)| page.ends_with(&page_crc(segment, at, page)))
}

fn encode_entry(segment: LogPosition, entry: Entry, mut slot: &mut [u8]) {
    slot.put_u32((entry.extent.position - segment) as u32);
    slot.put_u32(entry.extent.len | if entry.tag.is_none() { UNKNOWN_TAG_BIT } else { 0 });
    slot.put_u32(entry.extent.crc);
    slot.put_u32(entry.tag.unwrap_or_default().0);
    slot.put_i64(entry.store_ms);
}

#[inline]
pub fn decode_entry(segment: LogPosition, slot: &[u8]) -> Result<Entry, Truncated> {
    let mut reader = Reader::new(slot);
    let (position, len, crc) = (segment + reader.u32()?.into(), reader.u32()?, reader.u32()?);
    let tag = Some(TagHash(reader.u32()?)).filter(|_| len & UNKNOWN_TAG_BIT == 0);
    Ok(Entry { extent: Extent { position, len: len & !UNKNOWN_TAG_BIT, crc }, tag, store_ms: reader.i64()? })
}

/// The rows of an index file.
#[derive(Debug)]
pub struct Table {
    pub summary: Summary,
    pub spans: Vec<(QueueKey, Span)>,
}

impl Table {
    /// Lays out the file for the oldest segment whose entries are in memory.
    pub fn plan(summary: Summary, queues: &Queues) -> Self {
        let rows = queues.queues.iter().filter_map(|(&key, queue)| {
            let (first_offset, count) = queue.recent_before(summary.tip.end);
            (count > 0).then_some((
                key,
                Span { segment: summary.base, first_offset, count: count as u32, first_slot: 0 },
            ))
        });
        let mut spans: Vec<_> = rows.collect();
        let mut next_slot = (HEADER_SLOTS + spans.len()) as u32;
        for (_, span) in &mut spans {
            span.first_slot = next_slot;
            next_slot += span.count;
        }
        Self::new(summary, spans)
    }

    fn new(summary: Summary, spans: Vec<(QueueKey, Span)>) -> Self {
        let mut table = Self { summary, spans };
        table.summary.index_bytes = Some((table.page_count() * PAGE) as u64);
        table
    }

    /// Reads a segment's table. `None` means that the index must be rebuilt.
    pub async fn read<D: Disk>(disk: &D, segment: LogPosition) -> io::Result<Option<Self>> {
        let file = disk.open(&name(segment), Access::Read).await?;
        let mut pages = file.read(0, PAGE).await?;
        let header = Self::decode_header(segment, &pages).ok().flatten();
        let Some((summary, rows)) = header.filter(|_| pages_are_intact(segment, 0, &pages)) else {
            return Ok(None);
        };
        let len = (HEADER_SLOTS + rows).div_ceil(SLOTS_PER_PAGE) * PAGE;
        if len > PAGE {
            pages = file.read(0, len).await?;
        }
        if pages.len() < len || !pages_are_intact(segment, 0, &pages) {
            return Ok(None);
        }
        let spans = (HEADER_SLOTS..HEADER_SLOTS + rows).map(|slot| {
            let mut row = Reader::new(&pages[slot_offset(slot as u32) as usize..]);
            let key = QueueKey::decode(&mut row)?;
            Ok((key, Span { segment, first_offset: row.u64()?, count: row.u32()?, first_slot: row.u32()? }))
        });
        let table = spans.collect::<Result<_, Truncated>>().ok().map(|spans| Self::new(summary, spans));
        let size = file.size().await?;
        Ok(table.filter(|table| table.summary.index_bytes == Some(size)))
    }

    fn decode_header(base: LogPosition, page: &[u8]) -> Result<Option<(Summary, usize)>, Truncated> {
        let mut reader = Reader::new(page);
        if reader.array()? != MAGIC || reader.u32()? != FORMAT_VERSION {
            return Ok(None);
        }
        let tip = Tip { end: LogPosition(reader.u64()?), crc: reader.u32()? };
        Ok(Some((
            Summary { base, tip, stamp: Stamp::decode(&mut reader)?, index_bytes: None },
            reader.u32()? as usize,
        )))
    }

    fn header(&self) -> [u8; HEADER_SLOTS * SLOT_BYTES] {
        let mut header = [0; _];
        let mut rest = &mut header[..];
        rest.put_slice(&MAGIC);
        rest.put_u32(FORMAT_VERSION);
        rest.put_u64(self.summary.tip.end.0);
        rest.put_u32(self.summary.tip.crc);
        self.summary.stamp.encode(&mut rest);
        rest.put_u32(self.spans.len() as u32);
        header
    }

    fn slot_count(&self) -> usize {
        self.spans.last().map_or(HEADER_SLOTS, |(_, span)| (span.first_slot + span.count) as usize)
    }

    fn page_count(&self) -> usize {
        self.slot_count().div_ceil(SLOTS_PER_PAGE)
    }

    /// Encodes the pages from `first_page` on that make one write.
    pub fn encode_pages(&self, first_page: usize, queues: &Queues) -> IoBuffer {
        let (segment, first_slot) = (self.summary.base, first_page * SLOTS_PER_PAGE);
        let end_slot = self.slot_count().min(first_slot + PAGES_PER_WRITE * SLOTS_PER_PAGE);
        let mut buffer = IoBuffer::zeroed((end_slot - first_slot).div_ceil(SLOTS_PER_PAGE) * PAGE);
        let mut slots = buffer.as_mut().chunks_mut(PAGE).flat_map(|page| page.chunks_exact_mut(SLOT_BYTES));

        for (part, slot) in self.header().chunks(SLOT_BYTES).skip(first_slot).zip(&mut slots) {
            slot.copy_from_slice(part);
        }
        for ((key, span), mut slot) in
            self.spans.iter().skip(first_slot.saturating_sub(HEADER_SLOTS)).zip(&mut slots)
        {
            key.encode(&mut slot);
            slot.put_u64(span.first_offset);
            slot.put_u32(span.count);
            slot.put_u32(span.first_slot);
        }
        let done =
            self.spans.partition_point(|(_, span)| (span.first_slot + span.count) as usize <= first_slot);
        for (key, span) in
            self.spans[done..].iter().take_while(|(_, span)| (span.first_slot as usize) < end_slot)
        {
            let queue = queues.get(*key);
            let from = span.first_offset + first_slot.saturating_sub(span.first_slot as usize) as u64;
            for (offset, slot) in (from..span.end()).zip(&mut slots) {
                // The queue is gone if its topic was deleted meanwhile; then nobody reads these slots.
                if let Some(Place::Memory(entry)) =
                    (offset < queue.next_offset()).then(|| queue.place(offset))
                {
                    encode_entry(segment, entry, slot);
                }
            }
        }
        for (page, number) in buffer.as_mut().chunks_mut(PAGE).zip(first_page..) {
            let crc = page_crc(segment, (number * PAGE) as u64, page);
            page[PAGE - 4..].copy_from_slice(&crc);
        }
        buffer
    }

    /// Writes the file. `encode_pages` calls [`Self::encode_pages`], so the queues stay in use meanwhile.
    pub async fn write<D: Disk>(&self, disk: &D, encode_pages: impl Fn(usize) -> IoBuffer) -> io::Result<()> {
        let file = disk.open(UNFINISHED, Access::Write).await?;
        let pages = self.page_count();
        file.truncate(0).await?;
        file.allocate((pages * PAGE) as u64).await?;
        for first_page in (0..pages).step_by(PAGES_PER_WRITE) {
            file.write((first_page * PAGE) as u64, encode_pages(first_page)).await?;
        }
        file.sync().await?;
        // The folder needs no sync: if a crash loses the name, recovery builds the file again.
        disk.rename(UNFINISHED, &name(self.summary.base)).await
    }
}

const _: () = assert!(PAGE / SLOT_BYTES == SLOTS_PER_PAGE, "no slot overlaps the checksum");
