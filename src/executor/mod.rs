//! Runs one rank's plan over its links: the only code that moves and reduces host data.

mod buffers;
mod call;
mod channels;
mod crowding;
mod geometry;
mod links;
mod program;
mod queue;
mod run;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod tiling;
mod wait;
mod watchdog;

use std::collections::HashMap;
use std::sync::Arc;

pub(crate) use self::buffers::{Buffers, Piece};
pub(crate) use self::call::{Blocks, Call, CallSpec, Cut};
pub(crate) use self::channels::Channels;
use self::geometry::Geometry;
pub(crate) use self::links::Links;
use self::program::Program;
pub(crate) use self::queue::{Job, WorkQueue};
pub(crate) use self::run::Run;
use self::run::Workspace;
use self::tiling::Tiling;
pub(crate) use self::wait::{complete, complete_either};
pub(crate) use self::watchdog::{Poller, WaitContext};
use crate::collective::Collective;
use crate::kernels::Kernel;
use crate::link::Envelope;
use crate::rank::Rank;
use crate::strategies::{Algorithm, Catalog, Choice, Request, Topology};

/// The cache of choices is cleared at this size, since a program may use ever new lengths.
const MOST_CHOICES: usize = 4096;

/// A call's number, and which part of it this executor runs, and how.
#[derive(Clone, Copy, Default)]
pub(crate) struct RunOptions {
    pub number: u64,
    pub history: u32,
    /// In place of the catalog's.
    pub choice: Option<Choice>,
    /// This executor's channel, and how many share the call's rounds.
    pub stripe: Option<(usize, usize)>,
}

type ChoiceKey = (Request, Option<Choice>);

pub(crate) struct Executor {
    rank: Rank,
    topology: Arc<Topology>,
    catalog: Arc<Catalog>,
    links: Links,
    programs: Vec<Program>,
    /// Of each program: its collective, algorithm and tile.
    program_index: HashMap<(Collective, Algorithm, usize), usize>,
    choices: HashMap<ChoiceKey, usize>,
    /// The last choice made, which a loop of equal calls makes again.
    last: Option<(ChoiceKey, usize)>,
    workspace: Workspace,
}

impl Executor {
    pub fn new(rank: Rank, topology: Arc<Topology>, catalog: Arc<Catalog>, links: Links) -> Self {
        let (programs, program_index, choices, workspace) = Default::default();
        Self {
            rank,
            topology,
            catalog,
            links,
            programs,
            program_index,
            choices,
            last: None,
            workspace,
        }
    }

    /// Binds `call` to a plan. Nothing moves until the run is passed to [`complete`].
    #[inline(always)]
    pub fn start<'a>(&'a mut self, call: &'a Call<'a>, options: RunOptions) -> Run<'a> {
        let index = self.program_for(call, options);
        let (program, signature) = (&self.programs[index], call.spec.signature);
        let kernel = signature
            .data_type()
            .zip(signature.op())
            .and_then(|(data_type, op)| Kernel::new(data_type, op));
        Run::new(
            program,
            Tiling::new(&call.spec.cut, program, options.stripe, self.topology.size()),
            call,
            kernel.unwrap_or(Kernel::COPY),
            Envelope { call: options.number as u32, history: options.history, bytes: 0, signature },
            &mut self.links,
            &mut self.workspace,
        )
    }

    pub fn works_in_place(&mut self, call: &Call, options: RunOptions) -> bool {
        let index = self.program_for(call, options);
        self.programs[index].works_in_place
    }

    #[inline]
    fn program_for(&mut self, call: &Call, options: RunOptions) -> usize {
        let key = (call.spec.request(), options.choice);
        match self.last {
            Some((last, index)) if last == key => index,
            _ => self.choose(key),
        }
    }

    fn choose(&mut self, key @ (request, forced): ChoiceKey) -> usize {
        if self.choices.len() == MOST_CHOICES {
            self.choices.clear();
        }
        let Self { rank, topology, catalog, links, programs, program_index, .. } = self;
        let index = *self.choices.entry(key).or_insert_with(|| {
            let Choice { algorithm, tile } =
                forced.unwrap_or_else(|| catalog.select(request, topology));
            let loaded = catalog.loaded(algorithm);
            let protocol = loaded.map(|it| it.protocol()).unwrap_or_default();
            let tile =
                tile.unwrap_or_else(|| Geometry::usual_tile(topology, protocol, request.bytes));
            *program_index.entry((request.collective, algorithm, tile)).or_insert_with(|| {
                let plan = catalog.plan(request.collective, algorithm, topology, *rank);
                let geometry = Geometry::new(topology, &plan, tile);
                let name = catalog.name(algorithm).into();
                programs.push(Program::new(
                    plan,
                    name,
                    geometry,
                    loaded.is_none_or(|it| it.is_in_place()),
                ));
                links.need(programs[programs.len() - 1].peers());
                programs.len() - 1
            })
        });
        self.last = Some((key, index));
        index
    }
}
