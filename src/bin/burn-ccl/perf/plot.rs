//! Latency and bus bandwidth against size, as an SVG.

use plotters::prelude::*;

use super::report::Row;
use crate::error::Result;
use crate::values::size_label;

/// A curve for each type, operator and root. A log scale has no place for size 0.
pub fn draw(rows: &[Row], title: &str) -> Result<String> {
    let rows: Vec<_> = rows.iter().filter(|row| row.bytes > 0).collect();
    let label = |row: &Row| {
        let op = row.case.op.map(|_| format!(" {}", row.op)).unwrap_or_default();
        let root = row.case.root.map(|root| format!(" root {root}")).unwrap_or_default();
        format!("{}{op}{root}", row.data_type)
    };
    type Figure = fn(&Row) -> f64;
    let panels: [(&str, Figure); 2] = [
        ("time (us)", |row| row.primary().slowest * 1e6),
        ("bus bandwidth (GB/s)", |row| row.bandwidths(row.primary().slowest).1.max(1e-4)),
    ];
    let extent = |figure: Figure| {
        let values = || rows.iter().map(|row| figure(row));
        values().reduce(f64::min).unwrap_or(1.0) / 1.5
            ..values().reduce(f64::max).unwrap_or(1.0) * 1.5
    };

    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (1100, 460)).into_drawing_area();
    page.fill(&WHITE)?;
    for (area, (axis, figure)) in
        page.titled(title, ("sans-serif", 22))?.split_evenly((1, 2)).iter().zip(panels)
    {
        let mut chart = ChartBuilder::on(area)
            .margin(15)
            .x_label_area_size(45)
            .y_label_area_size(65)
            .build_cartesian_2d(
                extent(|row| row.bytes as f64).log_scale().base(2.0),
                extent(figure).log_scale(),
            )?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style(("sans-serif", 14))
            .x_labels(8)
            .x_label_formatter(&|&bytes| size_label(bytes))
            .y_label_formatter(&|value| format!("{}", *value as f32))
            .x_desc("size")
            .y_desc(axis)
            .draw()?;
        for (index, curve) in rows.chunk_by(|a, b| label(a) == label(b)).enumerate() {
            let style = Palette99::pick(index).filled().stroke_width(2);
            let points = curve.iter().map(|row| (row.bytes as f64, figure(row)));
            let series = chart.draw_series(LineSeries::new(points, style).point_size(2))?;
            series
                .label(label(curve[0]))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 16, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font(("sans-serif", 14))
            .background_style(WHITE.mix(0.8))
            .draw()?;
    }
    page.present()?;
    drop(page);
    Ok(svg)
}
