//! Turning outcomes into replies.

use hypergol_remoting::Head;
use hypergol_remoting::code::response;
use hypergol_remoting::fields::ToFields;
use hypergol_remoting::headers::{OffsetReply, TimeReply};
use hypergol_shards::Outcome;

use super::{pull, send};
use crate::core::{Connection, Core};
use crate::refusal::Refusal;

/// What a reply needs of its request, besides the head.
#[derive(Debug)]
pub(super) enum Shape {
    Send(send::Receipt),
    Pull { offset: i64 },
    Plain,
}

/// A request that is with a shard.
#[derive(Debug)]
pub struct Awaited {
    head: Head,
    shape: Shape,
}

impl Awaited {
    #[inline]
    pub(super) fn new(head: Head, shape: Shape) -> Self {
        Self { head, shape }
    }

    /// The memory that the request holds against its core's budget.
    #[inline]
    pub fn held_bytes(&self) -> usize {
        if let Shape::Send(receipt) = &self.shape { receipt.held_bytes } else { 0 }
    }

    #[inline]
    pub fn is_pull(&self) -> bool {
        matches!(self.shape, Shape::Pull { .. })
    }

    #[inline]
    pub fn reply(self, core: &Core, connection: &Connection, outcome: Outcome) {
        let head = self.head;
        match (outcome, self.shape) {
            (Outcome::Unknown, _) => connection.abort(),
            _ if head.is_oneway() => {}
            (Outcome::Stored(stored), Shape::Send(receipt)) => {
                receipt.reply(connection, head, &stored, &mut core.scratch.borrow_mut().offset_ids);
            }
            (Outcome::Pulled(pulled), Shape::Pull { offset }) => {
                pull::reply(connection, head, offset, pulled)
            }
            (Outcome::Offset(Some(offset)), _) => {
                succeed(connection, head, &OffsetReply { offset: offset as i64 }, &[])
            }
            (Outcome::Offset(None), _) => refuse(connection, head, &super::offsets::none_stored()),
            (Outcome::Time(time_ms), _) => {
                succeed(connection, head, &TimeReply { time_ms: time_ms.unwrap_or(-1) }, &[])
            }
            (Outcome::Done, _) => succeed(connection, head, &(), &[]),
            (Outcome::Refused(refusal), _) => refuse(connection, head, &refusal.into()),
            (Outcome::Stored(_) | Outcome::Pulled(_), shape) => {
                unreachable!("the outcome does not fit {shape:?}")
            }
        }
    }
}

#[inline]
pub(super) fn succeed(connection: &Connection, request: Head, fields: &impl ToFields, body: &[u8]) {
    if !request.is_oneway() {
        request.reply(response::SUCCESS).encode(connection.output.borrow_mut().text(), fields, body);
    }
}

pub(super) fn refuse(connection: &Connection, request: Head, refusal: &Refusal) {
    if !request.is_oneway() {
        request.reply(refusal.code).encode_header(
            connection.output.borrow_mut().text(),
            &refusal.remark,
            &(),
            0,
        );
    }
}
