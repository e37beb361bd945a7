//! The sending side. Its requests carry the fields and properties that the Java client's do.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use hypergol_remoting::code::{request, response};
use hypergol_remoting::fields::ShortKeys;
use hypergol_remoting::headers::{SendMessage, SendReply, TEMPLATE_TOPIC};
use hypergol_remoting::{Head, batch, properties};
use slab::Slab;

use crate::args::Args;
use crate::ledger::Ledger;
use crate::link::{Link, Poller};
use crate::report::Measured;

/// Where the second half of the unique key is, in the properties below.
const KEY_SERIAL: Range<usize> = 25..41;

struct Sent {
    first_number: u64,
    queue: u16,
    due: Duration,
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
    start_ms: i64,
    properties: Vec<u8>,
    body: Vec<u8>,
    batch: Vec<u8>,
    pub measured: Measured,
    /// For each queue, one past the highest offset acknowledged.
    pub queue_ends: Vec<u64>,
}

impl<'a> Producer<'a> {
    /// Its connections get the poller's first tokens.
    pub fn connect(args: &'a Args, broker: &str, poller: &Poller) -> anyhow::Result<Self> {
        let connect =
            |token| Ok(Connection { link: Link::connect(broker, poller, token)?, unanswered: Slab::new() });
        let mut encoded = Vec::new();
        properties::put(
            &mut encoded,
            properties::UNIQ_KEY,
            format!("{:032X}", fastrand::u128(..)).as_bytes(),
        );
        properties::put(&mut encoded, properties::WAIT, b"true");
        Ok(Self {
            args,
            connections: (0..args.connections.into()).map(connect).collect::<anyhow::Result<_>>()?,
            requests: 0,
            unanswered: 0,
            start_ms: SystemTime::UNIX_EPOCH.elapsed()?.as_millis() as i64,
            properties: encoded,
            body: Vec::new(),
            batch: Vec::new(),
            measured: Measured::default(),
            queue_ends: vec![0; args.queues.into()],
        })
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
        let opaque = connection.unanswered.insert(Sent { first_number: ledger.issued(), queue, due }) as i32;
        self.requests += 1;
        self.unanswered += 1;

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
            producer_group: Some(b"hypergol-bench"),
            topic: &args.topic,
            default_topic: Some(TEMPLATE_TOPIC.as_bytes()),
            default_topic_queues: Some(4),
            queue_id: queue.into(),
            born_ms: self.start_ms + due.as_millis() as i64,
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
            ledger.issue(due, out);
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
        link.receive(|reply, _| {
            let sent = unanswered
                .try_remove(reply.head.opaque as usize)
                .context("the broker answered a request twice")?;
            self.unanswered -= 1;
            if reply.head.code != response::SUCCESS {
                ledger.faults.add_refusal("sends", &reply, messages);
                return Ok(());
            }
            let offset = reply.fields::<SendReply<'_>>()?.queue_offset as u64;
            (0..messages)
                .for_each(|index| ledger.acknowledge(sent.first_number + index, sent.queue, offset + index));
            let end = &mut self.queue_ends[usize::from(sent.queue)];
            *end = (offset + messages).max(*end);
            self.measured.record(messages, sent.due, now, window);
            Ok(())
        })
    }
}
