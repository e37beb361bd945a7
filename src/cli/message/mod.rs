//! `hypergol message`: see a message go through, on any remoting broker.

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
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Send(args) => send::run(&args),
            Self::Tail(args) => tail::run(&args),
        }
    }
}
