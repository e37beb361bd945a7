//! Cutting the logs of a running broker at one moment, without its help.
//!
//! A batch is stamped before it is written, and has effects only after. So if one batch has led to another, on
//! whatever shard, the first has the earlier stamp, and all batches stamped before a time are a state that
//! the broker could have crashed in.

use std::io;

use crate::error::StoreError;
use crate::host::{Disk, File};
use crate::ids::LogPosition;
use crate::log::scan::{Found, Scanner};
use crate::log::segment;

/// The first bytes of a segment, which never change while it has its name.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stretch {
    pub name: String,
    /// Tells it from another of that name.
    pub salt: u64,
    pub len: u64,
}

/// The segments of a log, some time before the cut.
#[derive(Debug)]
pub struct Listing(Vec<LogPosition>);

impl Listing {
    pub async fn of(disk: &impl Disk) -> io::Result<Self> {
        Ok(Self(segment::bases(&disk.list().await?)))
    }

    /// The log as it was just before `cut_ms`, which must be past. `NotFound` means that a segment has been
    /// dropped meanwhile. `pace` is told of each batch that is read.
    pub async fn cut<D: Disk>(
        self,
        disk: &D,
        cut_ms: i64,
        mut pace: impl FnMut(u64),
    ) -> Result<Vec<Stretch>, StoreError> {
        let Self(mut bases) = self;
        let (closed_count, last_listed) = (bases.len().saturating_sub(1), bases.last().copied());
        bases.extend(Self::of(disk).await?.0.into_iter().filter(|&base| Some(base) > last_listed));

        let mut stretches = Vec::new();
        for (number, &base) in bases.iter().enumerate() {
            let (file, header) = segment::open(disk, base).await?;
            let (end, is_last) = if number < closed_count {
                (segment::open(disk, bases[number + 1]).await?.1.previous.end, false)
            } else {
                end_before(Scanner::among(disk, &bases, number).await?, cut_ms, &mut pace).await?
            };
            // A repair may have taken out the segment after it.
            let len = (end - base).min(file.size().await?);
            stretches.push(Stretch { name: segment::name(base), salt: header.salt, len });
            if is_last {
                break;
            }
        }
        Ok(stretches)
    }
}

/// Where the batches from before `cut_ms` end, and whether there are later ones.
async fn end_before<D: Disk>(
    mut scanner: Scanner<'_, D>,
    cut_ms: i64,
    pace: &mut impl FnMut(u64),
) -> io::Result<(LogPosition, bool)> {
    let mut end = scanner.tip().end;
    while let Some(found) = scanner.next().await? {
        match found {
            Found::Batch(batch) if batch.header.stamp.time_ms >= cut_ms => return Ok((end, true)),
            Found::Batch(batch) => {
                pace(batch.header.len.into());
                end = batch.end();
            }
            // It is copied as it is, unless it is only what the broker wrote while we read.
            Found::Damage(_) => {}
        }
    }
    Ok((end, false))
}
