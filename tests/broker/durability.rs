//! Stops, kills and changes in the number of cores, under load.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};

use hypergol_remoting::client::ClientError;
use tempfile::TempDir;

use crate::support::*;

const QUEUES: i32 = 4;

/// What the broker has promised so far.
#[derive(Default)]
struct Promises {
    /// The body and id at each queue and offset.
    messages: BTreeMap<(i32, u64), (Vec<u8>, String)>,
    offsets: BTreeMap<i32, i64>,
}

impl Promises {
    /// Keeps 64 sends in flight, with a commit now and then, until the connection ends.
    fn collect(&mut self, mut client: Client, acknowledged: &AtomicUsize) -> Result<(), ClientError> {
        let (mut rng, mut sends, mut commits) =
            (fastrand::Rng::with_seed(self.messages.len() as u64), HashMap::new(), HashMap::new());
        let mut can_send = true;
        loop {
            while can_send && sends.len() < 64 {
                let (queue_id, len) = (rng.i32(0..QUEUES), rng.usize(1..2000));
                let body: Vec<u8> = rng.u64(..).to_be_bytes().into_iter().cycle().take(len).collect();
                match client.start(request::SEND_MESSAGE, &message("orders", queue_id, ""), &body) {
                    Ok(opaque) => drop(sends.insert(opaque, (queue_id, body))),
                    Err(_) => can_send = false,
                }
            }
            let reply = client.receive()?;
            let (opaque, reply) = (reply.head.opaque, Reply::from(reply).ok());
            let Some((queue_id, body)) = sends.remove(&opaque) else {
                self.offsets.extend([commits.remove(&opaque).unwrap()]);
                continue;
            };
            let offset = reply.number("queueOffset");
            assert!(
                self.messages
                    .insert((queue_id, offset as u64), (body, reply.fields["msgId"].clone()))
                    .is_none()
            );
            acknowledged.fetch_add(1, Ordering::Relaxed);
            let fields = UpdateConsumerOffset { group: "readers", topic: "orders", queue_id, offset };
            if offset % 50 == 0
                && let Ok(opaque) = client.start(request::UPDATE_CONSUMER_OFFSET, &fields, &[])
            {
                commits.insert(opaque, (queue_id, offset));
            }
        }
    }

    fn load_and_end(&mut self, broker: Broker, end: fn(Broker) -> TempDir) -> TempDir {
        let (mut client, acknowledged) = (broker.with_topic("orders", QUEUES as u16), AtomicUsize::new(0));
        client.pull(pull("orders", 0, 0));
        std::thread::scope(|scope| {
            scope.spawn(|| self.collect(client, &acknowledged).unwrap_err());
            eventually("the load is under way", || acknowledged.load(Ordering::Relaxed) > 5000);
            end(broker)
        })
    }

    /// Returns how many messages the broker has.
    fn check(&self, broker: &Broker) -> usize {
        let mut client = broker.client();
        let queues: Vec<_> = (0..QUEUES).map(|queue_id| client.read_queue("orders", queue_id)).collect();
        for (&(queue_id, offset), (body, id)) in &self.messages {
            let found = &queues[queue_id as usize][offset as usize];
            assert!(
                found.offset == offset && found.body == *body && found.offset_id == *id,
                "queue {queue_id}, offset {offset}"
            );
        }
        assert_eq!(self.offsets.len(), QUEUES as usize);
        for (&queue_id, &offset) in &self.offsets {
            assert!(client.committed("readers", "orders", queue_id) >= Some(offset));
        }
        queues.iter().map(Vec::len).sum()
    }
}

fn survives_kills(flush: &str) {
    let (mut promises, mut broker) = (Promises::default(), Broker::start_in(scratch(), &["--flush", flush]));
    for _ in 0..4 {
        broker = Broker::start_in(promises.load_and_end(broker, Broker::kill), &["--flush", flush]);
        promises.check(&broker);
    }
}

#[test]
fn sync_flush_keeps_acknowledged_messages_and_offsets_through_kill_9() {
    survives_kills("sync");
}

#[test]
fn async_flush_keeps_acknowledged_messages_and_offsets_through_kill_9() {
    survives_kills("async");
}

#[test]
fn a_folder_moves_between_one_core_and_two() {
    for counts in [[2, 1, 2], [1, 2, 1]] {
        let start = |data, count| Broker::start_in(data, &["--cores", &cores(count)]);
        let (mut promises, mut broker) = (Promises::default(), start(scratch(), counts[0]));
        for count in &counts[1..] {
            broker = start(promises.load_and_end(broker, Broker::kill), *count);
            promises.check(&broker);
            assert_eq!(banner_value(&broker.banner, "shards"), "2");
        }
    }
}

#[test]
fn sigterm_answers_every_request_that_it_has_taken() {
    let (mut promises, broker) = (Promises::default(), Broker::start());
    let mut poller = broker.with_topic("quiet", 1);
    poller.start(request::PULL_MESSAGE, &PullMessage::long_poll("readers", "quiet", 0, 0), &[]).unwrap();
    poller.max_offset("quiet", 0).unwrap();
    let data = promises.load_and_end(broker, Broker::stop);
    assert_eq!(poller.receive().unwrap().head.code, response::PULL_NOT_FOUND);
    assert_eq!(promises.check(&Broker::start_in(data, &[])), promises.messages.len());
}
