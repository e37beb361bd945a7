//! Request handlers. They never wait: each replies at once, passes the request to a shard, or returns an
//! [`Errand`] for the control thread.

mod clients;
mod groups;
mod holds;
mod locks;
mod namesrv;
mod offsets;
mod pull;
mod push;
mod queries;
mod reply;
mod retries;
mod send;
mod topics;
mod transactions;

use std::sync::Arc;

use bytes::Bytes;
use hypergol_remoting::code::{request, response};
use hypergol_remoting::frame::first_frame;
use hypergol_remoting::headers::perm;
use hypergol_remoting::{Command, Decoder, FrameError, Head};
use hypergol_shards::catalog::{Catalog, Topic};
use hypergol_shards::{Handle, QueueKey, Request, ShardId};

pub use self::clients::Session;
pub use self::push::Push;
pub use self::reply::Awaited;
use self::reply::Responder;
pub use self::transactions::on_check_back;
use crate::access::{self, Right, User};
use crate::control;
use crate::core::{Connection, Core, Service};
use crate::refusal::{Refusal, refuse};

const MAX_JSON_BODY_BYTES: usize = 2 << 20;

/// A core's reusable buffers.
#[derive(Default)]
pub struct Scratch {
    decoder: Decoder,
    sends: send::Scratch,
    offset_ids: Vec<u8>,
}

/// A request, and what its handler may use.
struct Call<'a> {
    responder: Responder<'a>,
    catalog: &'a Catalog,
    command: Command<'a>,
    /// Who signed it, on a broker with access control.
    user: Option<&'a Arc<User>>,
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

impl Next {
    fn ask(command: control::Command) -> Self {
        Self::Ask(Box::new(command))
    }

    fn create(command: control::Command) -> Self {
        Self::Create(Box::new(command))
    }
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
        let responder = Responder { core, connection, head: self.head };
        match core.node.ask_control(*self.command).await.unwrap_or_else(stopping) {
            Ok(_) if self.then_again => return 0,
            Ok(body) => drop(responder.succeed(&(), &body)),
            Err(refusal) => responder.refuse(&refusal),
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
    let (catalog, users) = (core.node.catalog.load(), core.node.users.load());
    let Scratch { decoder, sends, .. } = &mut *core.scratch.borrow_mut();
    let mut handled = 0;
    let mut handle_all = || {
        while let Some(frame) = first_frame(&frames[handled..])? {
            let command = decoder.decode(frame)?;
            let head = command.head;
            let responder = Responder { core, connection, head };
            // Nothing that we ask of a client depends on its reply.
            if head.is_response() {
                handled += frame.len();
                continue;
            }
            let user = users.as_ref().map(|users| users.signer_of(&command)).transpose();
            let errand =
                |command, then_again| Ok(Some(Errand { head, frame_len: frame.len(), command, then_again }));
            match user.and_then(|user| {
                dispatch(&Call { responder, catalog: &catalog, command, user, frames }, sends)
            }) {
                Ok(Next::Nothing) => {}
                Ok(Next::Ask(command)) => return errand(command, false),
                Ok(Next::Create(command)) => return errand(command, true),
                Err(refusal) => responder.refuse(&refusal),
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
        (Broker, DELETE_TOPIC_IN_BROKER) => topics::delete(call),
        (Broker, SEND_REPLY_MESSAGE | SEND_REPLY_MESSAGE_V2) => push::send_reply(call, sends),
        (Broker, CONSUMER_SEND_MSG_BACK) => retries::send_back(call),
        (Broker, END_TRANSACTION) => transactions::end(call),
        (Broker, RECALL_MESSAGE) => holds::recall(call),
        (Broker, LOCK_BATCH_MQ) => locks::lock(call),
        (Broker, UNLOCK_BATCH_MQ) => locks::unlock(call),
        (Broker, CHECK_CLIENT_CONFIG) => clients::check_subscription(call),
        (Broker, VIEW_MESSAGE_BY_ID) => queries::view(call),
        (Broker, QUERY_MESSAGE) => queries::query(call),
        (Broker, INVOKE_BROKER_TO_RESET_OFFSET) => offsets::reset(call),
        (Broker, GET_SUBSCRIPTIONGROUP_CONFIG) => groups::get(call),
        (Broker, UPDATE_AND_CREATE_SUBSCRIPTIONGROUP) => groups::update(call),
        (Broker, DELETE_SUBSCRIPTIONGROUP) => groups::delete(call),
        (NameServer, DELETE_TOPIC_IN_NAMESRV) => namesrv::delete_route(call),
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

impl<'a> std::ops::Deref for Call<'a> {
    type Target = Responder<'a>;

    fn deref(&self) -> &Responder<'a> {
        &self.responder
    }
}

impl<'a> Call<'a> {
    fn topic(&self, name: &str) -> Result<&'a Topic, Refusal> {
        self.catalog.topic(name).ok_or_else(|| Refusal::no_such_topic(name))
    }

    /// Any queue that the topic has ever had.
    fn find_queue(&self, topic: &str, queue_id: i32) -> Option<(QueueKey, ShardId)> {
        self.catalog.topic(topic)?.locate(queue_id.try_into().ok()?)
    }

    /// Checks that a client's `commitLogOffset` names a shard. That shard checks the rest.
    fn resolve(&self, offset: i64) -> Result<Handle, Refusal> {
        let handle = u64::try_from(offset).ok().map(Handle);
        let known = handle.filter(|handle| usize::from(handle.shard().0) < self.catalog.shard_count());
        Ok(known.ok_or(hypergol_shards::Refusal::NoSuchMessage)?)
    }

    #[inline]
    fn permit(&self, right: Right, name: &str) -> Result<(), Refusal> {
        access::permit(self.user, right, name)
    }

    fn permit_consumer(&self, group: &str, topic: &str) -> Result<(), Refusal> {
        self.permit(Right::Group, group).and(self.permit(Right::Subscribe, topic))
    }

    /// The parser itself refuses more than 128 levels of nesting in what it keeps.
    fn json_body<T: serde::de::DeserializeOwned>(&self) -> Result<T, Refusal> {
        if self.command.body.len() > MAX_JSON_BODY_BYTES {
            refuse!(INVALID_PARAMETER, "the request's body is longer than {MAX_JSON_BODY_BYTES} bytes");
        }
        Ok(serde_json::from_slice(self.command.body)?)
    }

    /// For requests that create by hand. Without access control anyone may, as any send can create too.
    fn check_creator(&self) -> Result<(), Refusal> {
        self.user.map_or(Ok(()), |_| self.check_admin())
    }

    /// For requests that destroy data or change settings.
    fn check_admin(&self) -> Result<(), Refusal> {
        if let Some(user) = self.user {
            return if user.admin {
                Ok(())
            } else {
                refuse!(NO_PERMISSION, "the user {:?} is not an admin", user.access_key)
            };
        }
        if !(self.settings().allow_remote_admin || self.connection.peer.ip().to_canonical().is_loopback()) {
            refuse!(
                NO_PERMISSION,
                "only the broker's own machine may do that, unless it runs with --acl or --allow-remote-admin"
            );
        }
        Ok(())
    }
}

fn check_readable(topic: &Topic) -> Result<(), Refusal> {
    if topic.settings.perm & perm::READ == 0 {
        refuse!(NO_PERMISSION, "the topic {} is not readable", topic.name);
    }
    Ok(())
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
