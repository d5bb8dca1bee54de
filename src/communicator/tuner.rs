//! Times every algorithm on the real group.

use std::time::{Duration, Instant};

use crate::collective::Collective;
use crate::element::{DataType, ReduceOperation};
use crate::error::{CollectiveError, Result};
use crate::executor::{Buffers, Call, CallSpec, Cut};
use crate::group::{Endpoint, control};
use crate::link::largest_message;
use crate::signature::{Purpose, Signature};
use crate::strategies::{Catalog, Choice, Rule, TuningTable};

const TILES: [usize; 5] = [32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10];
/// Choices take turns this often, so that a slow moment of the machine costs all of them.
const ROUNDS: usize = 5;
const BATCH: Duration = Duration::from_millis(2);
/// A choice must be this much faster than the usual one, or the gain is taken for noise.
const MARGIN: f64 = 1.05;

/// What [`tune`](crate::Communicator::tune) has found for one collective and size.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Finding {
    /// Such as `all_reduce`.
    pub collective: &'static str,
    /// Of the call, with all blocks together.
    pub bytes: usize,
    /// The strategy that `Auto` takes without a table, and its time on the slowest rank.
    pub untuned: (String, Duration),
    /// The same for the fastest strategy.
    pub fastest: (String, Duration),
    /// The bytes in a message, if that is faster still with another size than the usual.
    pub tile: Option<usize>,
    /// How many findings there will be in all.
    pub total: usize,
}

pub fn tune(
    endpoint: &Endpoint,
    sizes: &[usize],
    mut report: impl FnMut(Finding),
) -> Result<TuningTable> {
    let mut sizes = sizes.to_vec();
    sizes.sort_unstable();
    sizes.dedup();
    let plans = endpoint.group().settings.catalog.plans.clone();
    let catalog = Catalog::new(Default::default(), plans, Default::default());
    let named = |timing: Timing| {
        (catalog.name(timing.choice.algorithm), Duration::from_secs_f64(timing.seconds))
    };

    let collectives: Vec<_> = Collective::ALL.into_iter().filter(|&it| has_choices(it)).collect();
    let mut rules = Vec::new();
    for &collective in &collectives {
        for (at, &size) in sizes.iter().enumerate() {
            let block = (size / size_of::<f32>() / endpoint.size()).max(1) * size_of::<f32>();
            let (strategies, chosen) = measure(endpoint, &catalog, collective, block)?;
            report(Finding {
                collective: collective.name(),
                bytes: block * endpoint.size(),
                untuned: named(strategies.usual),
                fastest: named(strategies.fastest),
                tile: chosen.tile,
                total: collectives.len() * sizes.len(),
            });
            // Each size stands for those nearer to it than to the next.
            let midpoint = |&next: &usize| (size as f64 * next as f64).sqrt() as u64;
            rules.push(Rule {
                group: endpoint.topology().shape(),
                collective: collective.name().into(),
                up_to_bytes: sizes.get(at + 1).map_or(4 * size as u64, midpoint),
                strategy: catalog.name(chosen.algorithm),
                tile: chosen.tile,
            });
        }
    }
    Ok(TuningTable::new(rules))
}

/// Whether there is more than one built-in strategy.
fn has_choices(collective: Collective) -> bool {
    !matches!(collective, Collective::AllToAll | Collective::Gather(_) | Collective::Scatter(_))
}

/// Races the strategies on `block` bytes a rank, then the winner's tile sizes. Returns the first
/// race, and the choice to keep.
fn measure(
    endpoint: &Endpoint,
    catalog: &Catalog,
    collective: Collective,
    block: usize,
) -> Result<(Race, Choice)> {
    let (size, bytes) = (endpoint.size(), block * endpoint.size());
    let no_memory =
        |()| endpoint.fail(CollectiveError::out_of_memory(format!("allocate {bytes} bytes")));
    let mut data: Vec<u8> = bytemuck::try_zeroed_vec(bytes).map_err(no_memory)?;
    // Pages that were never written are all one page.
    data.fill(0x3f);
    let mut signature = Signature::of(collective).on(DataType::F32, &[DataType::F32.count(bytes)]);
    if collective.reduces() {
        signature = signature.with_op(ReduceOperation::Sum);
    }
    let cut = if collective.has_blocks() { Cut::even(block, size) } else { Cut::Whole(bytes) };
    let call = CallSpec { signature, collective, cut }.on(Buffers::in_place(&mut data));

    let (request, topology) = (call.spec.request(), endpoint.topology());
    let others = catalog.candidates(request, topology).into_iter();
    let others = others.map(|algorithm| Choice { algorithm, tile: None });
    let strategies = race(endpoint, &call, catalog.select(request, topology), others)?;

    let winner = strategies.winner();
    let tiles = TILES.into_iter().filter(|&tile| tile < bytes && tile <= largest_message(size));
    let others = tiles.map(|tile| Choice { tile: Some(tile), ..winner });
    Ok((strategies, race(endpoint, &call, winner, others)?.winner()))
}

#[derive(Clone, Copy)]
struct Timing {
    choice: Choice,
    /// Of one call, on the slowest rank.
    seconds: f64,
}

#[derive(Clone, Copy)]
struct Race {
    usual: Timing,
    fastest: Timing,
}

impl Race {
    fn winner(self) -> Choice {
        let is_clear = self.fastest.seconds * MARGIN < self.usual.seconds;
        if is_clear { self.fastest.choice } else { self.usual.choice }
    }
}

fn race(
    endpoint: &Endpoint,
    call: &Call,
    usual: Choice,
    others: impl Iterator<Item = Choice>,
) -> Result<Race> {
    let choices: Vec<_> =
        [usual].into_iter().chain(others.filter(|&other| other != usual)).collect();
    let batch = |choice, calls: usize| {
        control::barrier(endpoint, Signature::new(Purpose::Barrier))?;
        let start = Instant::now();
        (0..calls).try_for_each(|_| endpoint.execute_as(call, Some(choice)))?;
        let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
        control::maximum(endpoint, Signature::of(Collective::AllReduce), &mut seconds)?;
        Result::Ok(seconds[0])
    };
    // The first call of each makes its connections.
    choices.iter().try_for_each(|&choice| batch(choice, 1).map(drop))?;
    let calls = (BATCH.as_secs_f64() / batch(usual, 2)?).clamp(1.0, 5000.0) as usize;
    let mut times = vec![[0.0; ROUNDS]; choices.len()];
    for round in 0..ROUNDS {
        for (times, &choice) in times.iter_mut().zip(&choices) {
            times[round] = batch(choice, calls)?;
        }
    }
    let median = |(choice, mut times): (Choice, [f64; ROUNDS])| {
        times.sort_by(f64::total_cmp);
        Timing { choice, seconds: times[ROUNDS / 2] }
    };
    let timings: Vec<_> = choices.into_iter().zip(times).map(median).collect();
    let fastest = timings.iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds));
    Ok(Race { usual: timings[0], fastest: *fastest.expect("there is the usual choice") })
}
