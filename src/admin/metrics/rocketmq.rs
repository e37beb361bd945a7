//! The metrics that RocketMQ 5 has too, under its names and labels.

use std::collections::BTreeMap;
use std::time::Duration;

use hypergol_remoting::bodies::ConsumeType;
use hypergol_remoting::code::{request, response};
use hypergol_remoting::peer::version_name;
use hypergol_shards::catalog::{Catalog, Topic};
use hypergol_shards::meters::Times;
use hypergol_shards::uring::wall_ms;
use hypergol_shards::{Sort, TopicId};
use tokio::time::timeout;

use super::exposition::Exposition;
use super::exposition::Kind::{Counter, Gauge, Histogram};
use crate::access::{Caller, Right};
use crate::admin::Admin;
use crate::admin::ledger::{Ledger, ReaderTotals};
use crate::admin::queues::{Progress, QueueState, Scope};
use crate::control::Members;
use crate::names;
use crate::refusal::Refusal;

/// Times may need the disk. When that is stuck the rest matters most, so they are left out after this long.
const DISK_PATIENCE: Duration = Duration::from_secs(3);
const STORAGE: [(&str, &str); 2] = [("storage_type", "local"), ("storage_medium", "disk")];
const REMOTING: (&str, &str) = ("protocol_type", "remoting");

struct Scrape<'a, 'b> {
    admin: &'a Admin,
    catalog: &'a Catalog,
    caller: &'a Caller,
    out: &'a mut Exposition<'b>,
}

pub(super) async fn write(admin: &Admin, caller: &Caller, out: &mut Exposition<'_>) -> Result<(), Refusal> {
    let catalog = admin.catalog();
    let mut scrape = Scrape { admin, catalog: &catalog, caller, out };
    scrape.lag().await?;
    scrape.connections().await?;
    let start_ms = timeout(DISK_PATIENCE, admin.log_start_ms()).await.ok().and_then(Result::ok);
    let ledger = admin.ledger().await?;
    scrape.inflow(&ledger);
    scrape.outflow(&ledger);
    scrape.calls(&ledger);
    scrape.storage(&ledger, start_ms);
    Ok(())
}

fn flag(is_so: bool) -> &'static str {
    if is_so { "true" } else { "false" }
}

impl<'a> Scrape<'a, '_> {
    fn topic(&self, id: TopicId) -> Option<&'a Topic> {
        self.catalog.topic_by_id(id).filter(|topic| self.caller.may(Right::Inspect, &topic.name))
    }

    fn inflow(&mut self, ledger: &Ledger) {
        let (admin, mut rows) = (self.admin, Vec::new());
        let topics: Vec<_> =
            admin.paced(&ledger.topics).filter_map(|(&id, totals)| Some((self.topic(id)?, totals))).collect();
        for (topic, totals) in admin.paced(&topics) {
            let is_system = flag(admin.settings().is_built_in(&topic.name));
            rows.extend(totals.sizes.iter().map(|(sort, sizes)| {
                ([("topic", &*topic.name), ("message_type", sort.name()), ("is_system", is_system)], sizes)
            }));
        }
        let out = self.out.family("rocketmq_messages_in_total", Counter, "Messages stored");
        rows.iter().for_each(|(labels, sizes)| out.sample(labels, sizes.count));
        out.family("rocketmq_throughput_in_total", Counter, "Bytes of the records stored");
        rows.iter().for_each(|(labels, sizes)| out.sample(labels, sizes.sum));
        out.family("rocketmq_message_size", Histogram, "Bytes of each record stored");
        rows.iter().for_each(|(labels, sizes)| out.histogram(labels, sizes, 1.0));

        let decided = || topics.iter().filter(|(_, totals)| totals.decisions != Default::default());
        out.family("rocketmq_commit_messages_total", Counter, "Transactions committed");
        decided().for_each(|(topic, totals)| out.sample(&[("topic", &topic.name)], totals.decisions.commits));
        out.family("rocketmq_rollback_messages_total", Counter, "Transactions rolled back");
        decided()
            .for_each(|(topic, totals)| out.sample(&[("topic", &topic.name)], totals.decisions.rollbacks));
    }

    fn outflow(&mut self, ledger: &Ledger) {
        let rows = self.admin.paced(&ledger.readers).filter_map(|(&(group, topic), totals)| {
            let group =
                self.catalog.group_by_id(group).filter(|group| self.caller.may(Right::Group, &group.name))?;
            let topic = &*self.topic(topic)?.name;
            let is_system =
                flag(self.admin.settings().is_built_in(topic) || names::is_system_group(&group.name));
            Some(([("topic", topic), ("consumer_group", &*group.name), ("is_system", is_system)], totals))
        });
        let rows: Vec<_> = rows.collect();
        let mut each = |name, help, value: fn(&ReaderTotals) -> u64| {
            self.out.family(name, Counter, help);
            rows.iter().for_each(|(labels, totals)| self.out.sample(labels, value(totals)));
        };
        each("rocketmq_messages_out_total", "Messages pulled", |totals| totals.got.total.messages);
        each("rocketmq_throughput_out_total", "Bytes of the records pulled", |totals| totals.got.total.bytes);
        each("rocketmq_send_to_dlq_messages_total", "Messages that became dead letters", |totals| {
            totals.dead_letters
        });
    }

    async fn lag(&mut self) -> Result<(), Refusal> {
        let admin = self.admin;
        let all = admin.progress(&admin.readers(self.catalog, self.caller, Scope::All).await?).await?;
        let times = async |offset| timeout(DISK_PATIENCE, admin.oldest_times(&all, offset)).await.ok()?.ok();
        let (unconsumed, unpulled) =
            (times(QueueState::position as fn(&QueueState) -> u64).await, times(QueueState::pulled).await);
        let age = |times: &Option<Vec<Option<i64>>>, number: usize| {
            Some(times.as_ref()?[number].map_or(0, |time_ms| (wall_ms() - time_ms).max(0) as u64))
        };
        let mut each = |name, help, value: &dyn Fn(usize, &Progress<'_>) -> Option<u64>| {
            self.out.family(name, Gauge, help);
            for (number, progress) in all.iter().enumerate() {
                let (topic, group) = (&*progress.topic.name, &*progress.group.name);
                let is_system = flag(admin.settings().is_built_in(topic) || names::is_system_group(group));
                let is_retry = flag(topic.starts_with(names::RETRY_PREFIX));
                let labels = [
                    ("topic", topic),
                    ("consumer_group", group),
                    ("is_retry", is_retry),
                    ("is_system", is_system),
                ];
                value(number, progress).into_iter().for_each(|value| self.out.sample(&labels, value));
            }
        };
        each("rocketmq_consumer_lag_messages", "Messages not consumed", &|_, progress| Some(progress.lag()));
        each("rocketmq_consumer_inflight_messages", "Of those, the ones pulled", &|_, progress| {
            Some(progress.in_flight())
        });
        each("rocketmq_consumer_ready_messages", "Of those, the ones not pulled", &|_, progress| {
            Some(progress.lag() - progress.in_flight())
        });
        each(
            "rocketmq_consumer_lag_latency_milliseconds",
            "Age of the oldest message not consumed",
            &|number, _| age(&unconsumed, number),
        );
        each(
            "rocketmq_consumer_queueing_latency_milliseconds",
            "Age of the oldest message not pulled",
            &|number, _| age(&unpulled, number),
        );
        Ok(())
    }

    async fn connections(&mut self) -> Result<(), Refusal> {
        let (mut producers, mut consumers) = (BTreeMap::<_, u64>::new(), BTreeMap::<_, u64>::new());
        for (_, client, _) in self.admin.paced(self.admin.members(Members::all_producers).await?) {
            *producers.entry((client.language.to_lowercase(), client.version)).or_default() += 1;
        }
        for (group, members) in self.admin.paced(self.admin.online_groups(Members::of_group).await?) {
            for member in members.iter().filter(|_| self.caller.may(Right::Group, &group)) {
                let kind = (
                    group.clone(),
                    member.consume_type,
                    member.client.language.to_lowercase(),
                    member.client.version,
                );
                *consumers.entry(kind).or_default() += 1;
            }
        }
        let out = self.out.family(
            "rocketmq_producer_connections",
            Gauge,
            "Connections, once for each producer group",
        );
        for ((language, version), count) in producers {
            out.sample(
                &[("language", &language), ("version", &version_name(version).to_lowercase()), REMOTING],
                count,
            );
        }
        out.family("rocketmq_consumer_connections", Gauge, "Members of consumer groups");
        for ((group, consume_type, language, version), count) in consumers {
            let labels = [
                ("consumer_group", &*group),
                ("consume_mode", if consume_type == ConsumeType::Push { "push" } else { "pull" }),
                ("language", &language),
                ("version", &version_name(version).to_lowercase()),
                ("is_system", flag(names::is_system_group(&group))),
                REMOTING,
            ];
            out.sample(&labels, count);
        }
        Ok(())
    }

    fn calls(&mut self, ledger: &Ledger) {
        let mut calls = BTreeMap::<_, Times>::new();
        ledger
            .cores
            .iter()
            .flat_map(|core| &core.calls)
            .for_each(|(kind, times)| calls.entry(kind).or_default().add(times));
        self.out.family(
            "rocketmq_rpc_latency_milliseconds",
            Histogram,
            "From reading a request to having its reply",
        );
        let named = |name: Option<&str>, code: i32| name.map_or_else(|| code.to_string(), str::to_lowercase);
        for (kind, times) in calls {
            let labels = [
                ("request_code", &*named(request::name(kind.request), kind.request)),
                ("response_code", &named(response::name(kind.response), kind.response)),
                ("is_long_polling", flag(kind.is_long_poll)),
                ("result", if kind.is_oneway { "oneway" } else { "success" }),
                REMOTING,
            ];
            self.out.histogram(&labels, &times, 1000.0);
        }
    }

    fn storage(&mut self, ledger: &Ledger, start_ms: Option<Option<i64>>) {
        let held = |sort| {
            let mut counts = BTreeMap::<&str, u64>::new();
            let all = self.admin.paced(ledger.shards.iter().flat_map(|shard| &shard.vitals.held));
            for (topic, count) in
                all.filter_map(|(&(id, of), count)| Some((self.topic(id).filter(|_| of == sort)?, count)))
            {
                *counts.entry(&topic.name).or_default() += count;
            }
            counts
        };
        let (timers, halves) = (held(Sort::Timer), held(Sort::Half));
        let out =
            self.out.family("rocketmq_timing_messages", Gauge, "Delayed messages and retries that wait");
        timers
            .into_iter()
            .for_each(|(topic, count)| out.sample(&[("topic", topic), STORAGE[0], STORAGE[1]], count));
        out.family("rocketmq_half_messages", Gauge, "Open transactions");
        halves.into_iter().for_each(|(topic, count)| out.sample(&[("topic", topic)], count));

        out.family("rocketmq_storage_size_bytes", Gauge, "Segments and their indexes")
            .sample(&STORAGE, ledger.sum(|vitals| vitals.stored_bytes));
        out.family("rocketmq_storage_flush_behind_bytes", Gauge, "Written and not yet durable")
            .sample(&STORAGE, ledger.sum(|vitals| vitals.unsynced_bytes));
        out.family(
            "rocketmq_storage_dispatch_behind_bytes",
            Gauge,
            "Always 0, since a commit indexes what it stores",
        )
        .sample(&STORAGE, 0);
        out.family("rocketmq_storage_message_reserve_time_milliseconds", Gauge, "Age of the oldest data");
        start_ms.into_iter().for_each(|start_ms| {
            out.sample(&STORAGE, start_ms.map_or(0, |start_ms| (wall_ms() - start_ms).max(0)))
        });
        out.family("rocketmq_topic_number", Gauge, "Topics").sample(&[], self.catalog.topic_count());
        out.family("rocketmq_consumer_group_number", Gauge, "Consumer groups")
            .sample(&[], self.catalog.group_count());
        out.family("rocketmq_broker_permission", Gauge, "4 if readable, plus 2 if writable")
            .sample(&[], self.admin.settings().controls(self.catalog).permission);
    }
}
