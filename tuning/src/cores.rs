//! Lists of cores.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

/// Cores in the kernel's list format, such as `0-3,8`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct CoreList(pub BTreeSet<usize>);

impl FromStr for CoreList {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let mut cores = BTreeSet::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            match (first.trim().parse::<u16>(), last.trim().parse::<u16>()) {
                (Ok(first), Ok(last)) if first <= last => cores.extend(usize::from(first)..=last.into()),
                _ => return Err("expected core numbers and rising ranges, such as 0-3,8"),
            }
        }
        Ok(Self(cores))
    }
}

impl fmt::Display for CoreList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.iter().map(usize::to_string).collect::<Vec<_>>().join(","))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn core_lists_take_ranges_and_spaces() {
        assert_eq!("8, 0-2,1".parse::<CoreList>().unwrap().to_string(), "0,1,2,8");
        assert!(["", "3-1", "a", "1,", "0-99999999"].iter().all(|text| text.parse::<CoreList>().is_err()));
    }
}
