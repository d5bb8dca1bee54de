//! The flags, which are those of nccl-tests.

use std::path::PathBuf;

use burn_ccl::{CollectiveConfig, ExecutionPlan, ReduceOperation, plan};
use clap::ValueEnum;

use super::case::Benchmark;
use crate::error::Result;
use crate::values::{parse_size, positive};

const MAX_SIZES: usize = 100_000;

#[derive(Clone, clap::Args)]
#[command(
    after_help = "For processes, start it under a launcher: burn-ccl run -n 2 -- burn-ccl perf all_reduce"
)]
pub struct Options {
    /// What to time
    #[arg(value_name = "COLLECTIVE")]
    pub benchmark: Benchmark,

    /// Threads in each process
    #[arg(short = 't', long = "nthreads", default_value_t = 1, value_parser = positive())]
    pub threads: usize,
    /// Ranks for each thread, which drives them through non-blocking calls
    #[arg(short = 'g', long = "ngpus", default_value_t = 1, value_parser = positive())]
    pub ranks_per_thread: usize,

    /// Smallest size, in bytes or with K, M or G [default: 32M, or the largest size if less]
    #[arg(short = 'b', long = "minbytes", value_parser = parse_size)]
    smallest: Option<usize>,
    /// Largest size [default: 32M, or the smallest size if more]
    #[arg(short = 'e', long = "maxbytes", value_parser = parse_size)]
    largest: Option<usize>,
    /// Step between sizes
    #[arg(short = 'i', long = "stepbytes", default_value = "1M", value_parser = parse_size)]
    step: usize,
    /// Factor between sizes, in place of a step
    #[arg(short = 'f', long = "stepfactor", default_value_t = 1, value_parser = positive())]
    factor: usize,
    /// Exactly these sizes, in place of a range
    #[arg(long, value_delimiter = ',', value_parser = parse_size, conflicts_with_all = ["smallest", "largest"])]
    sizes: Vec<usize>,

    /// Operator, for collectives that reduce
    #[arg(short = 'o', long, default_value = "sum")]
    op: OperatorChoice,
    /// Element type
    #[arg(short = 'd', long = "datatype", default_value = "float")]
    data_type: DataTypeChoice,
    /// Root, for collectives that have one: a rank, or `all`
    #[arg(short = 'r', long, default_value = "0")]
    root: String,

    /// Timed iterations [default: enough for a stable figure]
    #[arg(short = 'n', long, value_parser = positive())]
    pub iters: Option<usize>,
    /// Untimed iterations before those
    #[arg(short = 'w', long = "warmup_iters", default_value_t = 2)]
    pub warmup: usize,
    /// Calls in each iteration; times are for one call
    #[arg(short = 'm', long = "agg_iters", default_value_t = 1, value_parser = positive())]
    pub aggregate: usize,
    /// Whose time the table shows: 0 rank 0's, 1 the mean, 2 the least, 3 the greatest
    #[arg(short = 'a', long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(0..=3))]
    pub average: u8,

    /// Accepted for nccl-tests' sake: a process's ranks always join together
    #[arg(short = 'p', long = "parallel_init", default_value_t = 0, value_parser = clap::value_parser!(u8).range(0..=1))]
    parallel_init: u8,
    /// Calls whose results are checked, each on other values
    #[arg(short = 'c', long = "check", default_value_t = 1)]
    pub checks: usize,
    /// 1 puts a barrier after each iteration, so that calls cannot overlap
    #[arg(short = 'z', long, default_value_t = 0, value_parser = clap::value_parser!(u8).range(0..=1))]
    pub blocking: u8,
    /// 1 or 2 allocates the buffers in shared memory
    #[arg(short = 'R', long = "local_register", default_value_t = 0, num_args = 0..=1, default_missing_value = "1", value_parser = clap::value_parser!(u8).range(0..=2))]
    pub shared: u8,

    /// auto, centralized, tree[:ARITY], ring, halving-doubling, one-shot, two-shot, hierarchical or
    /// direct, as far as the collective has it
    #[arg(long)]
    strategy: Option<String>,
    /// Run this execution plan in place of a strategy
    #[arg(long, value_name = "FILE", conflicts_with_all = ["strategy", "root"])]
    plan: Option<PathBuf>,
    /// Time Burn tensors in place of slices
    #[arg(long)]
    tensor: bool,
    /// Time tensors on this device: cpu, or a GPU backend of this build such as cuda or cuda:1
    #[arg(long)]
    device: Option<String>,
    /// Print one JSON line for each size in place of the table
    #[arg(long)]
    pub json: bool,
    /// Draw latency and bandwidth
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

/// The values of `-o`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum OperatorChoice {
    Sum,
    Prod,
    Max,
    Min,
    #[value(alias = "mean")]
    Avg,
    All,
}

/// The values of `-d`.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum DataTypeChoice {
    #[value(alias = "i8")]
    Int8,
    #[value(alias = "u8")]
    Uint8,
    #[value(alias = "i16")]
    Int16,
    #[value(alias = "u16")]
    Uint16,
    #[value(alias = "i32")]
    Int32,
    #[value(alias = "u32")]
    Uint32,
    #[value(alias = "i64")]
    Int64,
    #[value(alias = "u64")]
    Uint64,
    #[value(aliases = ["f16", "float16"])]
    Half,
    #[value(aliases = ["f32", "float32"])]
    Float,
    #[value(aliases = ["f64", "float64"])]
    Double,
    #[value(alias = "bf16")]
    Bfloat16,
    All,
}

/// How `value` is spelled on the command line.
pub fn name(value: impl ValueEnum) -> String {
    value.to_possible_value().expect("no value is hidden").get_name().into()
}

/// The values that `choice` stands for. The last variant of `T` must be `All`.
fn expand<T: ValueEnum + Copy + PartialEq>(choice: T) -> Vec<T> {
    let (&all, each) = T::value_variants().split_last().expect("there are values");
    if choice == all { each.into() } else { vec![choice] }
}

impl Options {
    pub fn sizes(&self) -> Result<Vec<usize>> {
        const DEFAULT: usize = 32 << 20;
        if !self.sizes.is_empty() {
            return Ok(self.sizes.clone());
        }
        let smallest = self.smallest.unwrap_or(self.largest.unwrap_or(DEFAULT).min(DEFAULT));
        let largest = self.largest.unwrap_or(smallest.max(DEFAULT));
        if smallest > largest {
            return Err(format!("-b ({smallest}) is larger than -e ({largest})").into());
        }
        let next = |&size: &usize| match self.factor {
            1 => size.checked_add(self.step),
            factor => size.checked_mul(factor).map(|size| size.max(1)),
        };
        let sizes = std::iter::successors(Some(smallest), next).take_while(|&size| size <= largest);
        match Vec::from_iter(sizes.take(MAX_SIZES + 1)) {
            sizes if sizes.len() > MAX_SIZES => {
                Err(format!("that is over {MAX_SIZES} sizes: raise -i or use -f").into())
            }
            sizes => Ok(sizes),
        }
    }

    /// The device of the tensors, unless slices are timed.
    pub fn device(&self) -> Option<&str> {
        self.device.as_deref().or(self.tensor.then_some("cpu"))
    }

    pub fn data_types(&self) -> Vec<DataTypeChoice> {
        expand(self.data_type)
    }

    /// The operators to time, each with its name in the table.
    pub fn operators(&self) -> Vec<(String, Option<ReduceOperation>)> {
        if !self.benchmark.reduces() {
            return vec![("none".into(), None)];
        }
        let operation = |op| match op {
            OperatorChoice::Prod => ReduceOperation::Prod,
            OperatorChoice::Max => ReduceOperation::Max,
            OperatorChoice::Min => ReduceOperation::Min,
            OperatorChoice::Avg => ReduceOperation::Mean,
            OperatorChoice::Sum | OperatorChoice::All => ReduceOperation::Sum,
        };
        expand(self.op).into_iter().map(|op| (name(op), Some(operation(op)))).collect()
    }

    pub fn roots(&self, size: usize) -> Result<Vec<Option<usize>>> {
        match self.root.parse() {
            _ if !self.benchmark.has_root() => Ok(vec![None]),
            _ if self.root == "all" => Ok((0..size).map(Some).collect()),
            Ok(root) if root < size => Ok(vec![Some(root)]),
            _ => {
                Err(format!("-r is `{}`, but must be `all` or a rank below {size}", self.root)
                    .into())
            }
        }
    }

    /// The plan to run, if there is one, and its root.
    pub fn plan(&self) -> Result<Option<(ExecutionPlan, Option<usize>)>> {
        let Some(plan) = self.plan.as_ref().map(ExecutionPlan::load).transpose()? else {
            return Ok(None);
        };
        let (benchmark, root) = match plan.collective() {
            plan::Collective::AllReduce => (Benchmark::AllReduce, None),
            plan::Collective::Reduce(root) => (Benchmark::Reduce, Some(root)),
            plan::Collective::Broadcast(root) => (Benchmark::Broadcast, Some(root)),
            plan::Collective::AllGather => (Benchmark::AllGather, None),
            plan::Collective::ReduceScatter => (Benchmark::ReduceScatter, None),
            plan::Collective::AllToAll => (Benchmark::Alltoall, None),
            plan::Collective::Gather(root) => (Benchmark::Gather, Some(root)),
            plan::Collective::Scatter(root) => (Benchmark::Scatter, Some(root)),
        };
        if benchmark != self.benchmark {
            return Err(format!(
                "the plan is for {}, not {}",
                name(benchmark),
                name(self.benchmark)
            )
            .into());
        }
        Ok(Some((plan, root.map(usize::from))))
    }

    pub fn config(&self) -> Result<CollectiveConfig> {
        let config =
            CollectiveConfig::default().with_num_devices(self.threads * self.ranks_per_thread);
        let Some(strategy) = &self.strategy else { return Ok(config) };
        let config = match self.benchmark {
            Benchmark::AllReduce => strategy.parse().map(|it| config.with_all_reduce_strategy(it)),
            Benchmark::Reduce => strategy.parse().map(|it| config.with_reduce_strategy(it)),
            Benchmark::Broadcast => strategy.parse().map(|it| config.with_broadcast_strategy(it)),
            Benchmark::AllGather | Benchmark::ReduceScatter => {
                strategy.parse().map(|it| config.with_block_strategy(it))
            }
            _ if matches!(strategy.to_ascii_lowercase().as_str(), "auto" | "direct") => Ok(config),
            _ => Err(format!("`{strategy}` is not one of auto, direct")),
        };
        Ok(config.map_err(|error| format!("--strategy for {}: {error}", name(self.benchmark)))?)
    }
}
