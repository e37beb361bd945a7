//! Non-blocking connections to the broker, and waiting for them with a precise timeout.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::os::fd::OwnedFd;
use std::time::Duration;

use anyhow::{Context, bail};
use hypergol_remoting::frame::{first_frame, frame_len};
use hypergol_remoting::{Command, Decoder, client};
use rustix::event::Timespec;
use rustix::event::epoll::{self, Event, EventData, EventFlags};

const INPUT_BYTES: usize = 256 << 10;

pub struct Poller {
    epoll: OwnedFd,
    events: Vec<Event>,
}

impl Poller {
    pub fn new() -> io::Result<Self> {
        // By default the kernel may wake us 50 µs late, which an open loop would count against the broker.
        rustix::thread::set_current_timer_slack(Some(std::num::NonZeroU64::MIN))?;
        Ok(Self { epoll: epoll::create(epoll::CreateFlags::CLOEXEC)?, events: Vec::with_capacity(256) })
    }

    /// Puts the tokens of the links that are ready into `ready`.
    pub fn wait(&mut self, timeout: Duration, ready: &mut Vec<usize>) -> io::Result<()> {
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        rustix::io::retry_on_intr(|| {
            epoll::wait(&self.epoll, rustix::buffer::spare_capacity(&mut self.events), Some(&timeout))
        })?;
        ready.extend(self.events.drain(..).map(|event| event.data.u64() as usize));
        Ok(())
    }
}

pub struct Link {
    pub output: Vec<u8>,
    socket: TcpStream,
    token: EventData,
    input: Vec<u8>,
    filled: usize,
    sent: usize,
    awaits_space: bool,
    decoder: Decoder,
}

impl Link {
    pub fn connect(address: &str, poller: &Poller, token: usize) -> anyhow::Result<Self> {
        let (socket, token) = (client::dial(address)?, EventData::new_u64(token as u64));
        socket.set_nonblocking(true)?;
        epoll::add(&poller.epoll, &socket, token, EventFlags::IN)?;
        let input = vec![0; INPUT_BYTES];
        Ok(Self {
            output: Vec::new(),
            socket,
            token,
            input,
            filled: 0,
            sent: 0,
            awaits_space: false,
            decoder: Decoder::default(),
        })
    }

    /// Reads once, and passes each whole reply to `handle`, with the output to add requests to.
    pub fn receive(
        &mut self,
        mut handle: impl FnMut(Command<'_>, &mut Vec<u8>) -> anyhow::Result<()>,
    ) -> anyhow::Result<()> {
        match self.socket.read(&mut self.input[self.filled..]) {
            Ok(0) => bail!("the broker closed the connection"),
            Ok(count) => self.filled += count,
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(()),
            Err(error) => return Err(error).context("cannot read from the broker"),
        }
        let mut handled = 0;
        while let Some(frame) = first_frame(&self.input[handled..self.filled])? {
            let command = self.decoder.decode(frame)?;
            if command.head.is_response() {
                handle(command, &mut self.output)?;
            }
            handled += frame.len();
        }
        if handled > 0 {
            self.input.copy_within(handled..self.filled, 0);
            self.filled -= handled;
        }
        let needed = frame_len(&self.input[..self.filled])?.unwrap_or(0);
        self.input.resize(self.input.len().max(needed), 0);
        Ok(())
    }

    /// Writes what the socket takes, and has the poller report when it will take the rest.
    pub fn flush(&mut self, poller: &Poller) -> anyhow::Result<()> {
        if !self.output.is_empty() {
            match self.socket.write(&self.output[self.sent..]) {
                Ok(count) => self.sent += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                Err(error) => return Err(error).context("cannot write to the broker"),
            }
        }
        if self.sent > self.output.len() / 2 {
            self.output.drain(..std::mem::take(&mut self.sent));
        }
        if self.awaits_space == self.output.is_empty() {
            self.awaits_space = !self.awaits_space;
            let flags = if self.awaits_space { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
            epoll::modify(&poller.epoll, &self.socket, self.token, flags)?;
        }
        Ok(())
    }
}
