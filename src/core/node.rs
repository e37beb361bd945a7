//! What the threads share: settings and snapshots to read, and mailboxes to post to.

use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use arc_swap::{ArcSwap, ArcSwapOption};
use futures::channel::{mpsc, oneshot};
use hypergol_shards::catalog::SharedCatalog;
use hypergol_shards::{Completion, Request, ShardId, Ticket};

use super::Service;
use crate::access::Users;
use crate::control::{Answer, Asker, Command, Commands, Producers};
use crate::handlers::Push;
use crate::server::settings::Settings;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CoreId(pub usize);

/// Names a connection for the life of the process, and says which core has it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClientId(pub u64);

impl ClientId {
    const SERIAL_BITS: u32 = 48;

    pub fn new(core: CoreId, serial: u64) -> Self {
        Self((core.0 as u64) << Self::SERIAL_BITS | serial)
    }

    #[inline]
    pub fn core(self) -> CoreId {
        CoreId((self.0 >> Self::SERIAL_BITS) as usize)
    }
}

/// Mailboxes need no capacity of their own: a connection stops reading while too much is unanswered.
#[derive(Debug)]
pub enum Mail {
    Connection(TcpStream, Service),
    /// All that one socket read produced for one shard.
    Requests(ShardId, Vec<(Ticket, Request)>),
    Completions(Vec<Completion>),
    Push(ClientId, Push),
    /// Has idle shards take the latest catalog, which busy ones do anyway.
    CatalogNarrowed,
    /// Read no more requests, answer those in flight, and report.
    Drain,
    /// Checkpoint and end.
    Stop,
}

pub type Inbox = mpsc::UnboundedReceiver<Mail>;

pub struct Node {
    pub settings: Settings,
    pub catalog: SharedCatalog,
    pub producers: ArcSwap<Producers>,
    /// `None` without access control.
    pub users: ArcSwapOption<Users>,
    pub connection_count: AtomicUsize,
    mailboxes: Vec<mpsc::UnboundedSender<Mail>>,
    control: mpsc::UnboundedSender<(Command, Asker)>,
}

impl Node {
    pub fn new(settings: Settings, catalog: SharedCatalog) -> (Arc<Self>, Vec<Inbox>, Commands) {
        let (mailboxes, inboxes) = settings.cores.iter().map(|_| mpsc::unbounded()).unzip();
        let (control, commands) = mpsc::unbounded();
        (
            Arc::new(Self {
                settings,
                catalog,
                producers: ArcSwap::default(),
                users: ArcSwapOption::empty(),
                connection_count: AtomicUsize::new(0),
                mailboxes,
                control,
            }),
            inboxes,
            commands,
        )
    }

    pub fn core_count(&self) -> usize {
        self.mailboxes.len()
    }

    /// With fewer cores than shards, each core runs several.
    pub fn core_of(&self, shard: ShardId) -> CoreId {
        CoreId(usize::from(shard.0) % self.core_count())
    }

    pub fn post(&self, core: CoreId, mail: Mail) {
        // A mailbox closes only when the process is ending.
        let _ = self.mailboxes[core.0].unbounded_send(mail);
    }

    pub fn post_to_all(&self, mail: impl Fn() -> Mail) {
        (0..self.core_count()).for_each(|core| self.post(CoreId(core), mail()));
    }

    /// Queues a command. It is carried out whether or not the answer is awaited.
    pub fn ask_control(&self, command: Command) -> oneshot::Receiver<Answer> {
        let (answer, answered) = oneshot::channel();
        let _ = self.control.unbounded_send((command, Asker::Task(answer)));
        answered
    }

    /// Queues a command, whose end completes `ticket`.
    pub fn ask_control_for(&self, ticket: Ticket, command: Command) {
        let _ = self.control.unbounded_send((command, Asker::Request(ticket)));
    }
}
