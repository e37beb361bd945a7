//! Request handlers. They never wait: each replies at once, passes the request to a shard, or returns an
//! [`Errand`] for the control thread.

mod clients;
mod namesrv;
mod offsets;
mod pull;
mod reply;
mod send;
mod topics;

use bytes::Bytes;
use hypergol_remoting::code::{request, response};
use hypergol_remoting::fields::ToFields;
use hypergol_remoting::frame::first_frame;
use hypergol_remoting::{Command, Decoder, FrameError, Head};
use hypergol_shards::catalog::{Catalog, Topic};
use hypergol_shards::{QueueKey, Request, ShardId};

pub use self::clients::{Session, notify_rebalance};
pub use self::reply::Awaited;
use self::reply::Shape;
use crate::control;
use crate::core::{Connection, Core, Service};
use crate::refusal::{Refusal, refuse};
use crate::server::settings::Settings;

/// A core's reusable buffers.
#[derive(Default)]
pub struct Scratch {
    decoder: Decoder,
    sends: send::Scratch,
    offset_ids: Vec<u8>,
}

/// A request, and what its handler may use.
struct Call<'a> {
    core: &'a Core,
    connection: &'a Connection,
    catalog: &'a Catalog,
    command: Command<'a>,
    /// The buffer that the command's body is a slice of.
    frames: &'a Bytes,
}

/// What is left to do when a handler returns.
enum Next {
    Nothing,
    /// Reply with the control thread's answer.
    Ask(Box<control::Command>),
    /// Have the control thread create what is missing, and handle the request again.
    Create(Box<control::Command>),
}

type Handled = Result<Next, Refusal>;

/// A request that the connection must wait for before it handles the next.
pub struct Errand {
    head: Head,
    frame_len: usize,
    command: Box<control::Command>,
    then_again: bool,
}

impl Errand {
    /// Returns how many bytes of the input are now handled: the frame's, or none.
    pub async fn run(self, core: &Core, connection: &Connection) -> usize {
        let stopping = |_| Err(Refusal::new(response::SERVICE_NOT_AVAILABLE, "the broker is stopping"));
        match core.node.ask_control(*self.command).await.unwrap_or_else(stopping) {
            Ok(_) if self.then_again => return 0,
            Ok(body) => reply::succeed(connection, self.head, &(), &body),
            Err(refusal) => reply::refuse(connection, self.head, &refusal),
        }
        self.frame_len
    }
}

/// Handles frames until they run out, one is garbled, or one needs an errand. Returns the bytes before that.
pub fn handle_frames(
    core: &Core,
    connection: &Connection,
    frames: &Bytes,
) -> (usize, Result<Option<Errand>, FrameError>) {
    let catalog = core.node.catalog.load();
    let Scratch { decoder, sends, .. } = &mut *core.scratch.borrow_mut();
    let mut handled = 0;
    let mut handle_all = || {
        while let Some(frame) = first_frame(&frames[handled..])? {
            let call = Call { core, connection, catalog: &catalog, command: decoder.decode(frame)?, frames };
            let head = call.command.head;
            let errand =
                |command, then_again| Ok(Some(Errand { head, frame_len: frame.len(), command, then_again }));
            match dispatch(&call, sends) {
                Ok(Next::Nothing) => {}
                Ok(Next::Ask(command)) => return errand(command, false),
                Ok(Next::Create(command)) => return errand(command, true),
                Err(refusal) => reply::refuse(connection, head, &refusal),
            }
            handled += frame.len();
        }
        Ok(None)
    };
    let outcome = handle_all();
    (handled, outcome)
}

#[inline]
fn dispatch(call: &Call<'_>, sends: &mut send::Scratch) -> Handled {
    use Service::{Broker, NameServer};
    use request::*;

    // Our own requests are all oneway, but the Go client answers some.
    if call.command.head.is_response() {
        return Ok(Next::Nothing);
    }
    match (call.connection.service, call.command.head.code) {
        (Broker, SEND_MESSAGE | SEND_MESSAGE_V2 | SEND_BATCH_MESSAGE) => send::send(call, sends),
        (Broker, PULL_MESSAGE | LITE_PULL_MESSAGE) => pull::pull(call),
        (Broker, QUERY_CONSUMER_OFFSET) => offsets::query(call),
        (Broker, UPDATE_CONSUMER_OFFSET) => offsets::update(call),
        (Broker, GET_MIN_OFFSET) => offsets::of_queue(call, Request::MinOffset),
        (Broker, GET_MAX_OFFSET) => offsets::of_queue(call, Request::MaxOffset),
        (Broker, GET_EARLIEST_MSG_STORETIME) => offsets::earliest_time(call),
        (Broker, SEARCH_OFFSET_BY_TIMESTAMP) => offsets::search(call),
        (Broker, HEART_BEAT) => clients::heartbeat(call),
        (Broker, UNREGISTER_CLIENT) => clients::unregister(call),
        (Broker, GET_CONSUMER_LIST_BY_GROUP) => clients::list_consumers(call),
        (Broker, UPDATE_AND_CREATE_TOPIC) => topics::update(call),
        (NameServer, GET_ROUTEINFO_BY_TOPIC) => namesrv::route(call),
        (NameServer, GET_BROKER_CLUSTER_INFO) => namesrv::cluster_info(call),
        (Broker, code) => {
            refuse!(REQUEST_CODE_NOT_SUPPORTED, "the broker does not support request code {code}")
        }
        (NameServer, code) => {
            refuse!(REQUEST_CODE_NOT_SUPPORTED, "the name server does not support request code {code}")
        }
    }
}

impl<'a> Call<'a> {
    fn settings(&self) -> &'a Settings {
        &self.core.node.settings
    }

    fn topic(&self, name: &str) -> Result<&'a Topic, Refusal> {
        self.catalog.topic(name).ok_or_else(|| Refusal::no_such_topic(name))
    }

    fn succeed(&self, fields: &impl ToFields, body: &[u8]) -> Handled {
        reply::succeed(self.connection, self.command.head, fields, body);
        Ok(Next::Nothing)
    }

    fn succeed_with_json(&self, body: &impl serde::Serialize) -> Handled {
        self.succeed(&(), &serde_json::to_vec(body)?)
    }

    #[inline]
    fn submit(&self, shard: ShardId, request: Request, shape: Shape) -> Handled {
        self.connection.submit(self.core, shard, request, Awaited::new(self.command.head, shape));
        Ok(Next::Nothing)
    }
}

/// Finds a queue whose id must be below `count`.
#[inline]
fn locate(topic: &Topic, queue_id: i32, count: u16) -> Result<(QueueKey, ShardId), Refusal> {
    match u16::try_from(queue_id).ok().filter(|&queue| queue < count).and_then(|queue| topic.locate(queue)) {
        Some(found) => Ok(found),
        None => refuse!(
            INVALID_PARAMETER,
            "queueId {queue_id} is illegal: the topic {} has {count} queues",
            topic.name
        ),
    }
}
