//! Held messages by id. Ids rise, so sorted chunks fill completely, where a B-tree's nodes stay half empty.

use std::collections::BTreeMap;

use super::Held;
use crate::ids::LogPosition;

const CHUNK_LEN: usize = 128;

/// A chunk's key is at most its first id, and above every id of the chunk before.
#[derive(Debug, Default)]
pub struct Table(BTreeMap<LogPosition, Vec<Held>>);

impl Table {
    pub fn get(&self, id: LogPosition) -> Option<&Held> {
        self.from(id).next().filter(|held| held.id == id)
    }

    /// Those with `id` or a later one, in order.
    pub fn from(&self, id: LogPosition) -> impl Iterator<Item = &Held> {
        let first = self.0.range(..=id).next_back();
        let rest_of_first =
            first.map_or(&[][..], |(_, chunk)| &chunk[chunk.partition_point(|held| held.id < id)..]);
        rest_of_first.iter().chain(
            std::iter::once(()).flat_map(move |()| self.0.range(id + 1..).flat_map(|(_, chunk)| chunk)),
        )
    }

    /// Returns what it replaces.
    pub fn insert(&mut self, held: Held) -> Option<Held> {
        let mut next_chunk = vec![];
        match self.0.range_mut(..=held.id).next_back() {
            Some((_, chunk)) => match chunk.binary_search_by_key(&held.id, |other| other.id) {
                Ok(at) => return Some(std::mem::replace(&mut chunk[at], held)),
                Err(at) if chunk.len() < CHUNK_LEN => chunk.insert(at, held),
                Err(at) => next_chunk.extend([held].into_iter().chain(chunk.drain(at..))),
            },
            None => next_chunk.push(held),
        }
        if !next_chunk.is_empty() {
            self.0.insert(held.id, next_chunk);
        }
        None
    }

    pub fn remove(&mut self, id: LogPosition) -> Option<Held> {
        let (&key, chunk) = self.0.range_mut(..=id).next_back()?;
        let held = chunk.remove(chunk.binary_search_by_key(&id, |held| held.id).ok()?);
        if chunk.is_empty() {
            self.0.remove(&key);
        } else if chunk.len() < chunk.capacity() / 4 {
            chunk.shrink_to_fit();
        }
        Some(held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::held::Sort;
    use crate::log::batch::Extent;

    #[test]
    fn it_behaves_as_a_sorted_map() {
        let (mut table, mut model, mut rng) =
            (Table::default(), BTreeMap::new(), fastrand::Rng::with_seed(1));
        for step in 0..20_000 {
            let id = LogPosition(if rng.bool() { step / 4 } else { rng.u64(..=step / 4) });
            let held = Held::new(
                Sort::Timer,
                Default::default(),
                step as i64,
                Extent { position: id, ..Extent::default() },
            );
            if rng.u8(..4) == 0 {
                assert_eq!(table.remove(id), model.remove(&id));
            } else {
                assert_eq!(table.insert(held), model.insert(id, held));
            }
            let probe = LogPosition(rng.u64(..5000));
            assert_eq!(table.get(probe), model.get(&probe));
            assert!(table.from(probe).take(3).eq(model.range(probe..).map(|(_, held)| held).take(3)));
        }
    }
}
