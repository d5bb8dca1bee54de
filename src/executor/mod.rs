//! Runs one rank's plan over its links: the only code that moves and reduces data.

mod buffers;
mod crowding;
mod layout;
mod links;
mod program;
mod run;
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
use crate::strategies::{Pattern, Preferences, Recipe, Request, Topology, select};

/// One call, with its types erased.
pub(crate) struct Call<'a> {
    pub signature: Signature,
    pub pattern: Pattern,
    pub cut: Cut<'a>,
    pub buffers: Buffers<'a>,
}

pub(crate) struct Executor {
    rank: Rank,
    topology: Arc<Topology>,
    preferences: Preferences,
    geometry: Geometry,
    links: Links,
    programs: Vec<Program>,
    known: HashMap<Recipe, usize>,
    /// The last choice made, which a loop of equal calls makes again.
    last: Option<(Request, usize)>,
    workspace: Workspace,
}

impl Executor {
    pub fn new(
        rank: Rank,
        topology: Arc<Topology>,
        preferences: Preferences,
        links: Links,
    ) -> Self {
        Self {
            rank,
            geometry: Geometry::of(&topology),
            topology,
            preferences,
            links,
            programs: Vec::new(),
            known: HashMap::new(),
            last: None,
            workspace: Workspace::default(),
        }
    }

    /// Binds `call` to a plan. Nothing moves until the run is passed to [`complete`].
    #[inline]
    pub fn start<'a>(&'a mut self, call: &'a Call<'a>, number: u64, history: u32) -> Run<'a> {
        let reduction = call.signature.data_type().zip(call.signature.op());
        let request = Request {
            pattern: call.pattern,
            bytes: call.cut.total(),
            single_step: reduction.is_some_and(|(data_type, op)| data_type.needs_single_step(op)),
        };
        let index = match self.last {
            Some((last, index)) if last == request => index,
            _ => self.choose(request),
        };
        let program = &self.programs[index];
        let kernel = reduction.and_then(|(data_type, op)| Kernel::new(data_type, op));
        Run::new(
            program,
            Layout::new(&call.cut, program, self.geometry, self.topology.size()),
            &call.buffers,
            kernel.unwrap_or(Kernel::COPY),
            Envelope { call: number as u32, history, bytes: 0, signature: call.signature },
            &mut self.links,
            &mut self.workspace,
        )
    }

    fn choose(&mut self, request: Request) -> usize {
        let recipe = select(request, &self.topology, &self.preferences);
        let index = *self.known.entry(recipe).or_insert_with(|| {
            let program = Program::new(recipe.plan(&self.topology, self.rank));
            self.links.need(program.peers());
            self.programs.push(program);
            self.programs.len() - 1
        });
        self.last = Some((request, index));
        index
    }
}
