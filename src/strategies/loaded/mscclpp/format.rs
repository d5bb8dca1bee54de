//! As much of MSCCL++'s JSON format as says where data goes, and in which order.

use std::num::{NonZeroU32, NonZeroU64};

use serde::Deserialize;

#[derive(Deserialize)]
pub struct File {
    pub name: String,
    pub collective: String,
    pub protocol: String,
    pub inplace: bool,
    pub gpus: Vec<Gpu>,
    #[serde(default)]
    pub min_message_size: u64,
    pub max_message_size: Option<u64>,
}

#[derive(Deserialize)]
pub struct Gpu {
    id: Option<usize>,
    pub input_chunks: usize,
    pub output_chunks: usize,
    pub scratch_chunks: usize,
    pub threadblocks: Vec<Block>,
    #[serde(default)]
    pub channels: Vec<Channels>,
    #[serde(default)]
    pub remote_buffers: Vec<RemoteBuffer>,
    #[serde(default)]
    pub semaphores: Vec<Semaphore>,
}

#[derive(Deserialize)]
pub struct Channels {
    pub channel_type: String,
    #[serde(default)]
    pub connected_to: Vec<usize>,
}

#[derive(Deserialize)]
pub struct RemoteBuffer {
    pub rank: usize,
    #[serde(rename = "type")]
    pub buffer: Buffer,
}

#[derive(Deserialize)]
pub struct Semaphore {
    pub init_value: i32,
}

#[derive(Deserialize)]
pub struct Block {
    id: Option<usize>,
    ops: Vec<Operation>,
    #[serde(default)]
    pub channels: Vec<References>,
    #[serde(default)]
    pub remote_buffer_refs: Vec<References>,
}

/// A thread block's numbers for its GPU's channels, or remote buffers, of one type.
#[derive(Deserialize)]
pub struct References {
    #[serde(alias = "access_channel_type")]
    pub channel_type: String,
    #[serde(alias = "remote_buffer_ids")]
    pub channel_ids: Vec<usize>,
}

#[derive(Deserialize)]
pub struct Operation {
    pub name: String,
    #[serde(default)]
    pub src_buff: Vec<Chunks>,
    #[serde(default)]
    pub dst_buff: Vec<Chunks>,
    #[serde(default)]
    pub channel_type: String,
    #[serde(default)]
    pub channel_ids: Vec<usize>,
    #[serde(default)]
    pub semaphore_ids: Vec<usize>,
    #[serde(default)]
    pub barrier_id: usize,
    #[serde(default)]
    pub num_threadblocks: usize,
    pub tbg_info: Option<Part>,
    reduce_op: Option<String>,
    iter_context: Option<Pipeline>,
    /// The body of a pipeline.
    #[serde(default)]
    ops: Vec<Operation>,
}

/// A loop that runs its body on one piece after another, as our rounds do.
#[derive(Clone, Copy, Deserialize)]
pub struct Pipeline {
    /// The bytes in a piece.
    pub unit_size: NonZeroU64,
    /// How many chunks the pieces cover in all.
    pub num_chunks: NonZeroU32,
}

/// One thread block's part in an operation that several share.
#[derive(Deserialize)]
pub struct Part {
    pub tb_id: u32,
    pub tbg_size: NonZeroU32,
}

#[derive(Deserialize)]
pub struct Chunks {
    #[serde(rename = "type")]
    pub buffer: Option<Buffer>,
    pub buffer_id: Option<usize>,
    pub index: usize,
    pub size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
pub enum Buffer {
    #[serde(rename = "i")]
    Input,
    #[serde(rename = "o")]
    Output,
    #[serde(rename = "s")]
    Scratch,
}

impl Block {
    /// With each pipeline's body in its place, once.
    pub fn operations(&self) -> impl Iterator<Item = (&Operation, Option<Pipeline>)> {
        self.ops.iter().flat_map(|operation| {
            let (body, pipeline) = match operation.name.as_str() {
                "pipeline" => (&operation.ops[..], operation.iter_context),
                _ => (std::slice::from_ref(operation), None),
            };
            body.iter().map(move |inner| (inner, pipeline))
        })
    }
}

impl File {
    fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.gpus.iter().flat_map(|gpu| &gpu.threadblocks)
    }

    pub fn operations(&self) -> impl Iterator<Item = &Operation> {
        self.blocks().flat_map(Block::operations).map(|(operation, _)| operation)
    }

    /// Refuses what has no counterpart in our plans, and so would get lost in translation.
    pub fn check(&self) -> Result<(), String> {
        if !matches!(self.protocol.as_str(), "Simple" | "LL") {
            return Err(format!("its protocol {:?} is unknown", self.protocol));
        }
        for (rank, gpu) in self.gpus.iter().enumerate() {
            if let Some(id) = gpu.id.filter(|&id| id != rank) {
                return Err(format!("the GPU in place {rank} has the id {id}"));
            }
            for (index, block) in gpu.threadblocks.iter().enumerate() {
                if let Some(id) = block.id.filter(|&id| id != index) {
                    return Err(format!("thread block {index} of rank {rank} has the id {id}"));
                }
            }
        }
        let mut outer = self.blocks().flat_map(|block| &block.ops);
        if outer.any(|it| it.name == "pipeline" && it.iter_context.is_none()) {
            return Err("a pipeline has no `iter_context`".into());
        }
        self.check_operator()
    }

    /// Our plans reduce with the call's operator in every step.
    fn check_operator(&self) -> Result<(), String> {
        let reductions = self.operations().filter(|operation| operation.reduces());
        let mut operators = reductions.map(|it| it.reduce_op.as_deref().unwrap_or("sum"));
        let Some(first) = operators.next() else { return Ok(()) };
        match operators.find(|&other| other != first) {
            Some(other) => Err(format!("it reduces with both {first:?} and {other:?}")),
            None if matches!(first, "sum" | "min" | "max") => Ok(()),
            None => Err(format!("its operator {first:?} is unknown")),
        }
    }
}

impl Operation {
    /// Their names all start with "reduce" or "read, reduce".
    fn reduces(&self) -> bool {
        self.name.starts_with("re") || self.name.starts_with("rre")
    }
}
