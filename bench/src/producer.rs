//! The sending side. Its requests carry the fields and properties that the Java client's do.

use std::ops::Range;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Context;
use hypergol_remoting::code::{request, response};
use hypergol_remoting::fields::ShortKeys;
use hypergol_remoting::headers::{EndTransaction, SendMessage, SendReply, TEMPLATE_TOPIC};
use hypergol_remoting::record::{self, sys_flag};
use hypergol_remoting::{Head, batch, properties};
use slab::Slab;

use crate::args::{Args, Kind};
use crate::ledger::Ledger;
use crate::link::{Link, Poller};
use crate::report::Measured;

/// Where the second half of the unique key is, in the properties below.
const KEY_SERIAL: Range<usize> = 25..41;
const GROUP: &[u8] = b"hypergol-bench";

struct Sent {
    first_number: u64,
    queue: u16,
    due: Duration,
    is_open_transaction: bool,
}

struct Connection {
    link: Link,
    /// By `opaque`.
    unanswered: Slab<Sent>,
}

pub struct Producer<'a> {
    args: &'a Args,
    connections: Vec<Connection>,
    requests: u64,
    unanswered: usize,
    /// The run's start on the wall clock.
    epoch: Duration,
    key_prefix: u64,
    properties: Vec<u8>,
    /// Of the properties that every message has.
    common_len: usize,
    body: Vec<u8>,
    batch: Vec<u8>,
    pub measured: Measured,
    /// Where each queue ends once it has every acknowledged message.
    pub queue_ends: Vec<u64>,
}

fn unique_key(prefix: u64, number: u64) -> String {
    format!("{prefix:016X}{number:016X}")
}

impl<'a> Producer<'a> {
    /// Its connections get the poller's first tokens.
    pub fn connect(
        args: &'a Args,
        broker: &str,
        poller: &Poller,
        queue_ends: Vec<u64>,
    ) -> anyhow::Result<Self> {
        let connect =
            |token| Ok(Connection { link: Link::connect(broker, poller, token)?, unanswered: Slab::new() });
        let (mut encoded, key_prefix) = (Vec::new(), fastrand::u64(..));
        properties::put(&mut encoded, properties::UNIQ_KEY, unique_key(key_prefix, 0).as_bytes());
        properties::put(&mut encoded, properties::WAIT, b"true");
        if args.kind == Kind::Transactional {
            properties::put(&mut encoded, properties::TRAN_MSG, b"true");
            properties::put(&mut encoded, properties::PGROUP, GROUP);
        }
        Ok(Self {
            args,
            connections: (0..args.connections.into()).map(connect).collect::<anyhow::Result<_>>()?,
            requests: 0,
            unanswered: 0,
            epoch: Duration::ZERO,
            key_prefix,
            common_len: encoded.len(),
            properties: encoded,
            body: Vec::new(),
            batch: Vec::new(),
            measured: Measured::default(),
            queue_ends,
        })
    }

    /// Returns the start of the run, from which all its times count.
    pub fn start_clock(&mut self) -> anyhow::Result<Instant> {
        self.epoch = SystemTime::UNIX_EPOCH.elapsed()?;
        Ok(Instant::now())
    }

    pub fn key_of(&self, number: u64) -> String {
        unique_key(self.key_prefix, number)
    }

    pub fn unanswered(&self) -> usize {
        self.unanswered
    }

    /// In a closed loop: sends until the connection's window is full.
    pub fn fill(
        &mut self,
        token: usize,
        now: Duration,
        ledger: &mut Ledger,
        poller: &Poller,
    ) -> anyhow::Result<()> {
        while self.has_room(token) {
            self.send(token, now, ledger);
        }
        self.flush(token, poller)
    }

    /// In an open loop: sends what is due by `now`. Returns when the next is, unless it waits for a reply.
    pub fn catch_up(
        &mut self,
        rate: u64,
        now: Duration,
        ledger: &mut Ledger,
        poller: &Poller,
    ) -> anyhow::Result<Option<Duration>> {
        let (first, count) = (self.requests as usize, self.connections.len());
        let next_due = loop {
            let due =
                Duration::from_nanos_u128(u128::from(ledger.issued()) * 1_000_000_000 / u128::from(rate));
            let token = self.requests as usize % count;
            if due > now || !self.has_room(token) {
                break Some(due).filter(|&due| due > now);
            }
            self.send(token, due, ledger);
        };
        for request in (first..self.requests as usize).take(count) {
            self.flush(request % count, poller)?;
        }
        Ok(next_due)
    }

    pub fn flush(&mut self, token: usize, poller: &Poller) -> anyhow::Result<()> {
        self.connections[token].link.flush(poller)
    }

    fn has_room(&self, token: usize) -> bool {
        self.connections[token].unanswered.len() < self.args.in_flight.into()
    }

    #[inline]
    fn send(&mut self, token: usize, due: Duration, ledger: &mut Ledger) {
        let (args, connection) = (self.args, &mut self.connections[token]);
        // Offset by the round, so that each connection reaches every queue even when they take turns.
        let queue =
            ((self.requests + self.requests / u64::from(args.queues)) % u64::from(args.queues)) as u16;
        let is_open_transaction = args.kind == Kind::Transactional;
        let opaque = connection.unanswered.insert(Sent {
            first_number: ledger.issued(),
            queue,
            due,
            is_open_transaction,
        }) as i32;
        self.requests += 1;
        self.unanswered += 1;

        let mut due_at_consumer = due;
        if args.kind == Kind::Delayed {
            let deliver_ms = (self.epoch + due + args.delay).as_millis() as u64 + 1;
            due_at_consumer = Duration::from_millis(deliver_ms) - self.epoch;
            self.properties.truncate(self.common_len);
            properties::put(
                &mut self.properties,
                properties::TIMER_DELIVER_MS,
                itoa::Buffer::new().format(deliver_ms).as_bytes(),
            );
        }
        let is_batch = args.batch > 1;
        self.batch.clear();
        for _ in 0..args.batch {
            const_hex::encode_to_slice_upper(ledger.issued().to_be_bytes(), &mut self.properties[KEY_SERIAL])
                .expect("16 digits");
            if is_batch {
                self.body.clear();
                ledger.issue(due, &mut self.body);
                batch::Entry { flag: 0, body: &self.body, properties: &self.properties }
                    .encode(&mut self.batch);
            }
        }
        let fields = ShortKeys(SendMessage {
            producer_group: Some(GROUP),
            topic: &args.topic,
            default_topic: Some(TEMPLATE_TOPIC.as_bytes()),
            default_topic_queues: Some(4),
            queue_id: queue.into(),
            sys_flag: if is_open_transaction { sys_flag::TRANSACTION_PREPARED } else { 0 },
            born_ms: (self.epoch + due).as_millis() as i64,
            properties: Some(&self.properties),
            reconsume_times: Some(0),
            batch: is_batch,
            ..SendMessage::default()
        });
        let out = &mut connection.link.output;
        if is_batch {
            Head::request(args.header.into(), request::SEND_BATCH_MESSAGE, opaque).encode(
                out,
                &fields,
                &self.batch,
            );
        } else {
            Head::request(args.header.into(), request::SEND_MESSAGE_V2, opaque)
                .encode_header(out, "", &fields, args.size);
            ledger.issue(due_at_consumer, out);
        }
    }

    pub fn receive(
        &mut self,
        token: usize,
        now: Duration,
        window: &Range<Duration>,
        ledger: &mut Ledger,
    ) -> anyhow::Result<()> {
        let Connection { link, unanswered } = &mut self.connections[token];
        let messages = u64::from(self.args.batch);
        link.receive(|reply, out| {
            let opaque = reply.head.opaque;
            let sent = unanswered.get_mut(opaque as usize).context("the broker answered a request twice")?;
            if reply.head.code == response::SUCCESS && std::mem::take(&mut sent.is_open_transaction) {
                let half: SendReply<'_> = reply.fields()?;
                let fields = EndTransaction {
                    producer_group: GROUP,
                    queue_offset: Some(half.queue_offset),
                    handle: record::log_offset_in(half.msg_id)
                        .context("the reply's msgId is not an offset id")?,
                    decision: sys_flag::TRANSACTION_COMMIT,
                    from_check: false,
                    msg_id: half.transaction_id,
                };
                Head::request(self.args.header.into(), request::END_TRANSACTION, opaque).encode(
                    out,
                    &fields,
                    &[],
                );
                return Ok(());
            }
            let sent = unanswered.remove(opaque as usize);
            self.unanswered -= 1;
            if reply.head.code != response::SUCCESS {
                ledger.faults.add_refusal("sends", &reply, messages);
                return Ok(());
            }
            let offset = if self.args.kind == Kind::Plain {
                reply.fields::<SendReply<'_>>()?.queue_offset as u64
            } else {
                0
            };
            (0..messages)
                .for_each(|index| ledger.acknowledge(sent.first_number + index, sent.queue, offset + index));
            let end = &mut self.queue_ends[usize::from(sent.queue)];
            *end = (offset + messages).max(*end + messages * u64::from(self.args.kind != Kind::Plain));
            self.measured.record(messages, sent.due, now, window);
            Ok(())
        })
    }
}
