//! Runs one rank's plan over its links: the only code that moves and reduces host data.

mod buffers;
mod crowding;
mod layout;
mod links;
mod program;
mod run;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod wait;

use std::collections::HashMap;
use std::sync::Arc;

pub(crate) use self::buffers::{Buffers, Piece};
pub(crate) use self::layout::{Blocks, Cut};
use self::layout::{Geometry, Layout};
pub(crate) use self::links::Links;
use self::program::Program;
pub(crate) use self::run::Run;
use self::run::Workspace;
#[cfg(feature = "cuda")]
pub(crate) use self::wait::Vigil;
pub(crate) use self::wait::{Watch, complete};
use crate::kernels::Kernel;
use crate::link::Envelope;
use crate::rank::Rank;
use crate::signature::Signature;
use crate::strategies::{Algorithm, Catalog, Choice, Pattern, Request, Topology};

/// A program that makes calls of ever new sizes has its choices made anew this often.
const MOST_CHOICES: usize = 4096;

/// One call, with its types erased.
pub(crate) struct Call<'a> {
    pub signature: Signature,
    pub pattern: Pattern,
    pub cut: Cut<'a>,
    pub buffers: Buffers<'a>,
}

impl Call<'_> {
    #[inline]
    pub fn request(&self) -> Request {
        let (reduction, bytes) =
            (self.signature.data_type().zip(self.signature.op()), self.cut.total());
        Request {
            pattern: self.pattern,
            bytes,
            single_step: reduction.is_some_and(|(data_type, op)| data_type.needs_single_step(op)),
            is_even: !matches!(self.cut, Cut::Ragged { .. }),
        }
    }
}

/// A call's place among the others, and what this executor does of it.
#[derive(Clone, Copy, Default)]
pub(crate) struct Order {
    pub number: u64,
    pub history: u32,
    /// In place of the catalog's.
    pub choice: Option<Choice>,
    /// This executor's rail, and how many share the call's rounds.
    pub stripe: Option<(usize, usize)>,
}

type Question = (Request, Option<Choice>);

pub(crate) struct Executor {
    rank: Rank,
    topology: Arc<Topology>,
    catalog: Arc<Catalog>,
    links: Links,
    programs: Vec<Program>,
    /// Of each program: its pattern, algorithm and tile.
    known: HashMap<(Pattern, Algorithm, usize), usize>,
    chosen: HashMap<Question, usize>,
    /// The last choice made, which a loop of equal calls makes again.
    last: Option<(Question, usize)>,
    workspace: Workspace,
}

impl Executor {
    pub fn new(rank: Rank, topology: Arc<Topology>, catalog: Arc<Catalog>, links: Links) -> Self {
        let (programs, known, chosen, workspace) = Default::default();
        Self { rank, topology, catalog, links, programs, known, chosen, last: None, workspace }
    }

    /// Binds `call` to a plan. Nothing moves until the run is passed to [`complete`].
    #[inline(always)]
    pub fn start<'a>(&'a mut self, call: &'a Call<'a>, order: Order) -> Run<'a> {
        let index = self.program_for(call, order);
        let (program, signature) = (&self.programs[index], call.signature);
        let kernel = signature
            .data_type()
            .zip(signature.op())
            .and_then(|(data_type, op)| Kernel::new(data_type, op));
        Run::new(
            program,
            Layout::new(&call.cut, program, order.stripe, self.topology.size()),
            call,
            kernel.unwrap_or(Kernel::COPY),
            Envelope { call: order.number as u32, history: order.history, bytes: 0, signature },
            &mut self.links,
            &mut self.workspace,
        )
    }

    pub fn works_in_place(&mut self, call: &Call, order: Order) -> bool {
        let index = self.program_for(call, order);
        self.programs[index].works_in_place
    }

    #[inline]
    fn program_for(&mut self, call: &Call, order: Order) -> usize {
        let question = (call.request(), order.choice);
        match self.last {
            Some((last, index)) if last == question => index,
            _ => self.choose(question),
        }
    }

    fn choose(&mut self, question @ (request, forced): Question) -> usize {
        if self.chosen.len() == MOST_CHOICES {
            self.chosen.clear();
        }
        let Self { rank, topology, catalog, links, programs, known, .. } = self;
        let index = *self.chosen.entry(question).or_insert_with(|| {
            let Choice { algorithm, tile } =
                forced.unwrap_or_else(|| catalog.select(request, topology));
            let loaded = catalog.loaded(algorithm);
            let protocol = loaded.map(|it| it.protocol()).unwrap_or_default();
            let tile =
                tile.unwrap_or_else(|| Geometry::usual_tile(topology, protocol, request.bytes));
            *known.entry((request.pattern, algorithm, tile)).or_insert_with(|| {
                let plan = catalog.plan(request.pattern, algorithm, topology, *rank);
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
        self.last = Some((question, index));
        index
    }
}
