//! What can be asked of a shard, and what it answers. All of it may cross cores.

use std::cell::RefCell;
use std::time::Duration;

use bytes::Bytes;
use hypergol_remoting::record::Origin;

use crate::filter::{Filter, TagHash};
use crate::ids::{GroupId, Handle, QueueKey};
use crate::signal::Signal;

/// The most that the records of one send may take in the log. A segment always has room for that.
pub const MAX_APPEND_BYTES: usize = 8 << 20;

/// Names a request to whoever made it. A shard only hands it back.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Ticket {
    pub client: u64,
    pub request: u32,
}

/// Requests take effect in the order in which they reach the shard.
#[derive(Debug)]
pub enum Request {
    /// Answered with [`Outcome::Stored`] once committed.
    Append(Append),
    /// Answered with [`Outcome::Pulled`].
    Pull(Pull),
    /// Answered with [`Outcome::Done`]: once committed if `confirm` is set, and otherwise at once.
    CommitOffset {
        queue: QueueKey,
        group: GroupId,
        offset: u64,
        confirm: bool,
    },
    /// Answered with [`Outcome::Offset`]. A group without an offset gets 0 if the queue is young and
    /// `zero_if_young` is set.
    QueryOffset {
        queue: QueueKey,
        group: Option<GroupId>,
        zero_if_young: bool,
    },
    MinOffset(QueueKey),
    MaxOffset(QueueKey),
    SearchTime {
        queue: QueueKey,
        time_ms: i64,
        boundary: Boundary,
    },
    /// Answered with [`Outcome::Time`].
    EarliestTime(QueueKey),
    /// Drops the parked pulls of the ticket's client. Neither they nor this are answered.
    Forget,
}

#[derive(Debug)]
pub struct Append {
    pub queue: QueueKey,
    pub origin: Origin,
    pub content: Content,
}

#[derive(Debug)]
pub enum Content {
    One {
        flag: i32,
        tag: TagHash,
        body: Bytes,
        properties: Bytes,
    },
    /// The well-formed body of a batch send. Its messages get consecutive offsets.
    Batch(Bytes),
}

#[derive(Debug, Clone, Default)]
pub struct Pull {
    pub queue: QueueKey,
    pub offset: i64,
    pub max_messages: u32,
    pub filter: Filter,
    /// How long to wait for a message if there is none.
    pub wait: Duration,
    /// An offset to commit first.
    pub commit: Option<(GroupId, u64)>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Boundary {
    /// The first offset stored at or after a time, or the queue's end.
    Lower,
    /// The last offset stored at or before a time, or the queue's start.
    Upper,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Outcome {
    Stored(Stored),
    Pulled(Pulled),
    Offset(Option<u64>),
    Time(Option<i64>),
    Done,
    /// Certainly nothing was stored.
    Refused(Refusal),
    /// A write failed, and may or may not have happened. Any reply would be a guess.
    Unknown,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Stored {
    pub queue_offset: u64,
    pub first: Handle,
    /// For a batch, the handles after the first.
    pub rest: Vec<Handle>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Pulled {
    pub status: PullStatus,
    pub next_offset: u64,
    pub min_offset: u64,
    pub max_offset: u64,
    /// Whole records, as slices of the caches.
    pub records: Vec<Bytes>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PullStatus {
    Found,
    /// The offset is the queue's end.
    NothingNew,
    /// There were messages, and the filter admitted none.
    NoMatch,
    OffsetTooSmall,
    OffsetTooLarge,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("the disk is full")]
    DiskFull,
    #[error("the topic has been deleted")]
    TopicGone,
    #[error("the batch would take more than {MAX_APPEND_BYTES} bytes once stored; send smaller ones")]
    TooLarge,
    #[error("the message at offset {0} is damaged on the broker's disk")]
    Damaged(u64),
    #[error("the broker cannot read its disk")]
    Unreadable,
}

#[derive(Debug)]
pub struct Completion {
    pub ticket: Ticket,
    pub outcome: Outcome,
}

/// Where the shards of one core leave their answers.
#[derive(Default)]
pub struct Outbox {
    completions: RefCell<Vec<Completion>>,
    ready: Signal,
}

impl Outbox {
    #[inline]
    pub(crate) fn push(&self, ticket: Ticket, outcome: Outcome) {
        self.completions.borrow_mut().push(Completion { ticket, outcome });
        self.ready.raise();
    }

    pub(crate) fn append(&self, completions: &mut Vec<Completion>) {
        if !completions.is_empty() {
            self.completions.borrow_mut().append(completions);
            self.ready.raise();
        }
    }

    /// Waits for answers, and swaps them for the empty `spare`, so that neither vector is reallocated.
    pub async fn take(&self, spare: &mut Vec<Completion>) {
        assert!(spare.is_empty());
        self.ready.wait().await;
        std::mem::swap(&mut *self.completions.borrow_mut(), spare);
    }
}
