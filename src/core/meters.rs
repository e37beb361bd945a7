//! What a core counts besides its shards. It reads the clock once for a whole read or commit, not for each request.

use std::cell::{Cell, RefCell};
use std::time::{Duration, Instant};

use foldhash::HashMap;
use hypergol_shards::meters::Times;
use hypergol_shards::{GroupId, TopicId};
use rustix::time::{ClockId, clock_gettime};

/// A client chooses its request codes, so past this many kinds the further ones count as code -1.
const MAX_CALL_KINDS: usize = 256;

/// Microseconds that wrap round, which does for differences of under an hour.
#[derive(Debug, Clone, Copy, Default)]
pub struct Moment(u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallKind {
    pub request: i32,
    pub response: i32,
    pub is_oneway: bool,
    pub is_long_poll: bool,
}

#[derive(Debug, Clone, Copy, Default)]
pub struct Returns {
    /// With the dead ones.
    pub all: u64,
    pub dead: u64,
}

#[derive(Debug, Default)]
pub struct CoreReading {
    /// From reading a request to having its reply.
    pub calls: Vec<(CallKind, Times)>,
    /// How late the core's regular timer was.
    pub stalls: Times,
    pub cpu: Duration,
    /// What consumers have sent back, and only since the last reading.
    pub returns: HashMap<(GroupId, TopicId), Returns>,
}

pub struct Meters {
    start: Instant,
    now: Cell<Moment>,
    /// The kind that came last is first, so a run of sends finds its own at once.
    counts: RefCell<CoreReading>,
}

impl Default for Meters {
    fn default() -> Self {
        Self { start: Instant::now(), now: Cell::default(), counts: RefCell::default() }
    }
}

impl Meters {
    pub fn read_clock(&self) -> Moment {
        self.now.set(Moment(self.start.elapsed().as_micros() as u32));
        self.now.get()
    }

    #[inline]
    pub fn count_call(&self, kind: CallKind, since: Moment) {
        let calls = &mut self.counts.borrow_mut().calls;
        if calls.first().is_none_or(|(first, _)| *first != kind) {
            bring_to_front(calls, kind);
        }
        calls[0].1.record(self.now.get().0.wrapping_sub(since.0).into());
    }

    pub fn count_return(&self, group: GroupId, topic: TopicId, is_dead: bool) {
        let counts = &mut *self.counts.borrow_mut();
        let returns = counts.returns.entry((group, topic)).or_default();
        (returns.all, returns.dead) = (returns.all + 1, returns.dead + u64::from(is_dead));
    }

    pub(super) fn count_stall(&self, late: Duration) {
        self.counts.borrow_mut().stalls.record(late.as_micros() as u64);
    }

    pub(super) fn read(&self) -> CoreReading {
        let counts = &mut *self.counts.borrow_mut();
        let cpu = clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default();
        CoreReading {
            calls: counts.calls.clone(),
            stalls: counts.stalls,
            cpu,
            returns: std::mem::take(&mut counts.returns),
        }
    }
}

fn bring_to_front(calls: &mut Vec<(CallKind, Times)>, kind: CallKind) {
    match calls.iter().position(|(known, _)| *known == kind) {
        Some(at) => calls.swap(0, at),
        None if calls.len() >= MAX_CALL_KINDS && is_made_up(kind.request) => {
            bring_to_front(calls, CallKind { request: -1, ..kind })
        }
        None => calls.insert(0, (kind, Times::default())),
    }
}

fn is_made_up(request: i32) -> bool {
    request != -1 && hypergol_remoting::code::request::name(request).is_none()
}
