//! A plan's data flow: a row for each rank, time from left to right, and a line for each message.

use burn_ccl::plan::{ExecutionPlan, Transfer};
use plotters::prelude::*;

use crate::error::Result;

const ROW_HEIGHT: i32 = 64;
const STEP_WIDTH: i32 = 72;
/// Where the first row starts.
const ORIGIN: (i32, i32) = (90, 110);
const MAX_MESSAGES: usize = 100_000;

pub fn draw(plan: &ExecutionPlan) -> Result<String> {
    let transfers = plan.transfers();
    if transfers.len() > MAX_MESSAGES {
        return Err(format!(
            "a drawing has room for {MAX_MESSAGES} messages, and the plan has {}",
            transfers.len()
        )
        .into());
    }
    let point = |(rank, time): (usize, usize)| {
        (ORIGIN.0 + time as i32 * STEP_WIDTH - STEP_WIDTH / 2, ORIGIN.1 + rank as i32 * ROW_HEIGHT)
    };
    let steps = transfers.iter().map(|transfer| transfer.to.1).max().unwrap_or(1);
    let (right, bottom) = point((plan.ranks(), steps + 1));
    let font = |size: i32| ("sans-serif", size).into_font();

    let mut svg = String::new();
    let page = SVGBackend::with_string(&mut svg, (right.max(760) as u32, bottom as u32));
    let page = page.into_drawing_area();
    page.fill(&WHITE)?;
    page.draw(&Text::new(plan.to_string(), (16, 16), font(22)))?;
    let key = "Numbers are chunks. A message is reduced at a full dot, and copied at a ring.";
    page.draw(&Text::new(key, (16, 48), font(16)))?;
    for rank in 0..plan.ranks() {
        let y = point((rank, 0)).1;
        page.draw(&Text::new(format!("rank {rank}"), (16, y - 6), font(16)))?;
        page.draw(&PathElement::new([(ORIGIN.0, y), (right - STEP_WIDTH / 4, y)], BLACK.mix(0.3)))?;
    }
    for Transfer { from, to, chunks, is_reduced } in transfers {
        let (from, to) = (point(from), point(to));
        let (colour, label) = match chunks.len() {
            0 => (BLACK.mix(0.4), "signal".into()),
            1 => (
                HSLColor(chunks.start as f64 * 0.382 % 1.0, 0.7, 0.4).mix(1.0),
                chunks.start.to_string(),
            ),
            _ => (BLACK.mix(0.8), format!("{chunks:?}")),
        };
        let line = colour.stroke_width(2);
        page.draw(&PathElement::new([from, to], line))?;
        page.draw(&Circle::new(to, 5, if is_reduced { colour.filled() } else { line }))?;
        // The label goes near the start of its line, so that the labels of lines that cross stay apart.
        let share = (3 * (to.1 - from.1).abs() / ROW_HEIGHT).max(3);
        let label_position =
            (from.0 + (to.0 - from.0) / share + 8, from.1 + (to.1 - from.1) / share - 8);
        page.draw(&Text::new(label, label_position, font(15).color(&colour)))?;
    }
    page.present()?;
    drop(page);
    Ok(svg)
}
