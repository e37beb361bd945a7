//! `hypergol serve`: from flags to [`Settings`].

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use hypergol_shards::Flush;

use crate::server::resources::{self, CoreList};
use crate::server::settings::{Advertise, MIN_MEMORY_PER_CORE, Settings};

#[derive(Debug, Clone, Copy, ValueEnum)]
enum FlushMode {
    /// Acknowledge a message once it would survive a power cut
    Sync,
    /// Acknowledge it once it would survive kill -9; a power cut loses at most 500 ms
    Async,
}

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The data folder, which is created if it is missing
    #[arg(long, value_name = "DIR", default_value = "data")]
    data: PathBuf,
    /// The cores to run on, such as 0-3,8 [default: all that the cpuset and CPU quota allow]
    #[arg(long, value_name = "LIST")]
    cores: Option<CoreList>,
    /// The budget for buffers and caches [default: a quarter of the memory limit, up to 512MiB a core]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// When a message is acknowledged
    #[arg(long, value_enum, ignore_case = true, default_value_t = FlushMode::Sync)]
    flush: FlushMode,
    /// The address to listen on; 0.0.0.0 accepts other machines
    #[arg(long, value_name = "IP", default_value_t = Ipv4Addr::LOCALHOST.into())]
    listen: IpAddr,
    /// The address that routes give to clients [default: the one on which each asked]
    #[arg(long, value_name = "HOST[:PORT]")]
    advertise: Option<String>,
    /// The broker's port; it also takes the VIP port, two below. 0 picks free ones
    #[arg(long, value_name = "N", default_value_t = 10911)]
    port: u16,
    /// The name server's port
    #[arg(long, value_name = "N", default_value_t = 9876)]
    namesrv_port: u16,
    /// The HTTP port
    #[arg(long, value_name = "N", default_value_t = 5557)]
    http_port: u16,
    /// Let clients on other machines change existing topics
    #[arg(long)]
    allow_remote_admin: bool,
}

pub fn run(args: Args) -> anyhow::Result<()> {
    let cores = resources::choose_cores(args.cores)?;
    let least_memory = MIN_MEMORY_PER_CORE * cores.len() as u64;
    let memory = args.memory.unwrap_or_else(|| resources::default_memory(cores.len()).max(least_memory));
    ensure!(
        memory >= least_memory,
        "--memory {memory} is too little for {} cores: give {least_memory}, or fewer --cores",
        cores.len()
    );
    ensure!(!matches!(args.port, 1 | 2), "--port must be above 2, since the VIP port is two below it");
    let advertise =
        args.advertise.map(|text| Advertise::resolve(&text).with_context(|| format!("--advertise {text}")));
    crate::server::run(Settings {
        data: args.data,
        cores,
        memory,
        flush: match args.flush {
            FlushMode::Sync => Flush::Sync,
            FlushMode::Async => Flush::Async,
        },
        listen: args.listen,
        advertise: advertise.transpose()?,
        port: args.port,
        namesrv_port: args.namesrv_port,
        http_port: args.http_port,
        allow_remote_admin: args.allow_remote_admin,
        cluster: "DefaultCluster".into(),
        broker_name: "broker-a".into(),
    })
}
