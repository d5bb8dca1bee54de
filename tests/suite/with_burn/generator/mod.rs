//! Seeded training programs, each run on a group and in plain Burn on the whole batch.
//!
//! `PROGRAMS=a..b` runs those seeds in place of the usual ones. On a GPU, `BUSY` is the side of the
//! matrices that keep it busy.

mod learner;
mod loops;
mod model;
mod program;

use std::ops::Range;

use burn_ccl::Communicator;

use self::program::{Entry, Program};
use crate::harness::{ALL_LINKS, on_each};
use crate::with_burn::backend::{backend, device};

fn seeds(on_cpu: Range<u64>) -> Range<u64> {
    let Ok(range) = std::env::var("PROGRAMS") else {
        // A GPU compiles kernels for each new shape.
        return if backend() == "cpu" { on_cpu } else { on_cpu.start..on_cpu.start + 20 };
    };
    let (start, end) = range.split_once("..").expect("PROGRAMS is a range");
    start.parse().unwrap()..end.parse().unwrap()
}

/// All ranks of `comm` call this.
fn check(program: &Program, comm: &Communicator) {
    let found = match program.entry {
        Entry::Step | Entry::Average | Entry::Sharded => loops::data_parallel(program, comm),
        Entry::Elastic => loops::elastic(program, comm),
        Entry::Learner => learner::fit(program, Some(comm)),
    };
    let found = found.unwrap_or_else(|error| panic!("{error}, in {program:#?}"));
    let all = comm.all_gather_value(&found).unwrap();
    if comm.rank() > 0 {
        return;
    }
    let expected = match program.entry {
        Entry::Learner => learner::fit(program, None).unwrap(),
        _ => loops::plain(program),
    };
    let gap = |other: &[f32]| {
        assert_eq!(other.len(), found.len(), "{program:#?}");
        found.iter().zip(other).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp).unwrap()
    };
    // A GPU's tuning may differ from process to process, and with it the last bit of a norm.
    let between = if backend() == "cpu" { 0.0 } else { 1e-5 };
    assert!(all.iter().all(|other| gap(other) <= between), "the ranks differ in {program:#?}");
    assert!(gap(&expected) <= program.tolerance(), "off by {} in {program:#?}", gap(&expected));
}

#[test]
fn programs_train_as_in_plain_burn() {
    for seed in seeds(0..400) {
        let (size, links) = (1 + seed as usize % 4, ALL_LINKS[seed as usize / 4 % 4]);
        let program = Program::generate(seed, size);
        on_each(links, size, |comm| check(&program, &comm));
    }
    device().sync().unwrap();
}

#[test]
#[ignore = "a rank of another test"]
fn rank() {
    let comm = Communicator::from_env().unwrap();
    for seed in seeds(1000..1040) {
        check(&Program::generate(seed, comm.size()), &comm);
    }
    device().sync().unwrap();
}

#[cfg(all(feature = "cli", unix))]
#[test]
fn programs_train_so_on_processes_too() {
    crate::with_burn::routes::pass_on_each_route("with_burn::generator::rank", 3);
}
