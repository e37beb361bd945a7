//! The pieces that pages are made of.

use std::collections::BTreeMap;

use bytesize::ByteSize;
use hypergol_shards::uring::wall_ms;
use maud::{Markup, Render, html};

use super::{Fields, Visit};
use crate::server::controls::PERMISSION_BITS;
use crate::text;

const ROWS_PER_PAGE: usize = 100;

/// Empty values are left out.
pub fn url(path: &str, fields: &[(&str, &str)]) -> String {
    let given: Vec<_> = fields.iter().filter(|(_, value)| !value.is_empty()).collect();
    format!("{path}?{}", serde_urlencoded::to_string(given).expect("pairs of text"))
}

pub fn topic_link(name: &str) -> Markup {
    html! { a href=(url("/topic", &[("topic", name)])) { (name) } }
}

pub fn group_link(name: &str) -> Markup {
    html! { a href=(url("/group", &[("group", name)])) { (name) } }
}

/// With commas.
pub fn count(number: u64) -> String {
    indicatif::HumanCount(number).to_string()
}

pub fn rate(per_second: f64) -> String {
    if per_second > 0.0 && per_second < 10.0 {
        format!("{per_second:.1}")
    } else {
        count(per_second.round() as u64)
    }
}

pub fn bytes(count: f64) -> String {
    ByteSize(count as u64).to_string()
}

pub fn millis(micros: Option<f64>) -> String {
    micros.map_or("-".into(), |micros| format!("{:.2} ms", micros / 1000.0))
}

pub fn age(time_ms: Option<i64>) -> String {
    time_ms.map_or("-".into(), |time_ms| text::span(wall_ms() - time_ms))
}

pub fn tiles(figures: &[(&str, String)]) -> Markup {
    html! { dl.tiles { @for (name, value) in figures { div { dt { (name) } dd { (value) } } } } }
}

/// A heading that starts with `#` is that of a column of numbers.
pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [Markup; N]>,
    if_empty: &str,
) -> Markup {
    let (mut rows, is_number) =
        (rows.into_iter().peekable(), headings.map(|heading| heading.starts_with('#')));
    html! {
        @if rows.peek().is_none() {
            p.empty { (if_empty) }
        } @else {
            div.table { table {
                thead { tr { @for heading in headings { th.number[heading.starts_with('#')] { (heading.trim_start_matches('#')) } } } }
                tbody { @for row in rows { tr { @for (cell, is_number) in row.into_iter().zip(is_number) { td.number[is_number] { (cell) } } } } }
            } }
        }
    }
}

/// Each of these becomes a cell, and text is escaped.
macro_rules! row {
    ($($cell:expr),* $(,)?) => { [$(maud::Render::render(&$cell)),*] };
}
pub(super) use row;

pub fn badge(text: &str) -> Markup {
    html! { span.badge { (text) } }
}

/// A form with hidden fields, any others, and a button.
pub fn action(path: &str, hidden: &[(&str, &str)], fields: impl Render, label: &str) -> Markup {
    html! {
        form method="post" action=(path) {
            @for (name, value) in hidden { input type="hidden" name=(name) value=(value); }
            (fields)
            button { (label) }
        }
    }
}

/// For what cannot be undone.
pub fn consent(text: &str) -> Markup {
    html! { label.consent { input type="checkbox" required; (text) } }
}

pub fn choice(label: &str, options: &[&str], current: &str) -> Markup {
    html! { select name="value" aria-label=(label) { @for &option in options { option selected[option == current] { (option) } } } }
}

pub fn permission_choice(current: u8) -> Markup {
    choice("Permission", &PERMISSION_BITS.map(text::permission), text::permission(current))
}

impl Visit<'_> {
    /// Those whose names match the search, in the order of their names.
    pub(super) fn matching<'a, T>(&self, all: impl IntoIterator<Item = (&'a str, T)>) -> Vec<T> {
        let (search, mut by_name) = (self.fields.search.trim().to_lowercase(), BTreeMap::new());
        by_name.extend(
            self.admin
                .paced(all)
                .filter(|(name, _)| search.is_empty() || name.to_lowercase().contains(&search)),
        );
        by_name.into_values().collect()
    }

    pub(super) fn search_form(&self, all_label: Option<&str>) -> Markup {
        html! {
            form {
                input type="search" name="search" value=(self.fields.search) placeholder="Part of a name" aria-label="Search";
                @if let Some(text) = all_label { label.consent { input type="checkbox" name="all" checked[!self.fields.all.is_empty()]; (text) } }
                button { "Filter" }
            }
        }
    }

    /// The rows of the page that is asked for, and the links to its neighbours.
    pub(super) fn page_of<'a, T>(&self, all: &'a [T]) -> (&'a [T], Markup) {
        let last = all.len().saturating_sub(1) / ROWS_PER_PAGE;
        let page = self.fields.page.min(last);
        let rows = all.chunks(ROWS_PER_PAGE).nth(page).unwrap_or_default();
        let to = |page| {
            format!(
                "{}?{}",
                self.path,
                serde_urlencoded::to_string(Fields { page, ..self.fields.clone() }).expect("plain fields")
            )
        };
        let first = (page * ROWS_PER_PAGE) as u64;
        let links = html! {
            @if last > 0 {
                p.pages {
                    @if page > 0 { a href=(to(page - 1)) rel="prev" { "Previous" } }
                    span.quiet { (count(first + 1)) " to " (count(first + rows.len() as u64)) " of " (count(all.len() as u64)) }
                    @if page < last { a href=(to(page + 1)) rel="next" { "Next" } }
                }
            }
        };
        (rows, links)
    }
}
