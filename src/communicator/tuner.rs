//! Times every algorithm on the real group.

use std::time::{Duration, Instant};

use super::Communicator;
use crate::element::{DataType, ReduceOperation};
use crate::error::{CollectiveError, Result};
use crate::executor::{Blocks, Buffers, Call, Cut};
use crate::link::largest_message;
use crate::rank::Rank;
use crate::signature::{Collective, Signature};
use crate::strategies::{Catalog, Choice, Pattern, Rule, TuningTable};

const COLLECTIVES: [(Pattern, Collective); 5] = [
    (Pattern::AllReduce, Collective::AllReduce),
    (Pattern::Reduce(Rank(0)), Collective::Reduce),
    (Pattern::Broadcast(Rank(0)), Collective::Broadcast),
    (Pattern::AllGather, Collective::AllGather),
    (Pattern::ReduceScatter, Collective::ReduceScatter),
];
const TILES: [usize; 5] = [32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10];
/// Choices take turns this often, so that a slow moment of the machine costs all of them.
const ROUNDS: usize = 5;
const BATCH: Duration = Duration::from_millis(2);
/// A choice must be this much faster than the usual one, or the gain is taken for noise.
const MARGIN: f64 = 1.05;

/// What [`Communicator::tune`] has found for one collective and size.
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

impl Communicator {
    /// Times every strategy, loaded plan and tile size on `f32` data of these `sizes` in bytes.
    /// Every rank calls this, and gets the same table.
    pub fn tune(&self, sizes: &[usize], mut report: impl FnMut(Finding)) -> Result<TuningTable> {
        let (group, mut sizes, mut rules) = (&self.0.group, sizes.to_vec(), Vec::new());
        sizes.sort_unstable();
        sizes.dedup();
        let catalog = Catalog::new(
            Default::default(),
            group.settings.catalog.plans.clone(),
            Default::default(),
        );
        for ((pattern, collective), (at, &size)) in COLLECTIVES
            .into_iter()
            .flat_map(|it| sizes.iter().enumerate().map(move |size| (it, size)))
        {
            let block = (size / 4 / self.size()).max(1) * 4;
            let (bytes, blocks) = (block * self.size(), Blocks::Even(block));
            let no_memory = |()| {
                self.abort(CollectiveError::system(
                    format!("allocate {bytes} bytes"),
                    "out of memory",
                ))
            };
            let mut data: Vec<u8> = bytemuck::try_zeroed_vec(bytes).map_err(no_memory)?;
            // Pages that were never written are all one page.
            data.fill(0x3f);
            let signature = Signature::new(collective).on(DataType::F32, &[bytes / 4]);
            let call = Call {
                signature: if pattern.reduces() {
                    signature.with_op(ReduceOperation::Sum)
                } else {
                    signature
                },
                pattern,
                cut: if pattern.has_blocks() {
                    Cut::Blocks { input: blocks, output: blocks, total: bytes }
                } else {
                    Cut::Whole(bytes)
                },
                buffers: Buffers::in_place(&mut data),
            };

            let usual = catalog.select(call.request(), &group.topology);
            let others = catalog
                .candidates(call.request(), &group.topology)
                .into_iter()
                .map(|algorithm| Choice { algorithm, tile: None });
            let [untuned, fastest, chosen] = self.race(&call, usual, others)?;
            let tiles = TILES
                .into_iter()
                .filter(|&tile| tile < bytes && tile <= largest_message(self.size()));
            let [.., (choice, _)] = self.race(
                &call,
                chosen.0,
                tiles.map(|tile| Choice { tile: Some(tile), ..chosen.0 }),
            )?;

            let named = |(choice, seconds): (Choice, f64)| {
                (catalog.name(choice.algorithm), Duration::from_secs_f64(seconds))
            };
            let (collective, total, tile) =
                (pattern.name(), COLLECTIVES.len() * sizes.len(), choice.tile);
            report(Finding {
                collective,
                bytes,
                untuned: named(untuned),
                fastest: named(fastest),
                tile,
                total,
            });
            // Each size stands for those nearer to it than to the next.
            let up_to_bytes = sizes
                .get(at + 1)
                .map_or(4 * size as u64, |&next| (size as f64 * next as f64).sqrt() as u64);
            rules.push(Rule {
                group: group.topology.shape(),
                collective: collective.into(),
                up_to_bytes,
                strategy: catalog.name(choice.algorithm),
                tile,
            });
        }
        Ok(TuningTable::new(rules))
    }

    /// Returns the usual choice, the fastest and the one to keep, each with its seconds.
    fn race(
        &self,
        call: &Call,
        usual: Choice,
        others: impl Iterator<Item = Choice>,
    ) -> Result<[(Choice, f64); 3]> {
        let choices =
            Vec::from_iter([usual].into_iter().chain(others.filter(|&other| other != usual)));
        let batch = |choice, calls: usize| {
            self.barrier()?;
            let start = Instant::now();
            (0..calls).try_for_each(|_| self.execute_as(call, Some(choice)))?;
            let mut seconds = [start.elapsed().as_secs_f64() / calls as f64];
            self.all_reduce(&mut seconds, ReduceOperation::Max).map(|()| seconds[0])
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
        let median =
            |mut times: [f64; ROUNDS]| *times.select_nth_unstable_by(ROUNDS / 2, f64::total_cmp).1;
        let results = Vec::from_iter(choices.into_iter().zip(times.into_iter().map(median)));
        let fastest =
            results.iter().copied().min_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or(results[0]);
        Ok([
            results[0],
            fastest,
            if fastest.1 * MARGIN < results[0].1 { fastest } else { results[0] },
        ])
    }
}
