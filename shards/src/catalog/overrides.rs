//! The settings that an operator has changed at run time. They are stored, so that a restart in the middle
//! of an incident does not undo them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// A value, and the configured one that it replaced. It lapses when the configuration says something else.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Override<T>(Option<(T, T)>);

impl<T: Copy + PartialEq> Override<T> {
    pub fn new(value: T, configured: T) -> Self {
        Self((value != configured).then_some((value, configured)))
    }

    /// The value in force.
    #[inline]
    pub fn over(self, configured: T) -> T {
        self.0.filter(|&(_, replaced)| replaced == configured).map_or(configured, |(value, _)| value)
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Overrides {
    pub permission: Override<u8>,
    pub creates_topics: Override<bool>,
    pub creates_groups: Override<bool>,
    pub retention: Override<Duration>,
}
