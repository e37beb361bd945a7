//! Which of Java's delayed messages, timers and transactions are still to be delivered.
//!
//! Java keeps each in a topic of its own, and saves how far it has come only now and then. So the log itself is
//! the evidence: whatever ends one of them lies after it.

use anyhow::{Context, bail};
use foldhash::{HashMap, HashSet};
use hypergol_remoting::fields::parse_integer;
use hypergol_remoting::properties::{self, get};
use hypergol_remoting::record::{Record, sys_flag};
use hypergol_shards::{NEVER, Sort};

use xxhash_rust::xxh3::xxh3_128;

use super::JavaStore;
use crate::names::EXHAUSTED_TOPIC;

const LEVELS: &str = "SCHEDULE_TOPIC_XXXX";
const TIMERS: &str = "rmq_sys_wheel_timer";
const HALVES: &str = "RMQ_SYS_TRANS_HALF_TOPIC";
/// Each of its messages lists the offsets of halves that are settled.
const SETTLEMENTS: &str = "RMQ_SYS_TRANS_OP_HALF_TOPIC";
const HALVES_IN_ROCKSDB: &str = "RMQ_SYS_ROCKSDB_TRANS_HALF_TOPIC";
const CHECKER_GROUP: &str = "CID_RMQ_SYS_TRANS";
/// The wheel rounds a time down to its slot, and fires when the slot has passed.
const SLOT_MS: i64 = 1000;
/// The checker may copy a half once more after it is settled. This many later ones, it has long stopped.
const REMEMBERED_SETTLEMENTS: usize = 1 << 19;

/// A hash of what all of Java's copies of one message have in common.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
struct Identity(u128);

impl Identity {
    fn of(record: &Record<'_>, topic: &[u8], sort: Sort) -> Self {
        let (slot, retries) = match sort {
            Sort::Timer => (text(record, properties::TIMER_OUT_MS), record.origin.reconsume_times),
            Sort::Half => (&[][..], 0),
        };
        let (born_ms, body_crc) = (record.origin.born_ms.to_be_bytes(), record.body_crc.to_be_bytes());
        Self::from_parts(&[
            topic,
            text(record, properties::UNIQ_KEY),
            slot,
            &born_ms,
            &body_crc,
            &retries.to_be_bytes(),
        ])
    }

    /// All that a recall knows of its timer.
    fn for_recall(record: &Record<'_>, unique_key: &[u8]) -> Self {
        Self::from_parts(&[
            text(record, properties::REAL_TOPIC),
            unique_key,
            text(record, properties::TIMER_OUT_MS),
        ])
    }

    fn from_parts(parts: &[&[u8]]) -> Self {
        Self(xxh3_128(&parts.join(&properties::VALUE_END)))
    }
}

fn text<'a>(record: &Record<'a>, name: &[u8]) -> &'a [u8] {
    get(record.properties, name).unwrap_or_default()
}

#[derive(Default)]
struct Half {
    /// Of its latest copy.
    position: u64,
    /// Of every copy.
    offsets: Vec<u64>,
    is_given_up: bool,
}

/// A message as it will be delivered, with its real topic and queue.
pub struct Waiting<'a> {
    pub record: Record<'a>,
    pub sort: Sort,
    pub due_ms: i64,
}

#[derive(Default)]
pub struct Pending {
    /// Their positions: several, if a producer has sent the same twice.
    timers: HashMap<Identity, Vec<u64>>,
    recalled: HashSet<Identity>,
    halves: HashMap<Identity, Half>,
    half_at: HashMap<u64, Identity>,
    /// The newer generation is first.
    settled: [HashSet<Identity>; 2],
}

impl Pending {
    /// Call it for every record of the log, in order.
    #[inline]
    pub fn observe(&mut self, record: &Record<'_>) -> anyhow::Result<()> {
        let is = |topic: &str| record.topic == topic.as_bytes();
        let destined = |sort| Identity::of(record, text(record, properties::REAL_TOPIC), sort);
        if is(LEVELS) || is(TIMERS) {
            self.add_timer(destined(Sort::Timer), record);
        } else if is(HALVES) {
            self.add_half(destined(Sort::Half), record);
        } else if is(SETTLEMENTS) {
            for offset in record.body.split(|&byte| byte == b',').filter_map(parse_integer::<u64>) {
                self.half_at.get(&offset).copied().into_iter().for_each(|identity| self.settle(identity));
            }
        } else if is(EXHAUSTED_TOPIC) {
            self.halves.entry(destined(Sort::Half)).and_modify(|half| half.is_given_up = true);
        } else if is(HALVES_IN_ROCKSDB) {
            bail!("the store keeps its transactions in RocksDB, which cannot be read");
        } else {
            if record.origin.sys_flag & sys_flag::TRANSACTION_MASK == sys_flag::TRANSACTION_COMMIT
                && record.origin.reconsume_times == 0
            {
                self.settle(Identity::of(record, record.topic, Sort::Half));
            }
            if !self.timers.is_empty() && get(record.properties, properties::REAL_TOPIC).is_some() {
                self.end_timer(Identity::of(record, record.topic, Sort::Timer));
            }
        }
        Ok(())
    }

    fn add_timer(&mut self, identity: Identity, record: &Record<'_>) {
        if let Some(key) = get(record.properties, b"TIMER_DEL_UNIQKEY") {
            // Some versions put the topic before the key.
            let key = key
                .strip_prefix(text(record, properties::REAL_TOPIC))
                .and_then(|rest| rest.strip_prefix(b"+"))
                .unwrap_or(key);
            self.recalled.insert(Identity::for_recall(record, key));
            return;
        }
        // The wheel stores a far timer anew every two days.
        if record.topic == TIMERS.as_bytes() && get(record.properties, b"TIMER_ROLL_TIMES").is_some() {
            self.end_timer(identity);
        }
        self.timers.entry(identity).or_default().push(record.log_offset);
    }

    fn end_timer(&mut self, identity: Identity) {
        if let Some(mut twins) = self.timers.remove(&identity).filter(|twins| twins.len() > 1) {
            twins.remove(0);
            self.timers.insert(identity, twins);
        }
    }

    fn add_half(&mut self, identity: Identity, record: &Record<'_>) {
        if self.settled.iter().any(|settled| settled.contains(&identity)) {
            return self.settle(identity);
        }
        let half = self.halves.entry(identity).or_default();
        (half.position, half.is_given_up) = (record.log_offset, false);
        half.offsets.push(record.queue_offset);
        self.half_at.insert(record.queue_offset, identity);
    }

    fn settle(&mut self, identity: Identity) {
        for offset in self.halves.remove(&identity).into_iter().flat_map(|half| half.offsets) {
            self.half_at.remove(&offset);
        }
        if self.settled[0].len() >= REMEMBERED_SETTLEMENTS {
            self.settled = [HashSet::default(), std::mem::take(&mut self.settled[0])];
        }
        self.settled[0].insert(identity);
    }

    /// In the order in which they were stored. What Java has noted as done counts as done, evidence or not.
    pub fn finish<'a>(
        self,
        store: &JavaStore,
        record_at: impl Fn(u64) -> anyhow::Result<Record<'a>>,
        now_ms: i64,
    ) -> anyhow::Result<Vec<Waiting<'a>>> {
        let (mut found, mut timers) = (Vec::new(), self.timers.into_values().flatten().collect::<Vec<_>>());
        timers.sort_unstable();
        for position in timers {
            let record = &record_at(position)?;
            let due_ms = if record.topic == LEVELS.as_bytes() {
                level_due_ms(store, record)?
            } else {
                let (slot_ms, (read_ms, read_offset)) =
                    (parse_integer(text(record, properties::TIMER_OUT_MS)).unwrap_or(0), store.timers_done);
                let is_done = slot_ms < read_ms && record.queue_offset < read_offset;
                (!is_done
                    && !self
                        .recalled
                        .contains(&Identity::for_recall(record, text(record, properties::UNIQ_KEY))))
                .then_some(slot_ms + SLOT_MS)
            };
            found.extend(due_ms.map(|due_ms| (*record, Sort::Timer, due_ms)));
        }
        let checked = store
            .offsets
            .get(&(HALVES.into(), CHECKER_GROUP.into()))
            .and_then(|queues| queues.get(&0))
            .copied();
        for Half { position, is_given_up, .. } in self.halves.into_values() {
            let latest = record_at(position)?;
            let immunity = get(latest.properties, properties::CHECK_IMMUNITY_TIME_IN_SECONDS)
                .and_then(parse_integer::<u32>);
            let due_ms =
                latest.origin.born_ms.saturating_add(i64::from(immunity.unwrap_or(0)) * 1000).max(now_ms);
            if is_given_up || latest.queue_offset as i64 >= checked.unwrap_or(0) {
                found.push((latest, Sort::Half, if is_given_up { NEVER } else { due_ms }));
            }
        }
        found.sort_unstable_by_key(|(record, ..)| record.log_offset);
        let waiting = found.into_iter().filter_map(|(record, sort, due_ms)| {
            let topic = get(record.properties, properties::REAL_TOPIC)?;
            let queue_id = parse_integer(get(record.properties, properties::REAL_QID)?)?;
            Some(Waiting { record: Record { topic, queue_id, ..record }, sort, due_ms })
        });
        Ok(waiting.collect())
    }
}

/// `None` if it has been delivered. The queue has the time, so the broker's table of levels is not needed.
fn level_due_ms(store: &JavaStore, record: &Record<'_>) -> anyhow::Result<Option<i64>> {
    if store.delay_offsets.get(&(record.queue_id + 1)).is_some_and(|&next| record.queue_offset < next) {
        return Ok(None);
    }
    let queue = store.queues.get(LEVELS).and_then(|queues| queues.get(&(record.queue_id as u16)));
    let due_ms = queue
        .and_then(|queue| queue.entry(record.queue_offset).ok())
        .map(|entry| entry.code)
        .filter(|&due_ms| due_ms >= record.store_ms);
    due_ms.map(Some).with_context(|| {
        format!("the consume queue has no due time for the delayed message at position {}", record.log_offset)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn waiting(log: &[(&'static str, u64, &'static str, &'static str)]) -> Vec<(u64, i64)> {
        let (mut pending, mut records) = (Pending::default(), Vec::new());
        for (position, &(topic, queue_offset, text, body)) in (0..).zip(log) {
            let properties = format!("REAL_TOPIC=t;REAL_QID=0;{text}")
                .replace('=', "\x01")
                .replace(';', "\x02")
                .leak()
                .as_bytes();
            let record = Record {
                topic: topic.as_bytes(),
                queue_offset,
                log_offset: position,
                properties,
                body: body.as_bytes(),
                ..Record::default()
            };
            pending.observe(&record).unwrap();
            records.push(record);
        }
        pending
            .finish(&JavaStore::default(), |position| Ok(records[position as usize]), 5)
            .unwrap()
            .iter()
            .map(|waiting| (waiting.record.log_offset, waiting.due_ms))
            .collect()
    }

    #[test]
    fn a_rolled_timer_waits_once_and_a_fired_or_recalled_one_not_at_all() {
        let log = [
            (TIMERS, 0, "UNIQ_KEY=rolled;TIMER_OUT_MS=7000", ""),
            (TIMERS, 1, "UNIQ_KEY=fired;TIMER_OUT_MS=2000", ""),
            (TIMERS, 2, "UNIQ_KEY=fired;TIMER_OUT_MS=9000", ""),
            (TIMERS, 3, "UNIQ_KEY=recalled;TIMER_OUT_MS=8000", ""),
            (TIMERS, 4, "TIMER_DEL_UNIQKEY=t+recalled;TIMER_OUT_MS=8000", ""),
            ("t", 0, "UNIQ_KEY=fired;TIMER_OUT_MS=2000", ""),
            (TIMERS, 5, "UNIQ_KEY=rolled;TIMER_OUT_MS=7000;TIMER_ROLL_TIMES=1", ""),
        ];
        assert_eq!(waiting(&log), [(2, 10_000), (6, 8000)]);
    }

    #[test]
    fn a_half_is_settled_through_any_of_its_copies_and_stays_so() {
        let log = [
            (HALVES, 0, "UNIQ_KEY=settled", ""),
            (HALVES, 1, "UNIQ_KEY=open", ""),
            (HALVES, 2, "UNIQ_KEY=stuck", ""),
            (HALVES, 3, "UNIQ_KEY=settled", ""),
            (SETTLEMENTS, 0, "", "0,"),
            (HALVES, 4, "UNIQ_KEY=settled", ""),
            (HALVES, 5, "UNIQ_KEY=open", ""),
            (EXHAUSTED_TOPIC, 0, "UNIQ_KEY=stuck", ""),
        ];
        assert_eq!(waiting(&log), [(2, NEVER), (6, 5)]);
    }
}
