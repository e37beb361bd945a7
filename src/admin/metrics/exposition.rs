//! Prometheus's text format, written in chunks so that no step takes long however many series there are.

use std::fmt::{Display, Write};

use hypergol_shards::meters::Histogram;
use hypergol_tuning::Courtesy;

const CHUNK_BYTES: usize = 32 << 10;

pub type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Debug, Clone, Copy)]
pub enum Kind {
    Counter,
    Gauge,
    Histogram,
}

pub struct Exposition<'a> {
    courtesy: &'a Courtesy,
    chunks: Vec<String>,
    /// The labels of every series, encoded.
    common: String,
    family: &'static str,
    /// The labels of the series being written.
    labels: String,
}

impl<'a> Exposition<'a> {
    pub fn new(courtesy: &'a Courtesy, common: Labels<'_>) -> Self {
        let mut encoded = String::new();
        encode(&mut encoded, common);
        Self { courtesy, chunks: Vec::new(), common: encoded, family: "", labels: String::new() }
    }

    /// The series that follow are of this family.
    pub fn family(&mut self, name: &'static str, kind: Kind, help: &str) -> &mut Self {
        self.family = name;
        let kind = format!("{kind:?}").to_lowercase();
        let _ = writeln!(self.chunk(), "# HELP {name} {help}\n# TYPE {name} {kind}");
        self
    }

    pub fn sample(&mut self, labels: Labels<'_>, value: impl Display) {
        self.set_labels(labels);
        self.line("", "", value);
    }

    /// `unit` is how many of the histogram's units make one of the family's.
    pub fn histogram<const N: usize>(&mut self, labels: Labels<'_>, histogram: &Histogram<N>, unit: f64) {
        self.set_labels(labels);
        for (edge, count) in histogram.cumulative() {
            // As Java writes them, with `.0` after a whole number, so that queries by `le` carry over.
            self.line("_bucket", format_args!(",le=\"{:?}\"", edge as f64 / unit), count);
        }
        self.line("_bucket", ",le=\"+Inf\"", histogram.count);
        self.line("_count", "", histogram.count);
        self.line("_sum", "", histogram.sum as f64 / unit);
    }

    pub fn finish(self) -> Vec<String> {
        self.chunks
    }

    fn set_labels(&mut self, labels: Labels<'_>) {
        self.courtesy.offer();
        self.labels.clone_from(&self.common);
        encode(&mut self.labels, labels);
    }

    fn line(&mut self, suffix: &str, last_label: impl Display, value: impl Display) {
        let (family, labels) = (self.family, std::mem::take(&mut self.labels));
        let _ = writeln!(self.chunk(), "{family}{suffix}{{{labels}{last_label}}} {value}");
        self.labels = labels;
    }

    fn chunk(&mut self) -> &mut String {
        if self.chunks.last().is_none_or(|chunk| chunk.len() >= CHUNK_BYTES) {
            self.chunks.push(String::with_capacity(CHUNK_BYTES + 1024));
        }
        self.chunks.last_mut().expect("just pushed")
    }
}

fn encode(out: &mut String, labels: Labels<'_>) {
    for (name, value) in labels {
        out.extend([if out.is_empty() { "" } else { "," }, name, "=\""]);
        for character in value.chars() {
            match character {
                '\\' | '"' | '\n' => out.extend(character.escape_default()),
                _ => out.push(character),
            }
        }
        out.push('"');
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_one_value_whatever_it_holds() {
        let courtesy = Courtesy::default();
        let mut out = Exposition::new(&courtesy, &[("a", "1")]);
        out.family("m", Kind::Gauge, "Help").sample(&[("b", "\"} 1\nx\\中")], 2);
        assert_eq!(
            out.finish().concat(),
            "# HELP m Help\n# TYPE m gauge\nm{a=\"1\",b=\"\\\"} 1\\nx\\\\中\"} 2\n"
        );
    }
}
