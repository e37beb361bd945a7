//! `hypergol transaction`. Java brokers know only `recheck`.

use anyhow::Context;
use clap::Subcommand;
use hypergol_bench::Remote;
use hypergol_remoting::admin::OpenTransaction;
use hypergol_remoting::code::request;
use hypergol_remoting::headers::DecideTransaction;
use hypergol_remoting::record::parse_offset_id;
use serde_json::json;

use super::brokers::Selection;
use super::output::{Consent, show};
use crate::text;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// List the oldest thousand open transactions of each broker
    #[command(after_help = "Example:\n  hypergol transaction list\n\nmqadmin has no such command.")]
    List(Selection),
    /// Ask a producer about one again, as often as about a new one
    #[command(
        after_help = "Example:\n  hypergol transaction recheck 7F00000100002A9F0000000000002058\n\nLike the Dashboard's resume of a half message."
    )]
    Recheck(One),
    /// Deliver its message
    #[command(after_help = "Example:\n  hypergol transaction commit 7F00000100002A9F0000000000002058")]
    Commit(Decided),
    /// Drop its message
    #[command(after_help = "Example:\n  hypergol transaction rollback 7F00000100002A9F0000000000002058")]
    Rollback(Decided),
}

#[derive(Debug, clap::Args)]
pub struct One {
    /// As `list` shows it
    offset_id: String,
    #[command(flatten)]
    remote: Remote,
}

#[derive(Debug, clap::Args)]
pub struct Decided {
    #[command(flatten)]
    one: One,
    #[command(flatten)]
    consent: Consent,
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::List(on) => list(&on),
            Self::Recheck(one) => one.ask(request::RESUME_CHECK_HALF_MESSAGE, None, "rechecked"),
            Self::Commit(Decided { one, consent }) => {
                consent.ask("deliver the message, whatever became of its transaction")?;
                one.ask(request::DECIDE_TRANSACTION, Some(true), "committed")
            }
            Self::Rollback(Decided { one, consent }) => {
                consent.ask("drop the message for good")?;
                one.ask(request::DECIDE_TRANSACTION, Some(false), "rolled back")
            }
        }
    }
}

impl One {
    fn ask(&self, code: i32, commits: Option<bool>, done: &str) -> anyhow::Result<()> {
        let offset_id = &*self.offset_id;
        let (host, _) =
            parse_offset_id(offset_id).with_context(|| format!("{offset_id:?} is not an offset id"))?;
        self.remote.connect(&super::brokers::address_of(&self.remote, host)?)?.call(
            code,
            &DecideTransaction { offset_id, commits },
            &[],
        )?;
        show(self.remote.format, &json!([{ "offset_id": offset_id, "result": done }]))
    }
}

fn list(on: &Selection) -> anyhow::Result<()> {
    let mut rows = Vec::new();
    for mut broker in on.masters()? {
        let open = broker.client.fetch::<Vec<OpenTransaction>>(request::LIST_OPEN_TRANSACTIONS, &());
        rows.extend(
            open.with_context(|| format!("{} cannot list its transactions", broker.name))?.into_iter().map(
                |open| {
                    json!({
                        "offset_id": open.offset_id,
                        "stored": text::time(open.store_ms),
                        "topic": open.topic,
                        "producer_group": open.producer_group,
                        "keys": open.keys,
                        "checks": open.checks,
                        "state": if open.is_stuck { "stuck" } else { "open" },
                    })
                },
            ),
        );
    }
    show(on.remote.format, &rows.into())
}
