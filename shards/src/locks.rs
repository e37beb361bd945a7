//! The locks by which orderly consumers keep a queue to themselves.

use std::sync::Arc;
use std::time::Duration;

use crate::IdMap;
use crate::ids::GroupQueue;
use crate::journal::Row;

/// Clients renew every 20 s, and stop trusting their lock after 30 s.
pub const LOCK_LIFETIME: Duration = Duration::from_secs(60);

#[derive(Debug)]
struct Lock {
    /// A client's id, not its connection: a lock outlives a reconnect.
    owner: Arc<str>,
    renewed: Duration,
}

#[derive(Debug, Default)]
pub struct Locks(IdMap<GroupQueue, Lock>);

impl Locks {
    /// Takes or renews a lock, unless another client holds it.
    pub fn acquire(&mut self, key: GroupQueue, owner: &Arc<str>, now: Duration) -> bool {
        let is_free =
            self.0.get(&key).is_none_or(|lock| lock.owner == *owner || now >= lock.renewed + LOCK_LIFETIME);
        if is_free {
            self.0.insert(key, Lock { owner: Arc::clone(owner), renewed: now });
        }
        is_free
    }

    pub fn release(&mut self, key: GroupQueue, owner: &str) -> bool {
        self.0.get(&key).is_some_and(|lock| *lock.owner == *owner) && self.0.remove(&key).is_some()
    }

    pub fn keys(&self) -> impl Iterator<Item = GroupQueue> {
        self.0.keys().copied()
    }

    pub fn row(&self, key: GroupQueue) -> Row<'_> {
        Row::Lock { key, owner: self.0.get(&key).map_or("", |lock| &lock.owner) }
    }

    pub fn replay(&mut self, key: GroupQueue, owner: &str) {
        self.0.remove(&key);
        self.0.extend(
            (!owner.is_empty()).then(|| (key, Lock { owner: owner.into(), renewed: Duration::ZERO })),
        );
    }

    /// For the end of recovery, since the log does not say when a lock was last renewed.
    pub fn renew_all(&mut self, now: Duration) {
        self.0.values_mut().for_each(|lock| lock.renewed = now);
    }

    pub fn retain(&mut self, now: Duration, is_live: impl Fn(GroupQueue) -> bool) {
        self.0.retain(|&key, lock| now < lock.renewed + LOCK_LIFETIME && is_live(key));
    }
}
