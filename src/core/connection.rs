//! A client's connection: one task that reads requests. Replies are written by whoever completes them.

use std::cell::{Cell, RefCell};
use std::io::{self, Read};
use std::net::{IpAddr, Shutdown, SocketAddr, TcpStream};
use std::rc::Rc;

use bytes::{Buf, Bytes};
use glommio::io::PollableFd;
use hypergol_remoting::FrameError;
use hypergol_remoting::record::Host;
use hypergol_shards::{Outcome, Request, ShardId, Signal, Ticket};
use slab::Slab;

use super::input::Input;
use super::{ClientId, Core, Output};
use crate::control::Command;
use crate::handlers::{self, Awaited, Session};
use crate::server::settings::Settings;

/// While this much waits for the peer to take it, we read no requests and add no more messages to it.
const MAX_UNSENT_BYTES: usize = 8 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Service {
    Broker,
    NameServer,
}

enum End {
    Closed,
    Garbled(FrameError),
}

pub struct Connection {
    pub id: ClientId,
    pub service: Service,
    pub peer: SocketAddr,
    pub local_ip: IpAddr,
    pub born_host: Host,
    pub store_host: Host,
    pub session: RefCell<Session>,
    pub output: RefCell<Output>,
    socket: PollableFd<TcpStream>,
    /// The requests that are with a shard, by [`Ticket::request`].
    awaited: RefCell<Slab<Awaited>>,
    awaited_pulls: Cell<usize>,
    /// This connection's part of [`Core::unanswered_bytes`].
    unanswered_bytes: Cell<usize>,
    /// A task waits for the socket to take more.
    blocked: Cell<bool>,
    /// Raised when requests have been answered or bytes written.
    progress: Signal,
}

impl Connection {
    pub(super) fn new(
        id: ClientId,
        socket: TcpStream,
        service: Service,
        settings: &Settings,
    ) -> io::Result<Rc<Self>> {
        socket.set_nonblocking(true)?;
        socket.set_nodelay(true)?;
        let (peer, local_ip) = (socket.peer_addr()?, socket.local_addr()?.ip());
        Ok(Rc::new(Self {
            id,
            service,
            peer,
            local_ip,
            born_host: peer.into(),
            store_host: settings.store_host(local_ip),
            session: RefCell::default(),
            output: RefCell::default(),
            socket: PollableFd::new(socket)?,
            awaited: RefCell::default(),
            awaited_pulls: Cell::new(0),
            unanswered_bytes: Cell::new(0),
            blocked: Cell::new(false),
            progress: Signal::default(),
        }))
    }

    pub(super) async fn serve(self: Rc<Self>, core: Rc<Core>) {
        if let End::Garbled(error) = self.read_requests(&core).await {
            tracing::warn!("closing the connection from {}: {error}", self.peer);
        }
        if self.session.borrow().has_joined {
            drop(core.node.ask_control(Command::Disconnected(self.id)));
        }
        // A peer that has only shut its own side still gets its replies, except to long polls.
        let abandoned_pulls = || if core.draining.get() { 0 } else { self.awaited_pulls.get() };
        while self.awaited.borrow().len() > abandoned_pulls() || self.blocked.get() {
            self.progress.wait().await;
        }
        if self.awaited_pulls.get() > 0 {
            for shard in 0..core.node.catalog.load().shard_count() {
                let ticket = Ticket { client: self.id.0, request: 0 };
                core.parcels.borrow_mut().push(ShardId(shard as u8), ticket, Request::Forget);
            }
            core.send_parcels();
        }
        // Closing over unread bytes would reset the connection, and could cost the peer its last replies.
        let _ = io::copy(&mut self.socket.get_ref().take(MAX_UNSENT_BYTES as u64), &mut io::sink());
        core.connections.borrow_mut().remove(&self.id);
        core.connection_closed.raise();
    }

    async fn read_requests(self: &Rc<Self>, core: &Core) -> End {
        let mut input = Input::default();
        loop {
            while self.should_pause(core) {
                self.progress.wait().await;
            }
            // Waiting even if bytes are there already is what gives the rest of the core its turn.
            if core.draining.get() || self.socket.readable().await.is_err() {
                return End::Closed;
            }
            let read = input.read(self.socket.get_ref(), &mut core.arena.borrow_mut());
            let mut frames = match read {
                Ok(Some(frames)) => frames,
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
                {
                    continue;
                }
                Ok(None) | Err(_) => return End::Closed,
            };
            if let Err(error) = self.handle_frames(core, &mut frames).await {
                return End::Garbled(error);
            }
            input.keep(&frames);
        }
    }

    /// Handles the whole frames, and leaves the rest in `frames`.
    async fn handle_frames(self: &Rc<Self>, core: &Core, frames: &mut Bytes) -> Result<(), FrameError> {
        loop {
            let (handled, outcome) = handlers::handle_frames(core, self, frames);
            frames.advance(handled);
            core.send_parcels();
            self.flush();
            // Later requests wait for this one, so a topic's creation cannot reorder its first sends.
            let Some(errand) = outcome? else { return Ok(()) };
            frames.advance(errand.run(core, self).await);
        }
    }

    /// A connection without sends in flight goes on reading, so load does not hold up consumers.
    fn should_pause(&self, core: &Core) -> bool {
        let is_over_budget = core.unanswered_bytes.get() > core.node.settings.send_budget_per_core();
        is_over_budget && self.unanswered_bytes.get() > 0 || self.is_backlogged()
    }

    pub fn is_backlogged(&self) -> bool {
        self.output.borrow().unsent_bytes() > MAX_UNSENT_BYTES
    }

    /// Remembers how to reply to a request, until its ticket is completed.
    #[inline]
    pub fn expect(&self, core: &Core, awaited: Awaited) -> Ticket {
        core.unanswered_bytes.update(|bytes| bytes + awaited.held_bytes());
        self.unanswered_bytes.update(|bytes| bytes + awaited.held_bytes());
        self.awaited_pulls.update(|pulls| pulls + usize::from(awaited.is_pull()));
        Ticket { client: self.id.0, request: self.awaited.borrow_mut().insert(awaited) as u32 }
    }

    #[inline]
    pub(super) fn complete(&self, core: &Core, request: u32, outcome: Outcome) {
        let awaited = self.awaited.borrow_mut().remove(request as usize);
        core.unanswered_bytes.update(|bytes| bytes - awaited.held_bytes());
        self.unanswered_bytes.update(|bytes| bytes - awaited.held_bytes());
        self.awaited_pulls.update(|pulls| pulls - usize::from(awaited.is_pull()));
        awaited.reply(core, self, outcome);
    }

    /// Writes what the socket takes now, and leaves the rest to a task that lives until it is out.
    pub(super) fn flush(self: &Rc<Self>) {
        if !self.blocked.get() && !self.write() {
            self.blocked.set(true);
            let connection = Rc::clone(self);
            let finish = async move {
                while connection.socket.writable().await.is_ok() && !connection.write() {}
                connection.blocked.set(false);
            };
            glommio::spawn_local(finish).detach();
        }
        self.progress.raise();
    }

    /// False means that the socket is full.
    fn write(&self) -> bool {
        self.progress.raise();
        let outcome = self.output.borrow_mut().write_to(self.socket.get_ref());
        match outcome {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            Err(_) => self.abort(),
            Ok(()) => {}
        }
        true
    }

    /// Ends the connection at once. Its task sees the end of the stream, and cleans up.
    pub fn abort(&self) {
        self.output.take();
        let _ = self.socket.get_ref().shutdown(Shutdown::Both);
    }

    pub(super) fn stop_reading(&self) {
        let _ = self.socket.get_ref().shutdown(Shutdown::Read);
    }
}
