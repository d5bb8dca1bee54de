//! Values that several commands read or print.

use clap::builder::RangedU64ValueParser;

pub fn positive() -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(1..=u32::MAX.into())
}

pub fn parse_size(text: &str) -> Result<usize, &'static str> {
    let text = text.to_ascii_uppercase();
    let text = text.trim_end_matches("IB").trim_end_matches('B');
    let power = ["K", "M", "G"].iter().position(|unit| text.ends_with(unit)).map_or(0, |at| at + 1);
    let number = text[..text.len() - power.min(1)].parse::<f64>();
    match number.map(|number| number * (1u64 << (10 * power)) as f64) {
        Ok(bytes @ 0.0..=1e15) => Ok(bytes as usize),
        _ => Err("a size is a number of bytes, which may end in K, M or G"),
    }
}

pub fn size_label(bytes: f64) -> String {
    let power = (bytes.max(1.0).log2() as usize / 10).min(3);
    format!("{:.0} {}", bytes / (1u64 << (10 * power)) as f64, ["B", "KiB", "MiB", "GiB"][power])
}
