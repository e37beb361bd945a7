//! Prometheus's text format. The text is many times the size of its figures, so it is made as it is sent.

use std::fmt::{Display, Write};
use std::rc::Rc;

use hypergol_shards::meters::Histogram;

/// Making and sending one takes some tens of microseconds.
const CHUNK_BYTES: usize = 16 << 10;

pub type Labels<'a> = &'a [(&'a str, &'a str)];

/// The encoded labels of each series, with the figures from which one or more families take their values.
pub struct Rows<T>(Rc<Vec<(String, T)>>);

impl<T> Rows<T> {
    pub fn new<'a, L: AsRef<[(&'a str, &'a str)]>>(rows: impl IntoIterator<Item = (L, T)>) -> Self {
        Self(Rc::new(rows.into_iter().map(|(labels, figures)| (encode(labels.as_ref()), figures)).collect()))
    }

    pub fn one(labels: Labels<'_>, figures: T) -> Self {
        Self::new([(labels, figures)])
    }
}

/// Appends the next series, and says whether there was one.
type Family = Box<dyn FnMut(&mut String) -> bool>;

/// As an iterator it gives the text.
pub struct Exposition {
    /// The labels of every series.
    common: String,
    families: std::collections::VecDeque<Family>,
}

impl Exposition {
    /// There must be at least one label.
    pub fn new(common: Labels<'_>) -> Self {
        Self { common: encode(common)[1..].to_owned(), families: Default::default() }
    }

    pub fn counter<T: 'static, V: Display>(
        &mut self,
        name: &'static str,
        help: &str,
        rows: &Rows<T>,
        value: impl Fn(&T) -> V + 'static,
    ) {
        self.scalars(name, "counter", help, rows, move |figures| Some(value(figures)));
    }

    pub fn gauge<T: 'static, V: Display>(
        &mut self,
        name: &'static str,
        help: &str,
        rows: &Rows<T>,
        value: impl Fn(&T) -> V + 'static,
    ) {
        self.gauge_if_known(name, help, rows, move |figures| Some(value(figures)));
    }

    pub fn gauge_if_known<T: 'static, V: Display>(
        &mut self,
        name: &'static str,
        help: &str,
        rows: &Rows<T>,
        value: impl Fn(&T) -> Option<V> + 'static,
    ) {
        self.scalars(name, "gauge", help, rows, value);
    }

    /// `unit` is how many of the histogram's units make one of the family's.
    pub fn histogram<T: 'static, const N: usize>(
        &mut self,
        name: &'static str,
        help: &str,
        rows: &Rows<T>,
        unit: f64,
        of: fn(&T) -> &Histogram<N>,
    ) where
        Histogram<N>: Default,
    {
        // As Java writes them, with `.0` after a whole number, so that queries by `le` carry over.
        let edges = Histogram::<N>::default()
            .cumulative()
            .map(|(edge, _)| format!("{:?}", edge as f64 / unit))
            .chain(["+Inf".into()])
            .collect::<Vec<_>>();
        self.add(name, "histogram", help, rows, move |out, common, labels, figures| {
            let histogram = of(figures);
            for (edge, count) in
                edges.iter().zip(histogram.cumulative().map(|(_, count)| count).chain([histogram.count]))
            {
                writeln!(out, "{name}_bucket{{{common}{labels},le=\"{edge}\"}} {count}")?;
            }
            writeln!(out, "{name}_count{{{common}{labels}}} {}", histogram.count)?;
            writeln!(out, "{name}_sum{{{common}{labels}}} {}", histogram.sum as f64 / unit)
        });
    }

    fn scalars<T: 'static, V: Display>(
        &mut self,
        name: &'static str,
        kind: &str,
        help: &str,
        rows: &Rows<T>,
        value: impl Fn(&T) -> Option<V> + 'static,
    ) {
        self.add(name, kind, help, rows, move |out, common, labels, figures| {
            value(figures).map_or(Ok(()), |value| writeln!(out, "{name}{{{common}{labels}}} {value}"))
        });
    }

    fn add<T: 'static>(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        rows: &Rows<T>,
        write: impl Fn(&mut String, &str, &str, &T) -> std::fmt::Result + 'static,
    ) {
        let (mut heading, common) =
            (format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"), self.common.clone());
        let (rows, mut numbers) = (Rc::clone(&rows.0), 0..rows.0.len());
        self.families.push_back(Box::new(move |out| {
            out.push_str(&std::mem::take(&mut heading));
            numbers.next().is_some_and(|number| write(out, &common, &rows[number].0, &rows[number].1).is_ok())
        }));
    }
}

impl Iterator for Exposition {
    type Item = String;

    fn next(&mut self) -> Option<String> {
        let mut chunk = String::with_capacity(2 * CHUNK_BYTES);
        while chunk.len() < CHUNK_BYTES
            && let Some(family) = self.families.front_mut()
        {
            if !family(&mut chunk) {
                self.families.pop_front();
            }
        }
        Some(chunk).filter(|chunk| !chunk.is_empty())
    }
}

/// Each with a comma before it.
fn encode(labels: Labels<'_>) -> String {
    let mut out =
        String::with_capacity(labels.iter().map(|(name, value)| name.len() + value.len() + 4).sum());
    for (name, value) in labels {
        out.extend([",", name, "=\""]);
        for character in value.chars() {
            match character {
                '\\' | '"' | '\n' => out.extend(character.escape_default()),
                _ => out.push(character),
            }
        }
        out.push('"');
    }
    out
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_label_stays_one_value_whatever_it_holds() {
        let mut out = Exposition::new(&[("a", "1")]);
        out.gauge("m", "Help", &Rows::one(&[("b", "\"} 1\nx\\中")], 2), |&value| value);
        assert_eq!(
            out.collect::<String>(),
            "# HELP m Help\n# TYPE m gauge\nm{a=\"1\",b=\"\\\"} 1\\nx\\\\中\"} 2\n"
        );
    }
}
