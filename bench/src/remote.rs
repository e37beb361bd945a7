//! The flags of every command that talks to a running broker.

use std::path::PathBuf;

use anyhow::Context;
use hypergol_remoting::client::Client;
use hypergol_remoting::dial::Dialer;
use hypergol_remoting::signature::{Credentials, SecretKey};

#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum OutputFormat {
    Table,
    Json,
}

#[derive(Debug, Clone, clap::Args)]
pub struct Login {
    /// The user, on a broker with access control. The secret key comes from HYPERGOL_SECRET_KEY
    #[arg(long, value_name = "KEY", env = "HYPERGOL_ACCESS_KEY")]
    access_key: Option<String>,
    /// Use TLS, and trust the certificates in this PEM file
    #[arg(long, value_name = "FILE")]
    tls_ca: Option<PathBuf>,
}

impl Login {
    pub fn dialer(&self) -> anyhow::Result<Dialer> {
        let mut dialer = Dialer::default();
        if let Some(access_key) = self.access_key.clone() {
            // Not a flag, which every user of the machine could see.
            let secret = std::env::var("HYPERGOL_SECRET_KEY")
                .ok()
                .context("--access-key needs HYPERGOL_SECRET_KEY to be set")?;
            dialer.credentials = Some(Credentials { access_key, secret_key: SecretKey::new(&secret) });
        }
        if let Some(path) = &self.tls_ca {
            dialer.trust(path).with_context(|| format!("--tls-ca {}", path.display()))?;
        }
        Ok(dialer)
    }
}

#[derive(Debug, Clone, clap::Args)]
pub struct Remote {
    /// The name server, or several joined by semicolons
    #[arg(short, long, value_name = "ADDR", env = "NAMESRV_ADDR", default_value = "127.0.0.1:9876")]
    pub namesrv: String,
    #[command(flatten)]
    login: Login,
    /// How to print the results
    #[arg(long, value_enum, default_value_t = OutputFormat::Table)]
    pub format: OutputFormat,
}

impl Remote {
    pub fn dialer(&self) -> anyhow::Result<Dialer> {
        self.login.dialer()
    }

    pub fn namesrv(&self) -> anyhow::Result<Client> {
        self.connect(&self.namesrv)
    }

    pub fn connect(&self, address: &str) -> anyhow::Result<Client> {
        Ok(Client::connect_with(&self.dialer()?, address)?)
    }
}
