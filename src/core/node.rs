//! What the threads share: settings and snapshots to read, and mailboxes to post to.

use std::net::TcpStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use arc_swap::{ArcSwap, ArcSwapOption};
use futures::channel::{mpsc, oneshot};
use hypergol_shards::catalog::SharedCatalog;
use hypergol_shards::{Completion, Outcome, Request, ShardId, Ticket};

use super::{CoreReading, Service};
use crate::access::Users;
use crate::admin::{Job, Jobs, Served};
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

    /// Stands for the admin thread.
    pub fn admin(core: CoreId) -> Self {
        Self::new(core, (1 << Self::SERIAL_BITS) - 1)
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
    /// From the admin thread, as is the next.
    Ask(ShardId, Box<Request>, oneshot::Sender<Outcome>),
    ReadMeters(oneshot::Sender<CoreReading>),
    /// Has idle shards take the latest catalog, which busy ones do anyway.
    CatalogChanged,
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
    /// Our name server's routes show no writable queue. As in Java, a restart ends that.
    pub is_write_perm_wiped: AtomicBool,
    pub is_stopping: AtomicBool,
    mailboxes: Vec<mpsc::UnboundedSender<Mail>>,
    control: mpsc::UnboundedSender<(Command, Asker)>,
    admin: mpsc::UnboundedSender<(Job, oneshot::Sender<Served>)>,
}

impl Node {
    pub fn new(settings: Settings, catalog: SharedCatalog) -> (Arc<Self>, Vec<Inbox>, Commands, Jobs) {
        let (mailboxes, inboxes) = settings.cores.iter().map(|_| mpsc::unbounded()).unzip();
        let ((control, commands), (admin, jobs)) = (mpsc::unbounded(), mpsc::unbounded());
        (
            Arc::new(Self {
                settings,
                catalog,
                producers: ArcSwap::default(),
                users: ArcSwapOption::empty(),
                connection_count: AtomicUsize::new(0),
                is_write_perm_wiped: AtomicBool::new(false),
                is_stopping: AtomicBool::new(false),
                mailboxes,
                control,
                admin,
            }),
            inboxes,
            commands,
            jobs,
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

    pub fn mailbox_depth(&self, core: CoreId) -> usize {
        self.mailboxes[core.0].len()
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

    pub fn ask_admin(&self, job: Job) -> oneshot::Receiver<Served> {
        let (answer, answered) = oneshot::channel();
        let _ = self.admin.unbounded_send((job, answer));
        answered
    }

    /// Queues a command, whose end completes `ticket`.
    pub fn ask_control_for(&self, ticket: Ticket, command: Command) {
        let _ = self.control.unbounded_send((command, Asker::Request(ticket)));
    }
}
