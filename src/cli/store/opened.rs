//! A shard that a command has recovered, with no broker around it.

use std::rc::Rc;

use hypergol_shards::catalog::SharedCatalog;
use hypergol_shards::uring::{Folder, SystemClock};
use hypergol_shards::{Config, Outbox, Outcome, Request, Shard, ShardId, StoreError, Ticket};

use crate::server::folder::DataFolder;

pub struct OpenedShard {
    shard: Shard<Folder, SystemClock>,
    outbox: Rc<Outbox>,
}

impl OpenedShard {
    pub async fn open(folder: &DataFolder, id: ShardId, catalog: SharedCatalog) -> Result<Self, StoreError> {
        let (disk, outbox) = (Folder::new(folder.shard_path(id)), Rc::new(Outbox::default()));
        let shard =
            Shard::open(Config::offline(id), disk, SystemClock::default(), catalog, Rc::clone(&outbox))
                .await?;
        Ok(Self { shard, outbox })
    }

    /// The outcomes come as they are ready. Unless the shard runs, it answers only what it has in memory.
    pub async fn ask(&self, requests: Vec<Request>) -> Vec<Outcome> {
        let (count, mut outcomes, mut fresh) = (requests.len(), Vec::new(), Vec::new());
        self.shard.submit(requests.into_iter().map(|request| (Ticket::default(), request)));
        while outcomes.len() < count {
            self.outbox.take(&mut fresh).await;
            outcomes.extend(
                fresh.drain(..).filter(|answer| answer.ticket != Ticket::NOBODY).map(|answer| answer.outcome),
            );
        }
        outcomes
    }

    /// Runs the shard until it has answered.
    pub async fn carry_out(self, requests: Vec<Request>) -> Result<Vec<Outcome>, StoreError> {
        let ask_and_stop = async {
            let outcomes = self.ask(requests).await;
            self.shard.stop();
            outcomes
        };
        let (ended, outcomes) = futures::join!(self.shard.run(), ask_and_stop);
        ended.map(|()| outcomes)
    }
}
