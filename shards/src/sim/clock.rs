//! A pretend clock. Time passes only when every task waits.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures::channel::oneshot;

use crate::host::{Clock, Now};

const WALL_START_MS: i64 = 1_800_000_000_000;

#[derive(Default)]
struct Inner {
    now: Cell<Duration>,
    wall_skew_ms: Cell<i64>,
    sleepers: RefCell<BTreeMap<Duration, Vec<oneshot::Sender<()>>>>,
}

#[derive(Clone, Default)]
pub struct SimClock(Rc<Inner>);

impl SimClock {
    /// Moves to the next sleeper's time and wakes it, or to `limit` if that comes first and returns false.
    pub fn advance(&self, limit: Duration) -> bool {
        let due = self
            .0
            .sleepers
            .borrow_mut()
            .first_entry()
            .filter(|first| *first.key() <= limit)
            .map(|first| first.remove_entry());
        self.0.now.set(self.0.now.get().max(due.as_ref().map_or(limit, |&(at, _)| at)));
        due.is_some()
    }

    pub fn jump_wall(&self, by_ms: i64) {
        self.0.wall_skew_ms.update(|skew| skew + by_ms);
    }
}

impl Clock for SimClock {
    fn now(&self) -> Now {
        let steady = self.0.now.get();
        Now { wall_ms: WALL_START_MS + self.0.wall_skew_ms.get() + steady.as_millis() as i64, steady }
    }

    async fn sleep_until(&self, steady: Duration) {
        let (sleeper, woken) = oneshot::channel();
        self.0.sleepers.borrow_mut().entry(steady).or_default().push(sleeper);
        // Dropping the sender is what wakes us.
        let _ = woken.await;
    }
}
