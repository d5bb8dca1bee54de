//! The table of nccl-tests, and the JSON lines.

use std::io::{self, Write};

use super::case::Case;
use super::measure::Measurement;
use super::options::name;

pub struct Row {
    pub case: Case,
    pub bytes: usize,
    pub data_type: String,
    pub op: String,
    /// For tensors on a GPU.
    pub route: Option<String>,
    /// Out of place, then in place.
    pub measurements: [Option<Measurement>; 2],
}

impl Row {
    /// The measurement that JSON lines and plots give.
    pub fn primary(&self) -> Measurement {
        let measurement = self.measurements[usize::from(self.case.benchmark.is_usually_in_place())];
        measurement.expect("the usual way is always measured")
    }

    pub fn wrong(&self) -> Option<u64> {
        self.measurements.iter().flatten().map(|measurement| measurement.wrong).sum()
    }

    /// Algorithm bandwidth and bus bandwidth, in GB/s.
    pub fn bandwidths(&self, seconds: f64) -> (f64, f64) {
        let algorithm = self.bytes as f64 / seconds / 1e9;
        (algorithm, algorithm * self.case.benchmark.bus_factor(self.case.size))
    }

    pub fn write_json(&self, out: &mut impl Write) -> io::Result<()> {
        let seconds = self.primary().slowest;
        let (algorithm, bus) = self.bandwidths(seconds);
        let round = |value: f64| (value * 1e4).round() / 1e4;
        let line = serde_json::json!({
            "collective": name(self.case.benchmark),
            "ranks": self.case.size,
            "bytes": self.bytes,
            "type": self.data_type,
            "op": self.op,
            "root": self.case.root,
            "time_us": round(seconds * 1e6),
            "algbw_gb_s": round(algorithm),
            "busbw_gb_s": round(bus),
            "wrong": self.wrong(),
            "route": self.route,
        });
        writeln!(out, "{line}")
    }

    pub fn write_line(&self, out: &mut impl Write) -> io::Result<()> {
        let Self { case, bytes, data_type, op, .. } = self;
        let count = if case.benchmark.has_blocks() { case.block() } else { case.count };
        let root = case.root.map_or(-1, |root| root as i64);
        write!(out, "{bytes:>12}  {count:>12}  {data_type:>8}  {op:>6}  {root:>6}")?;
        for measurement in self.measurements {
            let cells = measurement.map_or_else(
                || ["N/A"; 4].map(String::from),
                |Measurement { seconds, wrong, .. }| {
                    let (time, (algorithm, bus)) = (seconds * 1e6, self.bandwidths(seconds));
                    let decimals = usize::from(time < 1e2) + usize::from(time < 1e4);
                    let wrong = wrong.map_or("N/A".into(), |wrong| wrong.to_string());
                    [
                        format!("{time:.decimals$}"),
                        format!("{algorithm:.2}"),
                        format!("{bus:.2}"),
                        wrong,
                    ]
                },
            );
            write_cells(out, cells.each_ref().map(String::as_str))?;
        }
        writeln!(out)
    }
}

fn write_cells(out: &mut impl Write, [time, algorithm, bus, wrong]: [&str; 4]) -> io::Result<()> {
    write!(out, "  {time:>7}  {algorithm:>6}  {bus:>6}  {wrong:>6}")
}

pub fn write_header(out: &mut impl Write, title: &str) -> io::Result<()> {
    writeln!(out, "# {title}\n#\n#{:>53}{:^33}{:^33}", "", "out-of-place", "in-place")?;
    let lines = [
        (["size", "count", "type", "redop", "root"], ["time", "algbw", "busbw", "#wrong"]),
        (["(B)", "(elements)", "", "", ""], ["(us)", "(GB/s)", "(GB/s)", ""]),
    ];
    for ([size, count, data_type, op, root], cells) in lines {
        write!(out, "#{size:>11}  {count:>12}  {data_type:>8}  {op:>6}  {root:>6}")?;
        write_cells(out, cells)?;
        write_cells(out, cells)?;
        writeln!(out)?;
    }
    Ok(())
}

pub fn write_footer(out: &mut impl Write, rows: &[Row], wrong: u64) -> io::Result<()> {
    let bus = |row: &Row| row.measurements.map(|it| Some(row.bandwidths(it?.seconds).1));
    let bandwidths: Vec<_> = rows.iter().flat_map(bus).flatten().collect();
    if let Some(route) = rows.last().and_then(|row| row.route.as_ref()) {
        writeln!(out, "# Route                : {route}")?;
    }
    writeln!(out, "# Out of bounds values : {wrong} {}", if wrong == 0 { "OK" } else { "FAILED" })?;
    writeln!(
        out,
        "# Avg bus bandwidth    : {:.4}",
        bandwidths.iter().sum::<f64>() / bandwidths.len() as f64
    )
}
