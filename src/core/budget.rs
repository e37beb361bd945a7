//! A core's shares of the memory budget, and what happens when one is spent.
//!
//! | Share | When it is spent |
//! | --- | --- |
//! | Unanswered sends | Senders are not read for up to 500 ms. Then they are, and their sends are refused |
//! | Half-read frames | Large frames take turns to grow. Those fed slowly are closed, and all that wait if none ends for 3 s |
//! | Unsent replies | Connections with any get no more messages, and those that take none are closed |

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use super::input::ReadArena;
use super::{ClientId, Connection, Core};
use crate::server::settings::Settings;

const MODEST_FRAME_BYTES: usize = 256 << 10;
/// By then a stock client has given up on its request.
const MAX_FRAME_WAIT: Duration = Duration::from_secs(3);
const TICK: Duration = Duration::from_millis(100);
/// Without pressure, the connections are looked over once in this many ticks.
const TICKS_PER_SWEEP: u32 = 10;

pub struct Share {
    used: Cell<usize>,
    limit: usize,
}

impl Share {
    fn new(limit: usize) -> Self {
        Self { used: Cell::new(0), limit }
    }

    #[inline]
    pub fn is_spent(&self) -> bool {
        self.used.get() > self.limit
    }

    /// While it is spent: how long a connection may hold part of it without getting on.
    pub fn grace(&self) -> Option<Duration> {
        self.is_spent().then(|| {
            Duration::from_millis(
                if self.used.get() > 2 * self.limit + hypergol_remoting::frame::MAX_FRAME_BYTES {
                    300
                } else {
                    2000
                },
            )
        })
    }

    /// Changes one holder's `part` of the share to `now`.
    #[inline]
    pub fn set(&self, part: &Cell<usize>, now: usize) {
        self.used.update(|used| used + now - part.replace(now));
    }
}

pub struct Budget {
    pub sends: Share,
    pub frames: Share,
    pub replies: Share,
    /// Counted in pulls, not bytes.
    pub pulls: Share,
    pub arena: RefCell<ReadArena>,
    /// Whose frame may grow although that share is spent.
    growth_turn: Cell<Option<ClientId>>,
    /// When a frame last arrived whole on its turn.
    turn_last_served: Cell<Instant>,
    /// Connections that wait for a share, longest first.
    waiting: RefCell<VecDeque<Weak<Connection>>>,
    /// The time of the last tick, which is exact enough for timeouts and costs no clock call.
    now: Cell<Instant>,
}

impl Budget {
    pub fn new(settings: &Settings) -> Self {
        let share = |percent| Share::new(settings.memory_share(percent, settings.cores.len()));
        Self {
            sends: share(10),
            frames: share(4),
            replies: share(5),
            pulls: Share::new(settings.memory_share(4, settings.cores.len()) / 400),
            arena: RefCell::default(),
            growth_turn: Cell::new(None),
            turn_last_served: Cell::new(Instant::now()),
            waiting: RefCell::default(),
            now: Cell::new(Instant::now()),
        }
    }

    #[inline]
    pub fn now(&self) -> Instant {
        self.now.get()
    }

    pub fn has_no_room_for_sends(&self) -> bool {
        self.sends.is_spent() || self.arena.borrow_mut().pins_more_than(self.sends.limit)
    }

    /// The margin takes what has been read already when the share runs out.
    #[inline]
    pub fn is_far_past_sends(&self) -> bool {
        self.sends.used.get() > self.sends.limit + self.sends.limit / 2
    }

    /// Modest frames may go well past the share, so that a few huge ones cannot hold them all up.
    pub fn has_room_for_frame(&self, len: usize) -> bool {
        self.frames.used.get() <= self.frames.limit * if len <= MODEST_FRAME_BYTES { 3 } else { 1 }
    }

    /// One frame may always grow, or frames that have each taken part of the share would wait for ever.
    pub fn take_growth_turn(&self, client: ClientId) -> bool {
        self.growth_turn.update(|holder| holder.or(Some(client)));
        self.growth_turn.get() == Some(client)
    }

    #[inline]
    pub fn end_growth_turn(&self, client: ClientId, is_frame_whole: bool) {
        if self.growth_turn.get() == Some(client) {
            self.growth_turn.set(None);
            if is_frame_whole {
                self.turn_last_served.set(self.now());
            }
            self.wake_some();
        }
    }

    /// Whether a frame that has waited `since` then should give up. In a queue that moves it never does.
    pub fn is_growth_stuck(&self, since: Instant) -> bool {
        self.now() > since.max(self.turn_last_served.get()) + MAX_FRAME_WAIT
    }

    /// How long a frame that holds `held_bytes` may stand still. A network's hiccup should not cost a
    /// connection, unless that frees much for someone who waits, or memory is really running out.
    pub fn frame_grace(&self, held_bytes: usize) -> Option<Duration> {
        let is_in_the_way = held_bytes >= MODEST_FRAME_BYTES && !self.waiting.borrow().is_empty();
        self.frames.grace().filter(|_| is_in_the_way || !self.has_room_for_frame(0))
    }

    pub fn wait(&self, connection: &Rc<Connection>) {
        self.waiting.borrow_mut().push_back(Rc::downgrade(connection));
    }

    /// Lets up to `limit` waiting connections look again, in turn.
    fn wake(&self, limit: usize) {
        let waiting = &mut *self.waiting.borrow_mut();
        waiting
            .drain(..waiting.len().min(limit))
            .filter_map(|waiting| waiting.upgrade())
            .for_each(|connection| connection.resume());
    }

    /// Wakes only so many that it costs little after every commit.
    pub fn wake_some(&self) {
        self.wake(64);
    }
}

impl Core {
    pub(super) async fn keep_house(self: Rc<Self>) {
        let budget = &self.budget;
        for tick in (0..TICKS_PER_SWEEP).cycle() {
            let due = Instant::now() + TICK;
            glommio::timer::sleep(TICK).await;
            budget.now.set(Instant::now());
            self.meters.count_stall(budget.now() - due);
            if tick == 0 || budget.frames.is_spent() || budget.replies.is_spent() {
                self.connections.borrow().values().for_each(|connection| connection.look_over());
            }
            if tick == 0 {
                budget.arena.borrow_mut().release_unused();
            }
            budget.wake(usize::MAX);
        }
    }
}
