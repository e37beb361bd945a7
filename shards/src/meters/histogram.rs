//! Counts in a few fixed buckets, as Prometheus wants them.

/// In microseconds. It has RocketMQ's edges, with finer ones below and between.
pub type Times = Histogram<18>;
/// In bytes, with RocketMQ's edges.
pub type MessageSizes = Histogram<6>;
/// In bytes.
pub type BatchSizes = Histogram<7>;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Histogram<const N: usize> {
    edges: &'static [u64; N],
    counts: [u64; N],
    /// With those past the last edge.
    pub count: u64,
    pub sum: u64,
    pub max: u64,
}

impl Default for Times {
    fn default() -> Self {
        Self::new(&[
            50, 100, 200, 300, 500, 700, 1000, 1500, 2000, 3000, 5000, 7000, 10_000, 30_000, 100_000,
            1_000_000, 2_000_000, 3_000_000,
        ])
    }
}

impl Default for MessageSizes {
    fn default() -> Self {
        Self::new(&[1 << 10, 4 << 10, 512 << 10, 1 << 20, 2 << 20, 4 << 20])
    }
}

impl Default for BatchSizes {
    fn default() -> Self {
        Self::new(&[1 << 10, 4 << 10, 16 << 10, 64 << 10, 256 << 10, 1 << 20, 4 << 20])
    }
}

impl<const N: usize> Histogram<N> {
    fn new(edges: &'static [u64; N]) -> Self {
        Self { edges, counts: [0; N], count: 0, sum: 0, max: 0 }
    }

    #[inline]
    pub fn record(&mut self, value: u64) {
        if let Some(bucket) = self.edges.iter().position(|&edge| value <= edge) {
            self.counts[bucket] += 1;
        }
        (self.count, self.sum, self.max) = (self.count + 1, self.sum + value, self.max.max(value));
    }

    pub fn add(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        (self.count, self.sum, self.max) =
            (self.count + other.count, self.sum + other.sum, self.max.max(other.max));
    }

    /// What has been recorded since it was `earlier`. The maximum stays that of all.
    pub fn since(&self, earlier: &Self) -> Self {
        let counts = std::array::from_fn(|bucket| self.counts[bucket] - earlier.counts[bucket]);
        Self { counts, count: self.count - earlier.count, sum: self.sum - earlier.sum, ..*self }
    }

    /// Each edge, and how many values are at or below it.
    pub fn cumulative(&self) -> impl Iterator<Item = (u64, u64)> {
        self.edges.iter().zip(self.counts).scan(0, |below, (&edge, count)| {
            *below += count;
            Some((edge, *below))
        })
    }

    pub fn mean(&self) -> Option<f64> {
        (self.count > 0).then(|| self.sum as f64 / self.count as f64)
    }

    /// Takes the values of a bucket to be spread evenly.
    pub fn quantile(&self, quantile: f64) -> Option<f64> {
        let (rank, mut lower) = (self.count as f64 * quantile, (0.0, 0.0));
        for (edge, below) in self.cumulative().map(|(edge, below)| (edge as f64, below as f64)) {
            if below >= rank && below > lower.1 {
                return Some(lower.0 + (edge - lower.0) * (rank - lower.1) / (below - lower.1));
            }
            lower = (edge, below);
        }
        (self.count > 0).then_some(self.max as f64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_edge_belongs_to_its_bucket_and_quantiles_lie_within_theirs() {
        let mut times = Times::default();
        assert_eq!(times.quantile(0.5), None);
        [100, 150, 160, 9_000_000].into_iter().for_each(|value| times.record(value));
        assert_eq!(times.cumulative().take(3).collect::<Vec<_>>(), [(50, 0), (100, 1), (200, 3)]);
        assert_eq!([0.5, 0.99].map(|quantile| times.quantile(quantile)), [Some(150.0), Some(9e6)]);

        let earlier = times;
        times.add(&earlier);
        assert_eq!(times.since(&earlier), earlier);
    }
}
