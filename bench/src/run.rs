//! One run: warm up, measure, collect the last replies, consume what is left, and reconcile.

use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Context, ensure};
use hypergol_remoting::client::Client;
use indicatif::{ProgressBar, ProgressStyle};

use crate::args::{Args, Consume, Kind};
use crate::consumer::Consumer;
use crate::ledger::Ledger;
use crate::link::{Link, Poller};
use crate::producer::Producer;
use crate::report::{BrokerUsage, Flow, Report};
use crate::{lookups, usage};

/// After this long without a reply or a message, whatever is outstanding counts as lost.
const PATIENCE: Duration = Duration::from_secs(10);
const REDRAW_INTERVAL: Duration = Duration::from_millis(100);

struct Run<'a> {
    args: &'a Args,
    start: Instant,
    window: Range<Duration>,
    poller: Poller,
    ready: Vec<usize>,
    ledger: Ledger,
    producer: Producer<'a>,
    consumer: Option<Consumer<'a>>,
    bar: ProgressBar,
    redraw_at: Duration,
}

pub fn run(args: &Args) -> anyhow::Result<Report> {
    ensure!(
        args.size * usize::from(args.batch) <= 8 << 20,
        "--size times --batch must be at most 8MiB, to fit in a frame"
    );
    ensure!(args.batch == 1 || args.kind == Kind::Plain, "only plain messages can be sent in batches");
    if let Some(id) = args.core {
        ensure!(core_affinity::set_for_current(core_affinity::CoreId { id }), "cannot run on core {id}");
    }
    let (broker, start_offsets) = prepare_topic(args)?;
    let poller = Poller::new()?;
    let mut producer = Producer::connect(args, &broker, &poller, start_offsets.clone())?;
    let start = producer.start_clock()?;
    let bar = ProgressBar::no_length()
        .with_style(ProgressStyle::with_template("{msg:10} {wide_bar} {percent:>3}%")?);
    let mut run = Run {
        args,
        start,
        window: args.warmup..args.warmup + args.duration,
        poller,
        ready: Vec::new(),
        ledger: Ledger::new(args.size),
        producer,
        consumer: None,
        bar,
        redraw_at: Duration::ZERO,
    };
    let start_consumer = |run: &mut Run<'_>| {
        let link = Link::connect(&broker, &run.poller, args.connections.into())?;
        run.consumer = Some(Consumer::start(run.args, link, start_offsets.clone(), &run.poller)?);
        anyhow::Ok(())
    };

    if args.consume == Consume::Live {
        start_consumer(&mut run)?;
    }
    run.send_until(run.window.start, "warming up")?;
    let cpu_times = || {
        anyhow::Ok((usage::cpu_time(std::process::id())?, args.broker_pid.map(usage::cpu_time).transpose()?))
    };
    let before = cpu_times()?;
    run.send_until(run.window.end, "measuring")?;
    let after = cpu_times()?;
    let resident_bytes = args.broker_pid.map(usage::resident_bytes).transpose()?;
    run.finish_sending()?;

    let drain_start = Instant::now();
    if args.consume == Consume::After {
        start_consumer(&mut run)?;
    }
    run.finish_consuming()?;
    let drain_time = drain_start.elapsed();
    run.bar.finish_and_clear();
    let lookups = lookups::run(args, &broker, &run.producer, &mut run.ledger)?;

    let sent = &run.producer.measured;
    let broker =
        before.1.zip(after.1).zip(resident_bytes).map(|((before, after), resident_bytes)| BrokerUsage {
            cpu_us_per_message: (after - before).as_secs_f64() * 1e6 / sent.messages as f64,
            resident_bytes,
        });
    Ok(Report {
        workload: args.clone(),
        sent: Flow::new(sent.messages, args.duration, sent.latency()),
        consumed: run.consumer.as_ref().map(|consumer| match args.consume {
            Consume::Live => {
                Flow::new(consumer.measured.messages, args.duration, consumer.measured.latency())
            }
            _ => Flow::new(consumer.total, drain_time, None),
        }),
        verified: run.consumer.as_ref().map_or(0, |consumer| consumer.total),
        early: run.consumer.as_ref().map_or(0, |consumer| consumer.early),
        lookups,
        faults: run.ledger.faults,
        load_cpu: (after.0 - before.0).div_duration_f64(args.duration),
        broker,
    })
}

/// Returns the broker's address, and where each queue ends now.
fn prepare_topic(args: &Args) -> anyhow::Result<(String, Vec<u64>)> {
    let mut namesrv = Client::connect(&args.namesrv)?;
    let address = namesrv.masters()?.into_iter().next().context("the name server knows no broker")?;
    let mut broker = Client::connect(&address)?;
    let existing = namesrv.route(&args.topic)?.into_iter().find(|share| share.address == address);
    // Never fewer queues than there are, which would hide someone's messages.
    if existing.as_ref().is_none_or(|share| share.readable.min(share.writable) < args.queues.into()) {
        let queues = existing.map_or(0, |share| share.readable.max(share.writable) as u16).max(args.queues);
        broker
            .create_topic(&args.topic, queues)
            .with_context(|| format!("cannot create the topic {}", args.topic))?;
    }
    let ends = (0..args.queues).map(|queue| Ok(broker.max_offset(&args.topic, queue.into())? as u64));
    Ok((address, ends.collect::<anyhow::Result<_>>()?))
}

impl Run<'_> {
    fn send_until(&mut self, end: Duration, phase: &'static str) -> anyhow::Result<()> {
        self.bar.set_message(phase);
        self.bar.set_length(self.window.end.as_millis() as u64);
        if self.args.rate.is_none() {
            for token in 0..self.args.connections.into() {
                self.producer.fill(token, self.start.elapsed(), &mut self.ledger, &self.poller)?;
            }
        }
        loop {
            let now = self.start.elapsed();
            if now >= end {
                return Ok(());
            }
            self.show_progress(now, now.as_millis() as u64);
            let next_due = match self.args.rate {
                Some(rate) => self.producer.catch_up(rate.get(), now, &mut self.ledger, &self.poller)?,
                None => None,
            };
            self.turn(next_due.unwrap_or(end).min(end), self.args.rate.is_none())?;
        }
    }

    fn finish_sending(&mut self) -> anyhow::Result<()> {
        self.turn_while(|run| (run.producer.unanswered() > 0).then_some(run.producer.unanswered() as u64))?;
        self.ledger.faults.add("sends never answered", self.producer.unanswered() as u64);
        if let Some(rate) = self.args.rate {
            // An open loop that fell behind has not offered the load that was asked for.
            let due = (self.window.end.as_secs_f64() * rate.get() as f64) as u64;
            self.ledger.faults.add(
                "due but never sent",
                Some(due.saturating_sub(self.ledger.issued()))
                    .filter(|&unsent| unsent > due / 100)
                    .unwrap_or(0),
            );
        }
        Ok(())
    }

    fn finish_consuming(&mut self) -> anyhow::Result<()> {
        if self.consumer.is_some() {
            self.bar.set_message("consuming");
            self.bar.set_length(self.ledger.issued());
            self.turn_while(|run| {
                let consumer =
                    run.consumer.as_ref().filter(|consumer| !consumer.has_reached(&run.producer.queue_ends));
                let total = consumer?.total;
                run.show_progress(run.start.elapsed(), total);
                Some(total)
            })?;
            self.ledger.reconcile();
        }
        Ok(())
    }

    /// Handles replies while `progress` gives a count, and that count keeps changing.
    fn turn_while(&mut self, progress: impl Fn(&mut Self) -> Option<u64>) -> anyhow::Result<()> {
        let (mut last_count, mut give_up_at) = (None, Duration::ZERO);
        while let Some(count) = progress(self) {
            let now = self.start.elapsed();
            if last_count.replace(count) != Some(count) {
                give_up_at = now + PATIENCE + self.args.hold();
            } else if now >= give_up_at {
                break;
            }
            self.turn(give_up_at, false)?;
        }
        Ok(())
    }

    /// Waits until `deadline` at most, and serves the connections that are ready.
    fn turn(&mut self, deadline: Duration, refill: bool) -> anyhow::Result<()> {
        self.poller.wait(deadline.saturating_sub(self.start.elapsed()), &mut self.ready)?;
        for token in self.ready.drain(..) {
            let now = self.start.elapsed();
            if let Some(consumer) =
                self.consumer.as_mut().filter(|_| token == usize::from(self.args.connections))
            {
                consumer.receive(now, &self.window, &mut self.ledger, &self.poller)?;
                continue;
            }
            self.producer.receive(token, now, &self.window, &mut self.ledger)?;
            if refill {
                self.producer.fill(token, self.start.elapsed(), &mut self.ledger, &self.poller)?;
            } else {
                self.producer.flush(token, &self.poller)?;
            }
        }
        Ok(())
    }

    fn show_progress(&mut self, now: Duration, position: u64) {
        if now >= self.redraw_at {
            self.redraw_at = now + REDRAW_INTERVAL;
            self.bar.set_position(position);
        }
    }
}
