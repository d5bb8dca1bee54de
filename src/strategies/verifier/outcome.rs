//! What each rank must end with: the definition of each collective.

use super::claim::Claim;
use super::symbol::Symbol;
use super::symbolic_rank::SymbolicRank;
use crate::collective::Collective;
use crate::rank::Rank;

enum Expected {
    /// The sum of this chunk over all ranks.
    Total,
    Term(Rank, usize),
    Untouched,
}

fn expected(claim: &Claim, rank: Rank, chunk: usize) -> Expected {
    let (owner, within) =
        (Rank::new(chunk / claim.per_block() % claim.size), chunk % claim.per_block());
    match claim.collective {
        Collective::AllReduce => Expected::Total,
        Collective::Reduce(root) if rank == root.into() => Expected::Total,
        Collective::ReduceScatter if rank == owner => Expected::Total,
        Collective::Broadcast(root) => Expected::Term(root.into(), chunk),
        Collective::Scatter(root) if rank == owner => Expected::Term(root.into(), chunk),
        Collective::Gather(root) if rank == root.into() => Expected::Term(owner, chunk),
        Collective::AllGather => Expected::Term(owner, chunk),
        Collective::AllToAll => Expected::Term(owner, rank.index() * claim.per_block() + within),
        _ => Expected::Untouched,
    }
}

pub fn check(claim: &Claim, states: &[SymbolicRank]) -> Result<(), String> {
    for (rank, state) in Rank::all(claim.size).zip(states) {
        for (chunk, found) in state.output.iter().enumerate() {
            let (symbol, step) =
                found.as_ref().map_or((None, None), |(symbol, step)| (Some(symbol), *step));
            let first = states[0].output[chunk].as_ref().map(|(symbol, _)| symbol);
            let fault = match (expected(claim, rank, chunk), symbol) {
                (Expected::Untouched, _) => {
                    step.map(|_| "is written, though this rank does not get it".into())
                }
                (_, None) => Some("is lost: no step writes it".into()),
                (Expected::Term(from, at), Some(symbol)) => (*symbol != Symbol::term(from, at))
                    .then(|| format!("is not chunk {at} of {from}")),
                (Expected::Total, Some(symbol)) => {
                    symbol.shortfall(chunk, claim.size).or_else(|| {
                        let differs =
                            claim.collective == Collective::AllReduce && Some(symbol) != first;
                        differs.then(|| {
                            "is summed in another order than on rank 0, so floats would differ"
                                .into()
                        })
                    })
                }
            };
            if let Some(fault) = fault {
                let step = step.map_or("after its last step".into(), |step| format!("step {step}"));
                return Err(format!("{rank}, {step}: chunk {chunk} {fault}"));
            }
        }
        let mut sources = claim.plans[rank.index()].steps.iter().flat_map(|step| &step.sources);
        if let Some(unheard) =
            state.heard.first_missing(claim.size).filter(|_| sources.any(|it| it.peer().is_some()))
        {
            return Err(format!(
                "{rank} receives, but hears nothing of {unheard}, and would miss a mismatch: add a signal"
            ));
        }
    }
    Ok(())
}
