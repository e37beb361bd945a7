//! Latency charts, as SVG.

use plotters::coord::Shift;
use plotters::prelude::*;

use super::measure::Measure;
use super::results::{Comparison, NINES, Row};
use super::table::number;
use super::workloads::SWEEP;

const SIZE: (u32, u32) = (760, 400);
const FONT: &str = "sans-serif";
/// Orange and blue, which colour-blind readers tell apart too.
const COLOURS: [RGBColor; 2] = [RGBColor(213, 94, 0), RGBColor(0, 114, 178)];

struct Line {
    label: String,
    style: ShapeStyle,
    /// Each y is in milliseconds.
    points: Vec<(f64, f64)>,
}

/// Both axes hold logarithms, so whole numbers are the ticks.
struct Chart<'a> {
    title: &'a str,
    x_name: &'a str,
    x_range: std::ops::Range<f64>,
    x_label: fn(f64) -> String,
    has_dots: bool,
    lines: Vec<Line>,
}

pub fn percentiles(comparison: &Comparison, row: &Row) -> anyhow::Result<Option<String>> {
    let names = match &row.baseline {
        Some(baseline) => [baseline, &row.name],
        None => comparison.brokers.each_ref(),
    };
    let line = |side: usize| Line {
        label: names[side].clone(),
        style: COLOURS[side].stroke_width(3),
        points: row.percentiles[side].clone(),
    };
    let x_label = |nines: f64| {
        format!("{:.*}%", (nines as usize).saturating_sub(2), 100.0 - 100.0 * 0.1f64.powf(nines))
    };
    let lines = [0, 1].map(line).into();
    Chart {
        title: &row.title,
        x_name: "percentile",
        x_range: 0.0..NINES.into(),
        x_label,
        has_dots: false,
        lines,
    }
    .draw()
}

/// A line ends at the last rate that its broker kept to.
pub fn latency_against_rate(comparison: &Comparison) -> anyhow::Result<Option<String>> {
    let line = |side: usize, measure: Measure, name: &str, width: u32| {
        let points = comparison.rows.iter().filter(|row| row.group() == SWEEP).filter_map(|row| {
            let (rate, _) = row.offered.filter(|(_, keeps_up)| keeps_up[side])?;
            let figure = row.figures.iter().find(|figure| figure.measure == measure)?;
            Some(((rate as f64).log10(), figure.median(side)?))
        });
        let label = format!("{} {name}", comparison.brokers[side]);
        Line { label, style: COLOURS[side].stroke_width(width), points: points.collect() }
    };
    let lines = (0..2).flat_map(|side| {
        [line(side, Measure::EndToEndP99, "p99", 1), line(side, Measure::EndToEndP50, "p50", 3)]
    });
    Chart {
        title: "End-to-end latency of 1 KiB messages, at the rates that each broker sustains",
        x_name: "messages a second",
        x_range: 2.9..6.0,
        x_label: |exponent| number(10f64.powf(exponent)),
        has_dots: true,
        lines: lines.collect(),
    }
    .draw()
}

impl Chart<'_> {
    /// `None` if there is nothing to draw.
    fn draw(mut self) -> anyhow::Result<Option<String>> {
        for line in &mut self.lines {
            // A timer that fires early has no lateness.
            line.points.iter_mut().for_each(|(_, ms)| *ms = ms.clamp(0.01, 1e7).log10());
        }
        self.lines.retain(|line| !line.points.is_empty());
        let heights = || self.lines.iter().flat_map(|line| &line.points).map(|&(_, y)| y);
        let Some((low, high)) = heights().reduce(f64::min).zip(heights().reduce(f64::max)) else {
            return Ok(None);
        };
        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
        self.draw_on(area, low.floor()..(high + 0.3).ceil())?;
        Ok(Some(svg))
    }

    fn draw_on(
        &self,
        area: DrawingArea<SVGBackend<'_>, Shift>,
        y_range: std::ops::Range<f64>,
    ) -> anyhow::Result<()> {
        area.fill(&WHITE)?;
        let ticks = |range: &std::ops::Range<f64>| (range.end - range.start) as usize + 1;
        let mut chart = ChartBuilder::on(&area)
            .caption(self.title, (FONT, 19))
            .margin(12)
            .margin_right(40)
            .x_label_area_size(44)
            .y_label_area_size(76)
            .build_cartesian_2d(self.x_range.clone(), y_range.clone())?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .x_labels(ticks(&self.x_range))
            .y_labels(ticks(&y_range))
            .x_label_formatter(&|&x| (self.x_label)(x))
            .y_label_formatter(&|&y| format!("{} ms", 10f32.powi(y.round() as i32)))
            .x_desc(self.x_name)
            .label_style((FONT, 16))
            .draw()?;
        for &Line { ref label, style, ref points } in &self.lines {
            chart
                .draw_series(LineSeries::new(points.iter().copied(), style))?
                .label(label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
            let dots = points.iter().filter(|_| self.has_dots);
            chart.draw_series(dots.map(|&point| Circle::new(point, 3, style.filled())))?;
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font((FONT, 16))
            .background_style(WHITE.mix(0.85))
            .draw()?;
        Ok(area.present()?)
    }
}
