//! `hypergol serve`: from flags to [`Settings`].

use std::net::{IpAddr, Ipv4Addr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use clap::ValueEnum;
use hypergol_shards::host::PAGE_BYTES;
use hypergol_shards::{Flush, Retention};
use hypergol_tuning::CoreList;

use crate::server::resources;
use crate::server::settings::{Advertise, MAX_DELAY, MIN_MEMORY_PER_CORE, SEGMENT_SIZES, Settings};
use crate::server::tls::Tls;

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
    /// How long an idle core polls before it sleeps. It trades CPU for latency, on cores that run nothing else
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = spin_time)]
    spin: Duration,
    /// The budget for buffers and caches [default: a quarter of the memory limit, up to 512MiB a core]
    #[arg(long, value_name = "SIZE")]
    memory: Option<ByteSize>,
    /// When a message is acknowledged
    #[arg(long, value_enum, ignore_case = true, default_value_t = FlushMode::Sync)]
    flush: FlushMode,
    /// How long messages are kept, consumed or not
    #[arg(long, value_name = "TIME", default_value = "72h", value_parser = retention_time)]
    retention: Duration,
    /// The most that the data folder may hold. Near it, consumed messages are dropped early; at it, sends are refused
    #[arg(long, value_name = "SIZE")]
    retention_bytes: Option<ByteSize>,
    /// When space runs out, drop the oldest messages even if nobody has consumed them
    #[arg(long)]
    drop_unconsumed: bool,
    /// The size of the log's files, which is also how much retention drops at a time
    #[arg(long, value_name = "SIZE", default_value = "256MiB", value_parser = segment_size)]
    segment_size: ByteSize,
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
    /// The most connections at once, on the broker and the name server together
    #[arg(long, value_name = "N", default_value_t = 50_000)]
    max_connections: usize,
    /// A TOML file of users and their rights. Every request must then be signed
    #[arg(long, value_name = "FILE", conflicts_with = "allow_remote_admin")]
    acl: Option<PathBuf>,
    /// A PEM certificate chain, which turns TLS on for every port
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// Its PEM private key
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Accept plain text too, as while clients move to TLS
    #[arg(long, requires = "tls_cert", conflicts_with = "tls_client_ca")]
    tls_permissive: bool,
    /// Accept only clients with a certificate from this PEM authority
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_client_ca: Option<PathBuf>,
    /// Let clients on other machines change or delete topics and groups, and reset offsets
    #[arg(long)]
    allow_remote_admin: bool,
    /// The delay of each level, which retries use too
    #[arg(long, value_name = "TIMES", default_value = "1s 5s 10s 30s 1m 2m 3m 4m 5m 6m 7m 8m 9m 10m 20m 30m 1h 2h", value_parser = delay_levels)]
    delay_levels: DelayLevels,
    /// How long a transaction stays open before a producer is asked about it
    #[arg(long, value_name = "TIME", default_value = "6s", value_parser = delay)]
    transaction_timeout: Duration,
    /// The time between later checks
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = delay)]
    transaction_check_interval: Duration,
    /// How many checks a transaction gets before it is left to an operator
    #[arg(long, value_name = "N", default_value_t = 15)]
    transaction_check_limit: u8,
}

/// An alias, so that clap takes the list as one value.
type DelayLevels = Vec<Duration>;

fn retention_time(text: &str) -> anyhow::Result<Duration> {
    let time = humantime::parse_duration(text)?;
    ensure!((1..=u32::MAX.into()).contains(&time.as_secs()), "it must be from 1s to 100years");
    Ok(time)
}

fn spin_time(text: &str) -> anyhow::Result<Duration> {
    let time = humantime::parse_duration(text)?;
    ensure!(time <= Duration::from_secs(1), "it must be at most 1s");
    Ok(time)
}

fn segment_size(text: &str) -> anyhow::Result<ByteSize> {
    let size: ByteSize = text.parse().map_err(anyhow::Error::msg)?;
    ensure!(
        SEGMENT_SIZES.contains(&size),
        "it must be from {} to {}",
        SEGMENT_SIZES.start(),
        SEGMENT_SIZES.end()
    );
    Ok(ByteSize(size.as_u64().next_multiple_of(PAGE_BYTES)))
}

fn delay(text: &str) -> anyhow::Result<Duration> {
    let delay = humantime::parse_duration(text)?;
    ensure!(
        (Duration::from_millis(1)..=MAX_DELAY).contains(&delay),
        "{text} is outside the range of 1ms to 40d"
    );
    Ok(delay)
}

fn delay_levels(text: &str) -> anyhow::Result<DelayLevels> {
    let levels = text
        .split([' ', ','])
        .filter(|level| !level.is_empty())
        .map(delay)
        .collect::<anyhow::Result<Vec<_>>>()?;
    ensure!(!levels.is_empty(), "there must be at least one level");
    Ok(levels)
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
    let tls = args.tls_cert.zip(args.tls_key).map(|(certificate, key)| {
        Tls::load(&certificate, &key, args.tls_client_ca.as_deref(), args.tls_permissive)
    });
    crate::server::run(Settings {
        data: args.data,
        cores,
        spin: args.spin,
        memory,
        flush: match args.flush {
            FlushMode::Sync => Flush::Sync,
            FlushMode::Async => Flush::Async,
        },
        segment_size: args.segment_size,
        retention: Retention {
            age: args.retention,
            max_bytes: args.retention_bytes.map(|size| size.as_u64()),
            drops_unconsumed: args.drop_unconsumed,
        },
        listen: args.listen,
        advertise: advertise.transpose()?,
        port: args.port,
        namesrv_port: args.namesrv_port,
        http_port: args.http_port,
        max_connections: args.max_connections,
        allow_remote_admin: args.allow_remote_admin,
        acl_file: args.acl,
        tls: tls.transpose()?,
        delay_levels: args.delay_levels,
        transaction_timeout: args.transaction_timeout,
        transaction_check_interval: args.transaction_check_interval,
        transaction_check_limit: args.transaction_check_limit,
        cluster: "DefaultCluster".into(),
        broker_name: "broker-a".into(),
    })
}
