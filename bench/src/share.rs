//! One load core's share of a load. It has queues of its own, so it can check its messages alone.

use crate::consumer::Consumer;
use crate::ledger::Ledger;
use crate::link::{Endpoint, Link, Poller, Token};
use crate::producer::Producer;
use crate::scenario::{Consume, Load, MATCH_ONE_IN};

/// Every `count`th queue and connection of a load, from `number` on.
#[derive(Debug, Clone, Copy)]
pub struct Part<'a> {
    pub load: &'a Load,
    number: u16,
    count: u16,
}

impl<'a> Part<'a> {
    /// As many parts as there are cores, unless there are fewer queues or connections.
    pub fn all_of(load: &'a Load, cores: usize) -> impl ExactSizeIterator<Item = Self> {
        let count = usize::from(load.queues.min(load.connections)).min(cores) as u16;
        (0..count).map(move |number| Self { load, number, count })
    }

    pub fn connections(self) -> u16 {
        (self.load.connections - self.number).div_ceil(self.count)
    }

    #[inline]
    pub fn queue_id(self, queue: u16) -> i32 {
        (queue * self.count + self.number).into()
    }

    pub fn rate(self) -> Option<f64> {
        self.load.rate.map(|rate| rate.get() as f64 / f64::from(self.count))
    }
}

pub struct Share<'a> {
    pub part: Part<'a>,
    pub ledger: Ledger,
    pub producer: Producer<'a>,
    pub consumer: Option<Consumer<'a>>,
    start_offsets: Vec<u64>,
    /// Its place among its worker's shares.
    number: usize,
}

impl<'a> Share<'a> {
    /// `queue_ends` are those of the whole topic.
    pub fn connect(
        part: Part<'a>,
        queue_ends: &[u64],
        broker: Endpoint<'_>,
        poller: &Poller,
        number: usize,
    ) -> anyhow::Result<Self> {
        let own_ends = queue_ends.iter().copied().skip(part.number.into()).step_by(part.count.into());
        let start_offsets: Vec<u64> = own_ends.collect();
        Ok(Self {
            part,
            ledger: Ledger::new(part.load.size, part.load.filter.map_or(1, |_| MATCH_ONE_IN)),
            producer: Producer::connect(part, broker, poller, number, start_offsets.clone())?,
            consumer: None,
            start_offsets,
            number,
        })
    }

    /// Consumes from the first message on, also if it has done so before.
    pub fn consume(&mut self, broker: Endpoint<'_>, poller: &Poller) -> anyhow::Result<()> {
        let consumer = match &mut self.consumer {
            Some(consumer) => consumer,
            none => {
                let link = Link::connect(broker, poller, Token { share: self.number, producer: None })?;
                none.insert(Consumer::new(self.part, link))
            }
        };
        // Held messages may still be on their way to the queues.
        let is_backlog = self.part.load.consume == Consume::After && !self.part.load.kind.is_held();
        consumer.start(&self.start_offsets, is_backlog.then_some(&self.producer.queue_ends), poller)
    }

    pub fn lag(&self) -> u64 {
        self.consumer.as_ref().map_or(0, |consumer| consumer.lag(&self.producer.queue_ends))
    }
}
