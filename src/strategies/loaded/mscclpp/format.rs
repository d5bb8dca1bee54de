//! As much of MSCCL++'s JSON format as says where data goes, and in which order.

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
    pub ops: Vec<Operation>,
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
    /// The body of a pipeline.
    #[serde(default)]
    pub ops: Vec<Operation>,
}

/// One thread block's part in an operation that several share.
#[derive(Deserialize)]
pub struct Part {
    pub tb_id: usize,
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
