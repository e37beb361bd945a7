//! Which messages a subscription wants.

use hypergol_remoting::properties;
use smallvec::SmallVec;

/// A tag as the index keeps it. Tags may share a hash; clients compare the strings again.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TagHash(pub(crate) u32);

impl TagHash {
    /// FNV-1a. The default value stands for no tag, so no tag hashes to it.
    #[inline]
    pub fn of(tag: &[u8]) -> Self {
        Self(
            tag.iter()
                .fold(0x811c_9dc5, |hash, &byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193))
                .max(1),
        )
    }

    #[inline]
    pub fn in_properties(encoded: &[u8]) -> Self {
        properties::get(encoded, properties::TAGS).map(Self::of).unwrap_or_default()
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub enum Filter {
    #[default]
    All,
    /// Sorted.
    Tags(SmallVec<[TagHash; 4]>),
}

impl Filter {
    /// Reads `*`, or tags joined by `||`.
    pub fn tags(expression: &str) -> Self {
        if matches!(expression.trim(), "" | "*") {
            return Self::All;
        }
        let tags = expression.split("||").map(str::trim).filter(|tag| !tag.is_empty());
        let mut hashes: SmallVec<_> = tags.map(|tag| TagHash::of(tag.as_bytes())).collect();
        hashes.sort_unstable();
        Self::Tags(hashes)
    }

    #[inline]
    pub(crate) fn admits(&self, tag: TagHash) -> bool {
        match self {
            Self::All => true,
            Self::Tags(hashes) => hashes.binary_search(&tag).is_ok(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn untagged_messages_match_only_the_star() {
        let admitted = |expression| {
            [&b"TAGS\x01a"[..], b"TAGS\x01b", b"TAGS\x01c", b""]
                .map(|properties| Filter::tags(expression).admits(TagHash::in_properties(properties)))
        };
        assert_eq!(admitted("*"), [true; 4]);
        assert_eq!(admitted(""), [true; 4]);
        assert_eq!(admitted(" c ||a|| "), [true, false, true, false]);
    }
}
