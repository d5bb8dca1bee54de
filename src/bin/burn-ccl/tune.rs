//! `burn-ccl tune`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use burn_ccl::plan::{Finding, TuningTable};
use burn_ccl::{CollectiveConfig, Communicator};
use indicatif::{ProgressBar, ProgressStyle};

use crate::error::Result;
use crate::values::{parse_size, positive, size_label};

#[derive(clap::Args)]
#[command(after_help = "Start it as you would the job: burn-ccl run -n 4 -- burn-ccl tune")]
pub struct Options {
    /// Ranks in each process
    #[arg(short, long, default_value_t = 1, value_parser = positive())]
    threads: usize,
    /// The sizes to time, in bytes or with K, M or G
    #[arg(long, value_delimiter = ',', value_parser = parse_size, default_value = "64,512,4K,16K,64K,256K,1M,4M,32M")]
    sizes: Vec<usize>,
    /// The table to write. It keeps its rules for groups of other shapes [default:
    /// ~/.burn-ccl/tuning.json, which jobs use unless BURN_CCL_TUNING names another]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

pub fn main(Options { threads, sizes, output }: Options) -> Result<()> {
    let path =
        output.or_else(TuningTable::default_path).ok_or("there is no home folder: pass -o")?;
    let config = CollectiveConfig::default().with_tuning(TuningTable::default());
    let ranks = Communicator::connect(&config.with_num_devices(threads))?;
    if ranks[0].size() == 1 {
        return Err("one rank has nothing to tune: pass -t, or start this under a launcher".into());
    }
    std::thread::scope(|scope| {
        let start = |comm: Communicator| {
            scope.spawn(|| match comm.rank() {
                0 => tune_and_save(comm, &sizes, &path),
                _ => comm.tune(&sizes, drop).map(drop).map_err(Into::into),
            })
        };
        let threads = Vec::from_iter(ranks.into_iter().map(start));
        threads.into_iter().try_for_each(|it| it.join().unwrap_or(Err("a rank panicked".into())))
    })
}

fn tune_and_save(comm: Communicator, sizes: &[usize], path: &Path) -> Result<()> {
    let mut table = if path.exists() { TuningTable::load(path)? } else { TuningTable::default() };
    let style = ProgressStyle::with_template("{wide_bar} {pos}/{len}, {eta} left")?;
    let bar = ProgressBar::no_length().with_style(style);
    let row = |[collective, size, untuned, fastest, tile]: [&str; 5]| {
        let line = format!("{collective:<15}{size:>8}  {untuned:<32}{fastest:<32}{tile}");
        // Write errors are ignored, so that the table is saved even if stdout has been closed.
        bar.suspend(|| drop(writeln!(io::stdout(), "{}", line.trim_end())));
    };
    row(["collective", "size", "untuned", "fastest", "tile"]);
    table.update(comm.tune(
        sizes,
        |Finding { collective, bytes, untuned, fastest, tile, total, .. }| {
            let [untuned, fastest] = [untuned, fastest]
                .map(|(name, time)| format!("{:.2} us, {name}", time.as_secs_f64() * 1e6));
            let tile = tile.map(|tile| size_label(tile as f64)).unwrap_or_default();
            row([collective, &size_label(bytes as f64), &untuned, &fastest, &tile]);
            bar.set_length(total as u64);
            bar.inc(1);
        },
    )?);
    bar.finish_and_clear();
    table.save(path)?;
    eprintln!("wrote {}", path.display());
    Ok(())
}
