//! `hypergol cluster`.

use anyhow::{Context, ensure};
use clap::Subcommand;
use hypergol_remoting::admin::TextTable;
use hypergol_remoting::bodies::MASTER_ID;
use hypergol_remoting::client::Client;
use hypergol_remoting::code::request;
use serde_json::{Map, Value, json};

use super::brokers::Selection;
use super::output::{Consent, show};
use crate::config::java;
use crate::server::controls::{CREATES_GROUPS, CREATES_TOPICS, PERMISSION, RETENTION, parse_permission};
use crate::text;

#[derive(Debug, Subcommand)]
pub enum Command {
    /// Show each broker. The exit code is 1 if any does not answer
    #[command(
        after_help = "Example:\n  hypergol cluster status -n 10.0.0.1:9876\n\nLike mqadmin clusterList."
    )]
    Status(Selection),
    /// Change what can be changed without a restart
    #[command(
        after_help = "Example:\n  hypergol cluster set --broker broker-a --permission read-only\n\nLike mqadmin updateBrokerConfig."
    )]
    Set(Controls),
}

#[derive(Debug, clap::Args)]
pub struct Controls {
    /// read-write, read-only, write-only or none
    #[arg(long, value_name = "WHAT", value_parser = parse_permission)]
    permission: Option<u8>,
    /// Let a send create its topic
    #[arg(long, value_name = "BOOL")]
    auto_create_topics: Option<bool>,
    /// Let a consumer create its group
    #[arg(long, value_name = "BOOL")]
    auto_create_groups: Option<bool>,
    /// How long messages are kept, in whole hours, such as 72h
    #[arg(long, value_name = "TIME", value_parser = whole_hours)]
    retention: Option<u64>,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    on: Selection,
}

/// A Java broker would take anything else in silence, and ignore it.
fn whole_hours(text: &str) -> anyhow::Result<u64> {
    let seconds = humantime::parse_duration(text)?.as_secs();
    ensure!(seconds > 0 && seconds.is_multiple_of(3600), "it must be a whole number of hours");
    Ok(seconds / 3600)
}

impl Command {
    pub fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Status(on) => status(&on),
            Self::Set(controls) => controls.set(),
        }
    }
}

fn status(on: &Selection) -> anyhow::Result<()> {
    let (mut rows, mut failures) = (Vec::new(), Vec::new());
    for broker in on.cluster_info()?.broker_addr_table.into_values() {
        for (&id, address) in &broker.broker_addrs {
            let found = on.remote.connect(address).and_then(|mut client| figures(&mut client));
            let role = if id == MASTER_ID { "master" } else { "replica" };
            let state = if found.is_ok() { "up" } else { "down" };
            let mut row = json!({ "cluster": broker.cluster, "broker": broker.broker_name, "role": role, "address": address, "state": state });
            let found =
                found.map_err(|error| failures.push(format!("{address}: {error:#}"))).unwrap_or_default();
            for name in ["version", "permission", "in_per_second", "out_per_second", "disk_used", "up_for"] {
                row[name] = found[name].clone();
            }
            rows.push(row);
        }
    }
    show(on.remote.format, &rows.into())?;
    ensure!(failures.is_empty(), "{}", failures.join("; "));
    Ok(())
}

fn figures(client: &mut Client) -> anyhow::Result<Value> {
    let TextTable { table } = client.fetch(request::GET_BROKER_RUNTIME_INFO, &())?;
    let number = |key: &str| table.get(key)?.split(' ').next()?.parse::<f64>().ok();
    // It takes an admin.
    let config = client
        .call(request::GET_BROKER_CONFIG, &(), &[])
        .ok()
        .and_then(|reply| java::read_properties(reply.body).ok());
    let permission = config
        .into_iter()
        .flatten()
        .find(|line| line.key == PERMISSION)
        .and_then(|line| line.value.parse().ok());
    Ok(json!({
        "version": table.get("hypergolVersion").map(|version| format!("hypergol {version}")).or(table.get("brokerVersionDesc").cloned()),
        "permission": permission.map(text::permission),
        "in_per_second": number("putTps").map(f64::round).map(|rate| rate as u64),
        "out_per_second": number("getTransferredTps").or(number("getTransferedTps")).map(|rate| rate.round() as u64),
        "disk_used": number("commitLogDiskRatio").map(|share| format!("{:.0}%", share * 100.0)),
        "up_for": number("bootTimestamp").map(|ms| text::span(hypergol_shards::uring::wall_ms() - ms as i64)),
    }))
}

impl Controls {
    fn set(&self) -> anyhow::Result<()> {
        let pairs = [
            (PERMISSION, self.permission.map(Value::from)),
            (CREATES_TOPICS, self.auto_create_topics.map(Value::from)),
            (CREATES_GROUPS, self.auto_create_groups.map(Value::from)),
            (RETENTION, self.retention.map(Value::from)),
        ];
        let pairs: Map<_, _> =
            pairs.into_iter().filter_map(|(key, value)| Some((key.to_owned(), value?))).collect();
        ensure!(
            !pairs.is_empty(),
            "give --permission, --auto-create-topics, --auto-create-groups or --retention"
        );
        let brokers = self.on.masters()?;
        self.retention
            .iter()
            .try_for_each(|hours| self.consent.ask(&format!("drop all messages older than {hours} hours")))?;
        let body: String = pairs.iter().map(|(key, value)| format!("{key}={value}\n")).collect();
        let rows = brokers.into_iter().map(|mut broker| {
            broker
                .client
                .call(request::UPDATE_BROKER_CONFIG, &(), body.as_bytes())
                .with_context(|| broker.name.clone())?;
            Ok(json!({ "broker": broker.name, "set": pairs }))
        });
        show(self.on.remote.format, &rows.collect::<anyhow::Result<_>>()?)
    }
}
