//! `hypergol message tail`. It commits no offsets, so no group notices it.

use std::sync::mpsc::{self, SyncSender};
use std::thread;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use hypergol_bench::{OutputFormat, Remote};
use hypergol_remoting::client::{BrokerQueues, ClientError};
use hypergol_remoting::code::{request, response};
use hypergol_remoting::headers::{PullMessage, PullReply};
use hypergol_remoting::record::records;

use super::show;
use crate::cli::print;
use crate::names;

const RECENT_PER_QUEUE: i64 = 10;

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
enum From {
    /// The oldest message
    Start,
    /// The last ten messages of each queue
    Recent,
    /// The next message to arrive
    End,
}

#[derive(Debug, Clone, clap::Args)]
pub struct Args {
    topic: String,
    #[arg(long, value_enum, default_value_t = From::Recent)]
    from: From,
    /// The group to read as
    #[arg(long, default_value = names::TOOLS_GROUP)]
    group: String,
    /// Stop at the end of the queues instead of waiting for more
    #[arg(long)]
    no_follow: bool,
    /// Stop after this many messages
    #[arg(long, value_name = "N")]
    count: Option<usize>,
    #[command(flatten)]
    remote: Remote,
}

pub fn run(args: &Args) -> anyhow::Result<()> {
    let shares = args.remote.namesrv()?.route(&args.topic)?;
    ensure!(!shares.is_empty(), "the topic {} does not exist", args.topic);
    ensure!(shares.iter().any(|share| share.readable > 0), "the topic {} is not readable", args.topic);
    let (sender, lines) = mpsc::sync_channel(256);
    for share in shares {
        let (args, sender) = (args.clone(), sender.clone());
        thread::spawn(move || {
            if let Err(error) = follow(&args, &share, &sender) {
                let _ = sender.send(Err(error));
            }
        });
    }
    drop(sender);
    let heading = (args.remote.format == OutputFormat::Table).then(|| Ok(show::heading()));
    heading
        .into_iter()
        .chain(lines.iter().take(args.count.unwrap_or(usize::MAX)))
        .try_for_each(|line| print(&line?))
}

/// Keeps one pull open for each queue of one broker.
fn follow(
    args: &Args,
    share: &BrokerQueues,
    lines: &SyncSender<anyhow::Result<String>>,
) -> anyhow::Result<()> {
    let mut broker = args.remote.connect(&share.address)?;
    let mut ranges = Vec::new();
    for queue_id in 0..share.readable as i32 {
        let (min, max) =
            (broker.min_offset(&args.topic, queue_id)?, broker.max_offset(&args.topic, queue_id)?);
        let start = match args.from {
            From::Start => min,
            From::Recent => min.max(max - RECENT_PER_QUEUE),
            From::End => max,
        };
        ranges.push((queue_id, start..if args.no_follow { max } else { i64::MAX }));
    }
    let mut open = std::collections::HashMap::new();
    loop {
        for (queue_id, range) in ranges.drain(..).filter(|(_, range)| !range.is_empty()) {
            let fields = PullMessage::long_poll(&args.group, &args.topic, queue_id, range.start);
            open.insert(broker.start(request::PULL_MESSAGE, &fields, &[])?, (queue_id, range));
        }
        if open.is_empty() {
            return Ok(());
        }
        let reply = broker.receive()?;
        let (queue_id, range) =
            open.remove(&reply.head.opaque).context("the broker answered a pull that was not made")?;
        if !matches!(
            reply.head.code,
            response::SUCCESS | response::PULL_NOT_FOUND..=response::PULL_OFFSET_MOVED
        ) {
            return Err(ClientError::refused(&reply).into());
        }
        for record in records(reply.body) {
            lines.send(Ok(show::line(&record?, args.remote.format))).ok().context("nobody is reading")?;
        }
        ranges.push((queue_id, reply.fields::<PullReply>()?.next_offset..range.end));
    }
}
