//! Both forms of every schedule, turned back into plans, must pass the verifier.

use super::*;
use crate::strategies::verifier::{Claim, verify};
use crate::strategies::{Span, Step};

fn every_case() -> impl Iterator<Item = (Collective, Reducers, usize)> {
    (1..=16_usize).flat_map(|size| {
        let root = (size * 2 / 3) as u16;
        let rooted =
            [Collective::Reduce, Collective::Broadcast, Collective::Gather, Collective::Scatter];
        let all = Collective::ALL.into_iter().chain(rooted.map(|collective| collective(root)));
        all.flat_map(move |it| [(it, Reducers::One, size), (it, Reducers::All, size)])
    })
}

/// Every device route begins with a call in which each rank hears from all others.
fn announcement(size: usize, own: Rank) -> Vec<Step> {
    let others: Vec<_> = Rank::all(size).filter(|&rank| rank != own).map(Operand::Peer).collect();
    let signal = |sources, destinations| Step {
        span: Span::SIGNAL,
        sources,
        destinations,
        completes: false,
    };
    vec![signal(Vec::new(), others.clone()), signal(others, Vec::new())]
}

fn step(chunk: usize, sources: Vec<Operand>, destinations: Vec<Operand>) -> Step {
    Step { span: Span::chunk(chunk), completes: sources.len() > 1, sources, destinations }
}

fn prove(collective: Collective, chunks: usize, steps: Vec<Vec<Step>>) {
    let size = steps.len();
    let mut plans: Vec<_> = steps.into_iter().map(|steps| Plan::new(chunks, 1, steps)).collect();
    if size == 1 && collective.reduces() {
        // The one term is the whole sum.
        plans[0].steps.last_mut().unwrap().completes = true;
    }
    let in_place = !collective.has_blocks();
    match verify(Claim { collective, plans: &plans, size, in_place, is_loaded: false }) {
        Ok(proof) => assert!(proof.is_single_step, "{collective} on {size} ranks rounds twice"),
        Err(fault) => panic!("{collective} on {size} ranks: {fault}"),
    }
}

#[test]
fn schedules_are_right() {
    for (collective, reducers, size) in every_case() {
        let schedule = |own| Schedule::new(collective, reducers, size, own);
        let steps_of = |own: Rank| {
            let Schedule { before, reduction, after, .. } = schedule(own);
            let place = |rank, local| if rank == own { local } else { Operand::Peer(rank) };
            let sends = |stage: &Stage| -> Vec<Step> {
                // What a rank sends itself for its reduction is read by that.
                let of_input =
                    stage.sends.iter().filter(|send| send.0 != own || reduction.is_none());
                let send = |&(to, slot): &(Rank, Slot)| {
                    let Slot::Input(chunk) = slot else { return None };
                    Some(step(chunk, vec![Operand::Input], vec![place(to, Operand::Output)]))
                };
                of_input.filter_map(send).collect()
            };
            let receives = |stage: &Stage| -> Vec<Step> {
                let receive = |&(from, slot): &(Rank, Slot)| {
                    let Slot::Output(chunk) = slot else { return None };
                    Some(step(chunk, vec![Operand::Peer(from)], vec![Operand::Output]))
                };
                stage.receives.iter().filter(|it| it.0 != own).filter_map(receive).collect()
            };
            let reduce = reduction.map(|Reduction { chunk, terms, is_kept }| {
                let sources: Vec<_> =
                    before.receives.iter().map(|&(from, _)| place(from, Operand::Input)).collect();
                let slots = before.receives.iter().map(|&(_, slot)| slot);
                assert!(slots.eq((0..terms).map(Slot::Term)));
                assert_eq!(is_kept, after.receives.contains(&(own, Slot::Output(chunk))));
                let results = after.sends.iter().filter(|send| send.1 == Slot::Result);
                step(chunk, sources, results.map(|&(to, _)| place(to, Operand::Output)).collect())
            });
            let first = [announcement(size, own), sends(&before), receives(&before)];
            [first.concat(), reduce.into_iter().collect(), sends(&after), receives(&after)].concat()
        };
        prove(collective, schedule(Rank(0)).chunks, Rank::all(size).map(steps_of).collect());
    }
}

#[test]
fn moves_are_right() {
    for (collective, reducers, size) in every_case() {
        let Moves { chunks, all } = Moves::new(collective, reducers, size);
        let mut steps: Vec<_> = Rank::all(size).map(|own| announcement(size, own)).collect();
        for Move { worker, sources, destinations } in all {
            let place = |rank, local| if rank == worker { local } else { Operand::Peer(rank) };
            let own_chunk = sources.iter().find(|source| source.0 == worker).unwrap().1;
            for &(from, chunk) in sources.iter().filter(|source| source.0 != worker) {
                steps[from.index()].push(step(
                    chunk,
                    vec![Operand::Input],
                    vec![Operand::Peer(worker)],
                ));
            }
            steps[worker.index()].push(step(
                own_chunk,
                sources.iter().map(|&(from, _)| place(from, Operand::Input)).collect(),
                destinations.iter().map(|&(to, _)| place(to, Operand::Output)).collect(),
            ));
            for &(to, chunk) in &destinations {
                match to == worker {
                    true => assert_eq!(chunk, own_chunk),
                    false => steps[to.index()].push(step(
                        chunk,
                        vec![Operand::Peer(worker)],
                        vec![Operand::Output],
                    )),
                }
            }
        }
        prove(collective, chunks, steps);
    }
}

#[test]
fn one_reducer_makes_an_all_reduce_a_single_move() {
    assert_eq!(Moves::new(Collective::AllReduce, Reducers::One, 5).all.len(), 1);
    assert_eq!(Moves::new(Collective::AllReduce, Reducers::All, 5).all.len(), 5);
}

#[test]
fn shares_are_aligned_and_cover_the_whole_once() {
    for (total, chunks) in [(0, 3), (2, 3), (256, 2), (258, 2), (100_000, 7)] {
        let shares = ChunkRanges::new(Cut::Whole(total), chunks).input;
        assert!(shares.iter().cloned().flatten().eq(0..total));
        assert!(shares.iter().all(|share| share.is_empty() || share.start % ALIGNMENT == 0));
    }
}
