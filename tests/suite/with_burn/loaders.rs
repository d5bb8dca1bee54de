//! Each rank's part of the data.

use std::sync::Arc;

use burn::data::dataloader::{DataLoader, DataLoaderBuilder};
use burn::data::dataset::{Dataset, InMemDataset};
use burn::module::Module;
use burn::nn::{BatchNorm, BatchNormConfig};
use burn_ccl::Communicator;
use burn_ccl::train::{DataParallel, Sharding};

use crate::harness::{Links, assert_mentions, on_each};
use crate::with_burn::backend::device;
use crate::with_burn::models::{FEATURES, Unbatched, rows};

fn builder(workers: usize) -> DataLoaderBuilder<usize, Vec<usize>> {
    DataLoaderBuilder::new(Unbatched).batch_size(7).num_workers(workers)
}

fn data(samples: usize) -> Arc<InMemDataset<usize>> {
    Arc::new(InMemDataset::new((0..samples).collect()))
}

/// One pass, with its progress checked.
fn load(loader: &dyn DataLoader<Vec<usize>>) -> Vec<usize> {
    let (mut batches, mut samples) = (loader.iter(), Vec::new());
    while let Some(batch) = batches.next() {
        samples.extend(batch.unwrap());
        assert_eq!(batches.progress().items_processed, samples.len());
    }
    assert_eq!([batches.progress().items_total, loader.num_items()], [samples.len(); 2]);
    samples
}

fn sorted(mut samples: Vec<usize>) -> Vec<usize> {
    samples.sort_unstable();
    samples
}

#[test]
fn shards_cover_the_data_once_and_change_each_epoch() {
    for (size, samples) in [(1, 5), (3, 100), (2, 28), (4, 2), (5, 0)] {
        let data = data(samples);
        let ranks = on_each(Links::Threads, size, |comm| {
            let sharding = Sharding::new(&comm, samples, comm.rank() as u64).unwrap();
            let built = sharding.build_loader(data.clone(), |own| builder(2).build(own));
            let cut = sharding.loader(&*builder(0).shuffle(1).build(data.clone()));
            [0, 1].map(|epoch| {
                let selected = sharding.dataset(&data, epoch).iter().map(Result::unwrap).collect();
                [sharding.indices(epoch), selected, load(&*built), load(&*cut)]
            })
        });
        for (way, is_from_the_whole_set) in [true, true, true, false].into_iter().enumerate() {
            for epoch in 0..2 {
                let parts: Vec<_> = ranks.iter().map(|rank| rank[epoch][way].clone()).collect();
                assert_eq!(sorted(parts.concat()), (0..samples).collect::<Vec<_>>());
                assert!(parts.iter().all(|part| part.len().abs_diff(samples / size) <= 1));
            }
            if samples == 100 {
                let [first, second] = [0, 1].map(|epoch| ranks[0][epoch][way].clone());
                assert_ne!(first, second);
                assert_eq!(sorted(first) != sorted(second), is_from_the_whole_set, "way {way}");
            }
        }
    }
    let outcomes = on_each(Links::Threads, 2, |comm| Sharding::new(&comm, 10 + comm.rank(), 0));
    outcomes.iter().for_each(|outcome| assert_mentions(outcome, &["Sharding", "10", "11"]));
}

#[test]
fn parts_can_be_sliced_further() {
    let ranks = on_each(Links::Threads, 3, |comm| {
        let sharding = Sharding::new(&comm, 100, 0).unwrap();
        let built = sharding.build_loader(data(100), |own| builder(0).build(own));
        [built, sharding.loader(&*builder(0).shuffle(1).build(data(100)))].map(|part| {
            let halves = [part.slice(0, 10), part.slice(10, part.num_items())];
            halves.map(|half| load(&*half.to_device(&device()))).concat()
        })
    });
    for way in 0..2 {
        let all = ranks.iter().flat_map(|rank| rank[way].clone()).collect();
        assert_eq!(sorted(all), (0..100).collect::<Vec<_>>());
    }
}

#[test]
fn a_pass_does_not_go_on_with_another_epochs_samples() {
    let sharding = Sharding::new(&Communicator::threads(1).unwrap()[0], 100, 0).unwrap();
    let loader = sharding.build_loader(data(100), |own| builder(0).build(own));
    let mut first = loader.iter();
    assert!(first.next().unwrap().is_ok());
    assert_eq!(load(&*loader), sharding.indices(1));
    assert!(first.next().unwrap().unwrap_err().to_string().contains("another pass"));
}

#[test]
fn running_statistics_are_not_taken_from_ranges_of_the_data() {
    for (is_cut, is_frozen) in [(true, false), (true, true), (false, false)] {
        let outcomes = on_each(Links::Threads, 2, |comm| {
            let mut norm = BatchNormConfig::new(FEATURES).init(&device().autodiff());
            if is_frozen {
                norm = norm.freeze();
            }
            let (mut parallel, norm) = DataParallel::new(&comm, norm)?;
            let sharding = Sharding::new(&comm, 28, 0)?;
            let part = match is_cut {
                true => sharding.loader(&*builder(0).build(data(28))),
                false => sharding.build_loader(data(28), |own| builder(0).build(own)),
            };
            let mut batches = part.iter().map(Result::unwrap);
            let loss = |norm: &BatchNorm, batch: Vec<usize>| {
                (norm.forward(rows(&batch, &device().autodiff())).mean(), batch.len())
            };
            while parallel.step(&norm, batches.next(), loss)?.is_some() {}
            Ok(())
        });
        for outcome in outcomes {
            match is_cut && !is_frozen {
                true => assert_mentions(&outcome, &["one range", "`Sharding::build_loader`"]),
                false => outcome.unwrap(),
            }
        }
    }
}
