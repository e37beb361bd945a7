//! The command line.

mod message;
mod serve;
mod store;

use anyhow::Context;
use clap::{Parser, Subcommand};
use hypergol_bench::OutputFormat;
use hypergol_remoting::client::Client;
use hypergol_remoting::signature::{Credentials, SecretKey};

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
    Serve(serve::Args),
    /// Send and read messages
    #[command(subcommand)]
    Message(message::Command),
    /// Check, describe or repair the data folder of a stopped broker
    #[command(subcommand)]
    Store(store::Command),
    /// Load any remoting broker, and check what it delivers
    #[command(
        after_help = "Examples:\n  hypergol bench\n  hypergol bench --size 1KiB --rate 10000 --consume live"
    )]
    Bench(hypergol_bench::Args),
}

impl Cli {
    pub fn run(self) -> anyhow::Result<()> {
        match self.command {
            Command::Serve(args) => serve::run(args),
            Command::Message(command) => command.run(),
            Command::Store(command) => command.run(),
            Command::Bench(args) => hypergol_bench::run(&args),
        }
    }
}

/// The flags of every command that talks to a running broker.
#[derive(Debug, Clone, clap::Args)]
struct Remote {
    /// The name server
    #[arg(short, long, value_name = "ADDR", default_value = "127.0.0.1:9876")]
    namesrv: String,
    /// The user, on a broker with access control. The secret key comes from HYPERGOL_SECRET_KEY
    #[arg(long, value_name = "KEY", env = "HYPERGOL_ACCESS_KEY")]
    access_key: Option<String>,
    /// How to print the results
    #[arg(long, value_enum, default_value_t = OutputFormat::Table)]
    format: OutputFormat,
}

impl Remote {
    fn namesrv(&self) -> anyhow::Result<Client> {
        self.connect(&self.namesrv)
    }

    fn connect(&self, address: &str) -> anyhow::Result<Client> {
        let mut client = Client::connect(address)?;
        if let Some(access_key) = self.access_key.clone() {
            // Not a flag, which every user of the machine could see.
            let secret = std::env::var("HYPERGOL_SECRET_KEY")
                .ok()
                .context("--access-key needs HYPERGOL_SECRET_KEY to be set")?;
            client.credentials = Some(Credentials { access_key, secret_key: SecretKey::new(&secret) });
        }
        Ok(client)
    }
}
