//! The consuming side: one long poll for each queue, which commits its offset as a push consumer's does.

use std::ops::Range;
use std::time::Duration;

use anyhow::Context;
use hypergol_remoting::Head;
use hypergol_remoting::code::{request, response};
use hypergol_remoting::headers::{PullMessage, PullReply, pull_flag};
use hypergol_remoting::record::records;

use crate::args::{Args, Kind};
use crate::ledger::Ledger;
use crate::link::{Link, Poller};
use crate::report::Measured;

pub struct Consumer<'a> {
    args: &'a Args,
    link: Link,
    /// The next offset of each queue.
    offsets: Vec<u64>,
    pub measured: Measured,
    pub total: u64,
    pub early: u64,
}

/// The queue's id is the request's `opaque`.
fn pull(args: &Args, queue_id: usize, offset: u64, out: &mut Vec<u8>) {
    let mut fields = PullMessage::long_poll("hypergol-bench", &args.topic, queue_id as i32, offset as i64);
    fields.sys_flag |= pull_flag::COMMIT_OFFSET;
    fields.commit_offset = Some(offset as i64);
    Head::request(args.header.into(), request::PULL_MESSAGE, queue_id as i32).encode(out, &fields, &[]);
}

impl<'a> Consumer<'a> {
    pub fn start(args: &'a Args, mut link: Link, offsets: Vec<u64>, poller: &Poller) -> anyhow::Result<Self> {
        offsets
            .iter()
            .enumerate()
            .for_each(|(queue_id, &offset)| pull(args, queue_id, offset, &mut link.output));
        link.flush(poller)?;
        Ok(Self { args, link, offsets, measured: Measured::default(), total: 0, early: 0 })
    }

    pub fn has_reached(&self, queue_ends: &[u64]) -> bool {
        self.offsets.iter().zip(queue_ends).all(|(offset, end)| offset >= end)
    }

    pub fn receive(
        &mut self,
        now: Duration,
        window: &Range<Duration>,
        ledger: &mut Ledger,
        poller: &Poller,
    ) -> anyhow::Result<()> {
        let window = &(window.start + self.args.hold()..window.end + self.args.hold());
        self.link.receive(|reply, out| {
            let queue_id = reply.head.opaque as usize;
            let offset =
                self.offsets.get_mut(queue_id).context("the broker answered a pull that was not made")?;
            if !matches!(
                reply.head.code,
                response::SUCCESS | response::PULL_NOT_FOUND | response::PULL_RETRY_IMMEDIATELY
            ) {
                ledger.faults.add_refusal("pulls", &reply, 1);
                return Ok(());
            }
            for record in records(reply.body) {
                let record = record?;
                // A held message gets its offset only when it is delivered, so no reply has named it.
                let named_offset = if self.args.kind == Kind::Plain { record.queue_offset } else { 0 };
                if let Some(due) = ledger.consume(record.body, record.queue_id as u16, named_offset) {
                    self.early += u64::from(now < due);
                    self.measured.record(1, due, now, window);
                    self.total += 1;
                }
            }
            *offset = reply.fields::<PullReply>()?.next_offset as u64;
            pull(self.args, queue_id, *offset, out);
            Ok(())
        })?;
        self.link.flush(poller)
    }
}
