//! `hypergol message`: send, read and find messages, on any remoting broker.

mod find;
mod redrive;
mod send;
mod show;
mod tail;

use clap::Subcommand;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Send one message, or one for each line of standard input
    #[command(
        after_help = "Example:\n  hypergol message send orders '{\"id\": 7}' --tag paid --key 7\n\nLike mqadmin sendMessage."
    )]
    Send(send::Args),
    /// Print a topic's latest messages, and new ones as they arrive
    #[command(
        after_help = "Example:\n  hypergol message tail orders --from start --no-follow\n\nLike mqadmin printMsg."
    )]
    Tail(tail::Args),
    /// Print the message with an offset id, or at an offset of a queue
    #[command(after_help = "Examples:\n  hypergol message get orders 7F00000100002A9F0000000000002058\n  \
        hypergol message get orders --queue 3 --offset 1200\n\nLike mqadmin queryMsgById and queryMsgByOffset.")]
    Get(find::GetArgs),
    /// Print the latest messages with a key, or with the id that their producer gave them
    #[command(
        after_help = "Example:\n  hypergol message find orders order-7 --since 2h\n\nLike mqadmin queryMsgByKey and queryMsgByUniqueKey."
    )]
    Find(find::FindArgs),
    /// Give a group its dead letters again. Each is given once, however often this runs
    #[command(after_help = "Example:\n  hypergol message redrive billing\n\nmqadmin has no such command.")]
    Redrive(redrive::Args),
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Send(args) => send::run(&args),
            Self::Tail(args) => tail::run(&args),
            Self::Get(args) => find::get(&args),
            Self::Find(args) => find::find(&args),
            Self::Redrive(args) => redrive::run(&args),
        }
    }
}
