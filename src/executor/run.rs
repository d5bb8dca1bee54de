//! One call in progress: it goes as far as it can without waiting, then says whom it needs.

use std::ops::Range;
use std::time::{Duration, Instant};

use super::buffers::Buffers;
use super::call::Call;
use super::links::{Failure, Links};
use super::program::{Instruction, Program};
use super::tiling::Tiling;
use crate::kernels::{Kernel, SMALLEST_STAGED, Stager, Tile};
use crate::link::{Envelope, Incoming, Outgoing, Role, ZeroCopy};
use crate::rank::Rank;
use crate::strategies::Operand::{self, Input, Output};
use crate::strategies::Step;
use crate::trace::{Event, Track};

/// Memory that runs reuse, so that a repeated call allocates nothing.
#[derive(Default)]
pub struct Workspace {
    sources: Vec<*const u8>,
    destinations: Vec<*mut u8>,
    /// Holds a result for which neither the caller nor a link has a place.
    overflow: Vec<u8>,
    stager: Stager,
    /// The slots of a loaded plan, each as long as a step.
    scratch: Vec<u8>,
}

// SAFETY: the pointers are written and used within one step.
unsafe impl Send for Workspace {}

pub(crate) struct Run<'a> {
    program: &'a Program,
    tiling: Tiling<'a>,
    buffers: &'a Buffers<'a>,
    kernel: Kernel,
    envelope: Envelope,
    pub(super) links: &'a mut Links,
    workspace: &'a mut Workspace,
    step: usize,
    /// The bytes of this step that are done.
    done: usize,
    /// How many tiles have been run, for telling progress from waiting.
    pub(super) tiles: u64,
    is_finished: bool,
    /// Of the whole call.
    bytes: usize,
    pub bytes_sent: u64,
    /// For peers, if the call is timed.
    pub(super) waited: Duration,
}

/// The bytes that one tile of a step covers in the input and in the output.
struct Extent {
    input: usize,
    output: usize,
    bytes: usize,
}

impl Extent {
    fn of(&self, buffer: Operand, skip: usize) -> Range<usize> {
        let start = if buffer == Input { self.input } else { self.output };
        start + skip..start + self.bytes
    }
}

/// What the links have made of a tile's destinations.
struct Reserved {
    /// Whether some link gave no place, and takes the payload at its commit.
    needs_payload: bool,
    /// A destination that nobody else writes to.
    stable: Option<*mut u8>,
}

/// Each peer among `operands`, with the role of its message.
fn peers(operands: &[Operand]) -> impl Iterator<Item = (Rank, Role)> {
    operands.iter().filter_map(|operand| match *operand {
        Input | Output | Operand::Scratch(_) => None,
        Operand::Peer(peer) => Some((peer, Role::Plain)),
        Operand::Loan(peer) => Some((peer, Role::Loan)),
        Operand::Reply(peer) => Some((peer, Role::Reply)),
    })
}

impl<'a> Run<'a> {
    #[inline(always)]
    pub(super) fn new(
        program: &'a Program,
        tiling: Tiling<'a>,
        call: &'a Call<'a>,
        kernel: Kernel,
        envelope: Envelope,
        links: &'a mut Links,
        workspace: &'a mut Workspace,
    ) -> Self {
        let scratch = program.scratch * program.geometry.step();
        if scratch > workspace.scratch.len() {
            workspace.scratch = vec![0; scratch];
        }
        Self {
            program,
            tiling,
            buffers: &call.buffers,
            kernel,
            envelope,
            links,
            workspace,
            step: 0,
            done: 0,
            tiles: 0,
            is_finished: false,
            bytes: call.spec.cut.total(),
            bytes_sent: 0,
            waited: Duration::ZERO,
        }
    }

    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// For a trace, if the run began at `start` and ends now.
    pub fn event(&self, track: Track, call: u64, start: Instant) -> Event {
        Event {
            track,
            call,
            signature: self.envelope.signature,
            strategy: self.program.name.clone(),
            bytes: self.bytes,
            bytes_sent: self.bytes_sent,
            start,
            duration: start.elapsed(),
            waited: self.waited,
        }
    }

    /// For a message: whether this is its sending side.
    pub(super) fn sends(&self) -> bool {
        peers(&self.program.steps[0].step.sources).next().is_none()
    }

    pub fn envelope(&self) -> &Envelope {
        &self.envelope
    }

    /// Returns the peer that the run must wait for, or `None` once it has finished.
    #[inline(never)]
    pub(super) fn advance(&mut self) -> Result<Option<Rank>, Failure> {
        self.links.open()?;
        loop {
            let Some(instruction) = self.program.steps.get(self.step) else {
                if self.tiling.next_round() {
                    self.step = 0;
                    continue;
                }
                let awaited = self.links.settle()?;
                self.is_finished = awaited.is_none();
                return Ok(awaited);
            };
            let step = &instruction.step;
            let input = self.tiling.range(Input, step.span);
            let output = self.tiling.range(Output, step.span);
            let length = if step.sources.contains(&Input) { input.len() } else { output.len() };
            // An empty message still carries the signature, which once is enough.
            if length > 0 || self.tiling.is_first_round() {
                let bytes = self.tiling.tile.min(length - self.done);
                let extent = Extent {
                    input: input.start + self.done,
                    output: output.start + self.done,
                    bytes,
                };
                self.envelope.bytes = bytes as u32;
                if let Some(peer) = self.missing(step, &extent)? {
                    self.links.push_backlog()?;
                    return Ok(Some(peer));
                }
                self.run_tile(instruction, &extent)?;
                self.done += bytes;
                self.tiles += 1;
            }
            if self.done == length {
                (self.step, self.done) = (self.step + 1, 0);
            }
        }
    }

    /// The tile's place in a buffer, if it lies there in one piece.
    #[inline]
    fn whole(&self, buffer: Operand, extent: &Extent) -> Option<*mut u8> {
        let (start, length) = self.buffers.locate(buffer, extent.of(buffer, 0));
        (length == extent.bytes).then_some(start)
    }

    /// A peer that has no room for the tile, or whose part of it has not arrived.
    #[inline]
    fn missing(&mut self, step: &Step, extent: &Extent) -> Result<Option<Rank>, Failure> {
        let lands = step.sources.len() == 1 && step.destinations.contains(&Output);
        let landing = lands.then(|| self.whole(Output, extent)).flatten();
        for (peer, role) in peers(&step.sources) {
            // SAFETY: the landing is this tile of the output, for as long as the tile is awaited.
            let arrived =
                unsafe { self.links.to(peer).arrived(peer, role, &self.envelope, landing) };
            if !arrived.map_err(|error| (peer, error))? {
                return Ok(Some(peer));
            }
        }
        for (peer, role) in peers(&step.destinations) {
            if !self.links.to(peer).has_room(peer, role).map_err(|error| (peer, error))? {
                return Ok(Some(peer));
            }
        }
        Ok(None)
    }

    #[inline]
    fn run_tile(&mut self, instruction: &Instruction, extent: &Extent) -> Result<(), Failure> {
        let step = &instruction.step;
        let zero_copy = instruction.zero_copy_from[usize::from(self.buffers.is_in_place())]
            .and_then(|home| {
                let is_loan = matches!(step.destinations[..], [Operand::Loan(_)]);
                let reply =
                    if is_loan { self.whole(Output, extent)? } else { std::ptr::null_mut() };
                Some(ZeroCopy { payload: self.whole(home, extent)?, reply })
            });
        let envelope = self.envelope;
        let buffer = if step.sources.contains(&Input) { Input } else { Output };
        let skew = self.buffers.skew(buffer, extent.of(buffer, 0).start);
        let message = |role| Outgoing { envelope: &envelope, role, zero_copy, skew };

        let is_revocable = self.gather_sources(step)?;
        let Reserved { needs_payload, stable } = self.gather_destinations(step, message)?;
        let staged = if instruction.only_forwards { self.workspace.destinations.len() } else { 0 };
        let result = match needs_payload {
            true => self.payload(step, extent, is_revocable, stable),
            false => std::ptr::dangling(),
        };
        self.compute(step, extent, staged);
        if is_revocable {
            for (peer, _) in peers(&step.sources) {
                self.links.to(peer).confirm(peer).map_err(|error| (peer, error))?;
            }
        }

        for (peer, role) in peers(&step.destinations) {
            // SAFETY: the whole tile is at `result` if any link needs it. The program says that
            // nothing writes to zero-copy memory this round, later rounds use other bytes, and the
            // run settles or closes its links before the caller gets its buffers back.
            let sent = unsafe { self.links.to(peer).commit(peer, &message(role), result) };
            sent.map_err(|error| (peer, error))?;
            self.bytes_sent += extent.bytes as u64;
        }
        peers(&step.sources).for_each(|(peer, role)| self.links.to(peer).release(peer, role));
        Ok(())
    }

    /// Lists the sources but for the caller's buffers. Returns whether any is revocable.
    #[inline(always)]
    fn gather_sources(&mut self, step: &Step) -> Result<bool, Failure> {
        let mut is_revocable = false;
        self.workspace.sources.clear();
        for &source in &step.sources {
            let incoming = match peers(&[source]).next() {
                Some((peer, role)) => {
                    self.links.to(peer).peek(peer, role).map_err(|error| (peer, error))?
                }
                None => Incoming::stable(self.slot(source).unwrap_or(std::ptr::null_mut())),
            };
            is_revocable |= incoming.is_revocable;
            self.workspace.sources.push(incoming.payload);
        }
        Ok(is_revocable)
    }

    /// Lists the destinations but for the caller's output.
    #[inline(always)]
    fn gather_destinations<'m>(
        &mut self,
        step: &Step,
        message: impl Fn(Role) -> Outgoing<'m>,
    ) -> Result<Reserved, Failure> {
        let mut reserved = Reserved { needs_payload: false, stable: None };
        self.workspace.destinations.clear();
        for (peer, role) in peers(&step.destinations) {
            let place = self.links.to(peer).reserve(peer, &message(role));
            let place = place.map_err(|error| (peer, error))?;
            self.workspace.destinations.extend(place);
            reserved.needs_payload |= place.is_none();
            reserved.stable = reserved.stable.or(place.filter(|_| role == Role::Plain));
        }
        if self.program.scratch > 0 {
            for &destination in &step.destinations {
                let slot = self.slot(destination);
                self.workspace.destinations.extend(slot);
                reserved.stable = reserved.stable.or(slot);
            }
        }
        Ok(reserved)
    }

    /// A place that will hold the whole result, and that no peer can change while links send from
    /// it. If the step has none, it gains the overflow buffer as a destination.
    #[inline(always)]
    fn payload(
        &mut self,
        step: &Step,
        extent: &Extent,
        is_revocable: bool,
        stable: Option<*mut u8>,
    ) -> *const u8 {
        let unchanged = match step.sources[..] {
            [] => Some(std::ptr::dangling()),
            [buffer @ (Input | Output)] => self.whole(buffer, extent).map(<*mut u8>::cast_const),
            [_] if !is_revocable => Some(self.workspace.sources[0]),
            _ => None,
        };
        if let Some(source) = unchanged {
            return source;
        }
        let output = step.destinations.contains(&Output).then(|| self.whole(Output, extent));
        output.flatten().or(stable).unwrap_or_else(|| {
            let Workspace { destinations, overflow, .. } = self.workspace;
            overflow.resize(overflow.len().max(self.tiling.tile), 0);
            let start = overflow.as_mut_ptr();
            destinations.push(start);
            start
        })
    }

    /// The tile's place in the scratch space, if `operand` is there.
    #[inline]
    fn slot(&mut self, operand: Operand) -> Option<*mut u8> {
        let Operand::Scratch(slot) = operand else { return None };
        Some(
            self.workspace
                .scratch
                .as_mut_ptr()
                .wrapping_add(slot as usize * self.program.geometry.step() + self.done),
        )
    }

    /// Adds the caller's buffers to the operands that the links have lent, and runs the kernel.
    /// The first `staged` destinations are fresh tiles that only get a copy.
    #[inline]
    fn compute(&mut self, step: &Step, extent: &Extent, staged: usize) {
        let writes_output = step.destinations.contains(&Output);
        let Workspace { sources, destinations, stager, .. } = self.workspace;
        let divisor = if step.completes { self.tiling.group_size } else { 1 };
        let lent = destinations.len();
        if lent == 0 && !writes_output {
            // The links take the payload from where it lies.
            return;
        }
        let mut done = 0;
        // One pass, unless the tile crosses from one piece of a fused buffer to the next.
        while done < extent.bytes {
            let mut bytes = extent.bytes - done;
            let mut locate = |buffer| {
                let (start, length) = self.buffers.locate(buffer, extent.of(buffer, done));
                bytes = bytes.min(length);
                start
            };
            for (pointer, &source) in sources.iter_mut().zip(&step.sources) {
                if matches!(source, Input | Output) {
                    *pointer = locate(source);
                }
            }
            destinations.truncate(lent);
            destinations.extend(writes_output.then(|| locate(Output)));
            let (tiles, others) =
                destinations.split_at(if bytes < SMALLEST_STAGED { 0 } else { staged });
            // SAFETY: `locate` has checked the caller's bytes, and the links theirs. The verifier
            // proves that no peer touches them during this step, unless it revokes its own memory,
            // and then the result is dropped. Operands cover the same span, so they are the same
            // memory or apart, and a fresh tile is apart from all.
            unsafe {
                tiles.iter().for_each(|&tile| stager.copy(sources[0], tile, bytes));
                self.kernel.run(&Tile { sources, destinations: others, bytes, divisor });
            }
            sources.iter_mut().for_each(|pointer| *pointer = pointer.wrapping_add(bytes));
            destinations.iter_mut().for_each(|pointer| *pointer = pointer.wrapping_add(bytes));
            done += bytes;
        }
    }
}

/// A run that ends early, by an error or a panic, takes back the memory that it has lent.
impl Drop for Run<'_> {
    fn drop(&mut self) {
        if !self.is_finished {
            self.links.close();
        }
    }
}
