//! The command line.

mod message;
mod serve;
mod store;

use clap::{Parser, Subcommand};

#[derive(Debug, Parser)]
#[command(version, about)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Run the broker and its name server
    #[command(
        after_help = "Example:\n  hypergol serve --data /var/lib/hypergol --listen 0.0.0.0\n\nReplaces mqbroker and mqnamesrv."
    )]
    Serve(Box<serve::Args>),
    /// Send and read messages
    #[command(subcommand)]
    Message(message::Command),
    /// Check, describe or repair the data folder of a stopped broker
    #[command(subcommand)]
    Store(store::Command),
    /// Load any remoting broker, and check what it delivers
    #[command(
        after_help = "Examples:\n  hypergol bench\n  hypergol bench --size 1KiB --rate 10000 --consume live\n  \
         hypergol bench compare --broker java=10.0.0.1:9876 --broker hypergol=10.0.0.2:9876"
    )]
    Bench(Box<hypergol_bench::Args>),
}

impl Cli {
    pub fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Serve(args) => serve::run(*args),
            Command::Message(command) => command.run(),
            Command::Store(command) => command.run(),
            Command::Bench(args) => args.run(),
        }
    }
}
