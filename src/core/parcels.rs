//! Requests on their way to shards, gathered so that each shard gets them in one hand-over.

use bytes::{Bytes, BytesMut};
use hypergol_shards::{Append, Content, Request, ShardId, Ticket};

/// Beside a longer payload, a count that two cores share costs nothing.
const MAX_MOVED_BYTES: usize = 4096;

pub type Parcel = Vec<(Ticket, Request)>;

#[derive(Default)]
pub struct Parcels {
    by_shard: Vec<Parcel>,
    filled: Vec<ShardId>,
}

impl Parcels {
    #[inline]
    pub fn push(&mut self, shard: ShardId, ticket: Ticket, request: Request) {
        let number = usize::from(shard.0);
        if number >= self.by_shard.len() {
            self.by_shard.resize_with(number + 1, Vec::new);
        }
        if self.by_shard[number].is_empty() {
            self.filled.push(shard);
        }
        self.by_shard[number].push((ticket, request));
    }

    /// `deliver` must empty each parcel.
    pub(super) fn send(&mut self, mut deliver: impl FnMut(ShardId, &mut Parcel)) {
        self.filled.drain(..).for_each(|id| deliver(id, &mut self.by_shard[usize::from(id.0)]));
    }
}

fn small_payloads(parcel: &mut Parcel) -> impl Iterator<Item = &mut Bytes> {
    let payloads = parcel.iter_mut().filter_map(|(_, request)| match request {
        Request::Append(Append { content: Content::One { body, properties, .. }, .. }) => {
            Some([body, properties])
        }
        _ => None,
    });
    payloads.flatten().filter(|payload| payload.len() <= MAX_MOVED_BYTES)
}

/// Moves the payloads into a buffer of their own. As slices of this core's buffers, they would have the
/// other core count down the very reference counts that this one is counting up.
pub(super) fn pack_for_another_core(parcel: &mut Parcel) {
    let mut buffer = BytesMut::with_capacity(small_payloads(parcel).map(|payload| payload.len()).sum());
    small_payloads(parcel).for_each(|payload| buffer.extend_from_slice(payload));
    let mut buffer = buffer.freeze();
    small_payloads(parcel).for_each(|payload| *payload = buffer.split_to(payload.len()));
}
