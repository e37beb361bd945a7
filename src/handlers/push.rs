//! The requests that we make of clients, request-reply among them.

use std::sync::Arc;

use bytes::Bytes;
use futures::channel::oneshot;
use hypergol_remoting::code::{request, response};
use hypergol_remoting::fields::ToFields;
use hypergol_remoting::headers::{OfGroup, PushedReply, SendMessage};
use hypergol_remoting::{Command, Format, Head, properties};
use hypergol_shards::CheckBack;
use hypergol_shards::uring::wall_ms;

use super::{Call, Handled, Next, send, transactions};
use crate::control::Answer;
use crate::core::{Connection, Core, Mail};
use crate::refusal::{Refusal, refuse};

#[derive(Debug)]
pub enum Push {
    /// The members of this group, or its topics, have changed.
    Rebalance(Arc<str>),
    Check(CheckBack),
    /// A whole frame.
    Reply(Vec<u8>),
    Question(Box<Question>),
}

/// A tool's request, which a client answers.
#[derive(Debug)]
pub struct Question {
    pub code: i32,
    pub fields: Vec<(&'static str, String)>,
    pub body: Bytes,
    pub answer: oneshot::Sender<Answer>,
}

/// Those that a connection has yet to answer, by `opaque`. Requests that want no answer have 0.
#[derive(Debug, Default)]
pub(super) struct Questions {
    last: i32,
    open: Vec<(i32, oneshot::Sender<Answer>)>,
}

impl Questions {
    fn add(&mut self, answer: oneshot::Sender<Answer>) -> i32 {
        self.open.retain(|(_, answer)| !answer.is_canceled());
        self.last = self.last % i32::MAX + 1;
        self.open.push((self.last, answer));
        self.last
    }

    pub fn take_reply(&mut self, reply: &Command<'_>) {
        if let Some((_, answer)) = self.open.extract_if(.., |(opaque, _)| *opaque == reply.head.opaque).next()
        {
            let _ = answer.send(match reply.head.code {
                response::SUCCESS => Ok(reply.body.to_vec()),
                code => Err(Refusal::new(code, reply.remark())),
            });
        }
    }
}

impl Push {
    /// A client that is not reading gets nothing. Rebalances and checks come again, and requests time out.
    pub fn deliver(self, core: &Core, connection: &Connection) {
        match self {
            _ if connection.is_backlogged() => {}
            Self::Rebalance(group) => {
                write(connection, request::NOTIFY_CONSUMER_IDS_CHANGED, &OfGroup { group: &group }, &[])
            }
            Self::Check(check) => transactions::send_check(core, connection, &check),
            Self::Reply(frame) => connection.write(|output| output.push_slice(frame.into())),
            Self::Question(question) => {
                let (Question { code, fields, body, answer }, session) =
                    (*question, &mut *connection.session.borrow_mut());
                let head = Head::request(session.format, code, session.questions.add(answer));
                connection.write(|output| head.encode(output.text(), &fields, &body));
            }
        }
    }
}

pub(super) fn write(connection: &Connection, code: i32, fields: &impl ToFields, body: &[u8]) {
    let head = Head::request(connection.session.borrow().format, code, 0).oneway();
    connection.write(|output| head.encode(output.text(), fields, body));
}

/// Passes a responder's message to the requester, and stores it as any other.
pub(super) fn send_reply(call: &Call<'_>, scratch: &mut send::Scratch) -> Handled {
    let header: SendMessage<'_> = call.command.fields()?;
    let sent_properties = header.properties.unwrap_or_default();
    let requester = String::from_utf8_lossy(
        properties::get(sent_properties, properties::REPLY_TO_CLIENT).unwrap_or_default(),
    );
    let Some(client) = call.core.node.producers.load().with_id(&requester) else {
        refuse!(SYSTEM_ERROR, "the requester {requester:?} is not connected");
    };
    let next = send::send(call, scratch)?;
    if matches!(next, Next::Nothing) {
        let (store_ms, connection) = (wall_ms(), call.connection);
        let time = store_ms.to_string();
        let encoded = properties::with(
            sent_properties,
            &[
                (properties::PUSH_REPLY_TIME, time.as_bytes()),
                (properties::MSG_REGION, send::REGION),
                (properties::TRACE_ON, b"true"),
            ],
        );
        let added = PushedReply {
            born_host: &connection.born_host.to_string(),
            store_host: &connection.store_host.to_string(),
            store_ms,
        };
        let (fields, mut frame) = ((SendMessage { properties: Some(&encoded), ..header }, added), Vec::new());
        // Every client reads JSON.
        Head::request(Format::Json, request::PUSH_REPLY_MESSAGE_TO_CLIENT, 0).encode(
            &mut frame,
            &fields,
            call.command.body,
        );
        call.core.node.post(client.core(), Mail::Push(client, Push::Reply(frame)));
    }
    Ok(next)
}
