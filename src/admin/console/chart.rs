//! Lines over the last two minutes.

use maud::{Markup, html};

use crate::admin::ledger::PULSES;

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 130.0;
const LEFT: f64 = 70.0;
const TOP: f64 = 10.0;

/// Each line has a name and a value for each second, the newest last. `None` leaves a gap.
pub fn chart(
    title: &str,
    lines: &[(&str, Vec<Option<f64>>)],
    least_top: f64,
    label: fn(f64) -> String,
) -> Markup {
    let highest = lines
        .iter()
        .flat_map(|(_, values)| values)
        .flatten()
        .fold(0.0, |highest: f64, &value| highest.max(value));
    let top = round_up(highest.max(least_top));
    let y = |value: f64| TOP + HEIGHT * (1.0 - value / top);
    let path = |values: &[Option<f64>]| {
        let steps = values.iter().enumerate().filter_map(|(second, value)| {
            let x = LEFT + WIDTH * (PULSES - values.len() + second) as f64 / (PULSES - 1) as f64;
            let is_joined = second > 0 && values[second - 1].is_some();
            // The step of no length makes a lone point show.
            Some(format!("{}{x:.1} {:.1}h0", if is_joined { 'L' } else { 'M' }, y((*value)?)))
        });
        steps.collect::<String>()
    };
    html! {
        figure {
            figcaption { (title) @for (number, (name, _)) in lines.iter().enumerate() { span class={ "key line" (number) } { (name) } } }
            svg viewBox={ "0 0 " (LEFT + WIDTH + 4.0) " " (TOP + HEIGHT + 22.0) } role="img" aria-label=(title) {
                @for value in [0.0, top / 2.0, top] {
                    line x1=(LEFT) x2=(LEFT + WIDTH) y1=(y(value)) y2=(y(value)) {}
                    text x=(LEFT - 8.0) y=(y(value) + 4.0) text-anchor="end" { (label(value)) }
                }
                text x=(LEFT) y=(TOP + HEIGHT + 18.0) { "2 minutes ago" }
                text x=(LEFT + WIDTH) y=(TOP + HEIGHT + 18.0) text-anchor="end" { "now" }
                @for (number, (_, values)) in lines.iter().enumerate() { path class={ "line" (number) } d=(path(values)) {} }
            }
        }
    }
}

/// To a number whose half is round too.
fn round_up(value: f64) -> f64 {
    let power = 10f64.powf(value.log10().floor());
    [1.0, 2.0, 4.0, 6.0]
        .into_iter()
        .map(|step| step * power)
        .find(|&top| top >= value)
        .unwrap_or(10.0 * power)
}
