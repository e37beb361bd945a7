//! Sends, of one message or a batch.

use bytes::{Bytes, BytesMut};
use hypergol_remoting::headers::{SendMessage, SendReply, perm};
use hypergol_remoting::record::{self, Origin, sys_flag};
use hypergol_remoting::{Head, batch, properties};
use hypergol_shards::filter::TagHash;
use hypergol_shards::{Append, Content, Request, Stored};
use smallvec::SmallVec;

use super::reply::{self, Shape};
use super::{Call, Handled, Next, locate};
use crate::control::Command;
use crate::core::Connection;
use crate::names;
use crate::refusal::{Refusal, refuse};

const MAX_BODY_BYTES: usize = 4 << 20;
/// What a record can hold, less room for all that the broker may add in the message's life.
const MAX_PROPERTIES_BYTES: usize = record::MAX_PROPERTIES_BYTES + 1 - 2048;
const PROPERTIES_ARENA_BYTES: usize = 128 << 10;
const REGION: &[u8] = b"DefaultRegion";
/// The frame's header and our own bookkeeping, roughly.
const OVERHEAD_BYTES: usize = 768;

/// The ids of stock clients fit, even over IPv6.
type UniqueKey = SmallVec<[u8; 56]>;

pub struct Scratch {
    /// Requests keep slices of it until they have been copied into the log.
    properties: BytesMut,
    rng: fastrand::Rng,
}

impl Default for Scratch {
    fn default() -> Self {
        // The standard library seeds its hashers from the kernel, so no two runs repeat their ids.
        let seed = std::hash::BuildHasher::hash_one(&std::hash::RandomState::new(), ());
        Self { properties: BytesMut::new(), rng: fastrand::Rng::with_seed(seed) }
    }
}

/// What the reply to a send repeats of the request.
#[derive(Debug)]
pub struct Receipt {
    pub held_bytes: usize,
    queue_id: u16,
    unique_key: UniqueKey,
}

#[inline]
pub(super) fn send(call: &Call<'_>, scratch: &mut Scratch) -> Handled {
    let (header, body): (SendMessage<'_>, _) = (call.command.fields()?, call.command.body);
    let sent_properties = header.properties.unwrap_or_default();
    // Before the topic, so that a refused send does not create one.
    check_sizes(body, sent_properties)?;
    if header.sys_flag & sys_flag::TRANSACTION_MASK != 0 {
        refuse!(NO_PERMISSION, "transactional messages are not supported");
    }
    let mut unique_key = UniqueKey::new();
    let content = if header.batch {
        check_batch(header.topic, body)?;
        unique_key
            .extend_from_slice(properties::get(sent_properties, properties::UNIQ_KEY).unwrap_or_default());
        Content::Batch(call.frames.slice_ref(body))
    } else {
        let (properties, tag) =
            scratch.stored_properties(sent_properties, &call.settings().cluster, &mut unique_key)?;
        Content::One { flag: header.flag, tag, body: call.frames.slice_ref(body), properties }
    };

    let Some(topic) = call.catalog.topic(header.topic) else { return auto_create(&header) };
    let settings = &topic.settings;
    if settings.perm & perm::WRITE == 0 || settings.write_queues == 0 {
        refuse!(NO_PERMISSION, "the topic {} is not writable", topic.name);
    }
    let queue_id =
        if header.queue_id < 0 { scratch.rng.i32(0..settings.write_queues.into()) } else { header.queue_id };
    // Producers learn of a lower write count only with their next route, so Java allows both counts.
    let (queue, shard) = locate(topic, queue_id, settings.write_queues.max(settings.read_queues))?;
    let origin = Origin {
        sys_flag: header.sys_flag & !sys_flag::INNER_BATCH_MASK,
        born_ms: header.born_ms,
        born_host: call.connection.born_host,
        store_host: call.connection.store_host,
        reconsume_times: header.reconsume_times.unwrap_or(0),
        prepared_offset: 0,
    };
    let held_bytes = body.len() + 2 * sent_properties.len() + OVERHEAD_BYTES;
    let receipt = Receipt { held_bytes, queue_id: queue.queue, unique_key };
    call.submit(shard, Request::Append(Append { queue, origin, content }), Shape::Send(receipt))
}

#[cold]
fn auto_create(header: &SendMessage<'_>) -> Handled {
    names::check_topic(header.topic)?;
    if names::is_internal(header.topic) {
        refuse!(NO_PERMISSION, "sending to the system topic {} is forbidden", header.topic);
    }
    Ok(Next::Create(Box::new(Command::AutoCreateTopic {
        name: header.topic.to_owned(),
        template: String::from_utf8_lossy(header.default_topic.unwrap_or_default()).into_owned(),
        queues: header.default_topic_queues.unwrap_or(0),
    })))
}

#[inline]
fn check_sizes(body: &[u8], properties: &[u8]) -> Result<(), Refusal> {
    if body.is_empty() {
        refuse!(SYSTEM_ERROR, "the message body is empty");
    }
    if body.len() > MAX_BODY_BYTES {
        refuse!(MESSAGE_ILLEGAL, "the body has {} bytes, and the limit is {MAX_BODY_BYTES}", body.len());
    }
    if properties.len() > MAX_PROPERTIES_BYTES {
        refuse!(
            MESSAGE_ILLEGAL,
            "the properties have {} bytes, and the limit is {MAX_PROPERTIES_BYTES}",
            properties.len()
        );
    }
    Ok(())
}

fn check_batch(topic: &str, body: &[u8]) -> Result<(), Refusal> {
    if topic.starts_with(names::RETRY_PREFIX) {
        refuse!(MESSAGE_ILLEGAL, "a retry topic takes no batches");
    }
    for (number, entry) in batch::entries(body).enumerate() {
        let entry = match entry {
            Ok(entry) => entry,
            Err(error) => refuse!(MESSAGE_ILLEGAL, "message {number} of the batch is malformed: {error}"),
        };
        check_sizes(entry.body, entry.properties)?;
        properties::iter(entry.properties).try_for_each(|(name, value)| check_is_plain(name, value))?;
    }
    Ok(())
}

/// Storing such a message as a plain one would deliver it when it must not be.
#[inline]
fn check_is_plain(name: &[u8], value: &[u8]) -> Result<(), Refusal> {
    match (name, value) {
        (properties::DELAY, b"0") => Ok(()),
        (
            properties::DELAY
            | properties::TIMER_DELAY_SEC
            | properties::TIMER_DELAY_MS
            | properties::TIMER_DELIVER_MS,
            _,
        ) => {
            refuse!(MESSAGE_ILLEGAL, "delayed messages are not supported")
        }
        (properties::TRAN_MSG, b"true") => refuse!(NO_PERMISSION, "transactional messages are not supported"),
        _ => Ok(()),
    }
}

impl Scratch {
    /// The producer's properties with those that a broker adds, in one pass that also finds the tag and id.
    #[inline]
    fn stored_properties(
        &mut self,
        sent: &[u8],
        cluster: &str,
        unique_key: &mut UniqueKey,
    ) -> Result<(Bytes, TagHash), Refusal> {
        let out = &mut self.properties;
        out.clear();
        if out.capacity() < sent.len() + 512 && !out.try_reclaim(PROPERTIES_ARENA_BYTES) {
            *out = BytesMut::with_capacity(PROPERTIES_ARENA_BYTES);
        }
        let mut tag = TagHash::default();
        for (name, value) in properties::iter(sent) {
            match name {
                properties::CLUSTER | properties::MSG_REGION | properties::TRACE_ON | properties::POP_CK => {
                    continue;
                }
                properties::TAGS => tag = TagHash::of(value),
                properties::UNIQ_KEY => *unique_key = UniqueKey::from_slice(value),
                _ => check_is_plain(name, value)?,
            }
            properties::put(out, name, value);
        }
        if unique_key.is_empty() {
            unique_key.resize(32, 0);
            const_hex::encode_to_slice_upper(self.rng.u128(..).to_be_bytes(), unique_key)
                .expect("two digits a byte");
            properties::put(out, properties::UNIQ_KEY, unique_key);
        }
        properties::put(out, properties::CLUSTER, cluster.as_bytes());
        properties::put(out, properties::MSG_REGION, REGION);
        properties::put(out, properties::TRACE_ON, b"true");
        Ok((out.split().freeze(), tag))
    }
}

impl Receipt {
    #[inline]
    pub(super) fn reply(&self, connection: &Connection, request: Head, stored: &Stored, ids: &mut Vec<u8>) {
        ids.clear();
        connection.store_host.put_offset_id(ids, stored.first.0);
        for handle in &stored.rest {
            ids.push(b',');
            connection.store_host.put_offset_id(ids, handle.0);
        }
        let fields = SendReply {
            msg_id: ids,
            queue_id: self.queue_id.into(),
            queue_offset: stored.queue_offset as i64,
            transaction_id: Some(&self.unique_key[..]).filter(|key| !key.is_empty()),
            region: Some(REGION),
            trace_on: true,
        };
        reply::succeed(connection, request, &fields, &[]);
    }
}
