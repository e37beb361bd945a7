//! Stored messages that are asked for by their offset id: who may have them, and what they hold.

use std::borrow::Cow;
use std::io::Read;
use std::sync::Arc;

use bytes::Bytes;
use hypergol_remoting::code::response;
use hypergol_remoting::headers::perm;
use hypergol_remoting::properties;
use hypergol_remoting::record::{Record, sys_flag};
use hypergol_shards::catalog::{Catalog, Topic};
use hypergol_shards::{Handle, Outcome};

use crate::access::{Right, User, permit};
use crate::refusal::{Refusal, existing_topic, refuse, unexpected};

/// Checks that a client's `commitLogOffset` names a shard. That shard checks the rest.
pub fn resolve(catalog: &Catalog, offset: i64) -> Result<Handle, Refusal> {
    let handle = u64::try_from(offset).ok().map(Handle);
    let known = handle.filter(|handle| usize::from(handle.shard().0) < catalog.shard_count());
    Ok(known.ok_or(hypergol_shards::Refusal::NoSuchMessage)?)
}

/// For a record that a shard has handed over.
pub fn decode(record: &[u8]) -> Record<'_> {
    Record::parse(record).expect("shards hand over only records that they have checked")
}

/// The outcome of a fetch, if the user may read it.
pub fn readable(catalog: &Catalog, user: Option<&Arc<User>>, outcome: Outcome) -> Result<Bytes, Refusal> {
    let Outcome::Found(mut records) = outcome else { return Err(unexpected(outcome)) };
    let record = records.pop().expect("a fetch finds one record");
    let name = String::from_utf8_lossy(decode(&record).topic);
    permit(user, Right::Subscribe, &name).map_err(|_| not_yours())?;
    check_readable(existing_topic(catalog, &name)?)?;
    Ok(record.clone())
}

/// It does not name the topic, which the client may have found by guessing offsets.
pub fn not_yours() -> Refusal {
    Refusal::new(
        response::NO_PERMISSION,
        "the message at that offset is of a topic that the user has no right to",
    )
}

#[inline]
pub fn check_readable(topic: &Topic) -> Result<(), Refusal> {
    if topic.settings.perm & perm::READ == 0 {
        refuse!(NO_PERMISSION, "the topic {} is not readable; its perm says so", topic.name);
    }
    Ok(())
}

/// Empty if the record lacks it.
pub fn property<'a>(record: &Record<'a>, name: &[u8]) -> Cow<'a, str> {
    String::from_utf8_lossy(properties::get(record.properties, name).unwrap_or_default())
}

/// The sys flag and properties with which a dead letter starts again: at once, and with all its retries.
pub fn revived(record: &Record<'_>) -> (i32, Vec<u8>) {
    use properties::*;
    let holds = [DELAY, TIMER_DELAY_MS, TIMER_DELAY_SEC, TIMER_DELIVER_MS, TRAN_MSG, b"RECONSUME_TIME"];
    (
        record.origin.sys_flag & !sys_flag::TRANSACTION_MASK,
        with(record.properties, &holds.map(|name| (name, &b""[..]))),
    )
}

/// As the producer gave it, or as it is stored if it does not inflate. A small compressed body can stand for a
/// huge one, so no more than `limit` bytes are inflated.
pub fn body<'a>(record: &Record<'a>, limit: u64) -> Cow<'a, [u8]> {
    let inflate = || {
        let flags = Some(record.origin.sys_flag).filter(|flags| flags & sys_flag::COMPRESSED != 0)?;
        let decoder: Box<dyn Read> = match flags & sys_flag::CODEC_MASK {
            sys_flag::CODEC_LZ4 => Box::new(lz4_flex::frame::FrameDecoder::new(record.body)),
            sys_flag::CODEC_ZSTD => Box::new(ruzstd::decoding::StreamingDecoder::new(record.body).ok()?),
            _ => Box::new(flate2::read::ZlibDecoder::new(record.body)),
        };
        let mut body = Vec::new();
        decoder.take(limit).read_to_end(&mut body).ok().map(|_| body)
    };
    inflate().map_or(Cow::Borrowed(record.body), Cow::Owned)
}
