//! Times the steps of one run from the sixth on, and counts the kernels that are new after the third.

use std::collections::HashSet;
use std::time::Instant;

use burn::tensor::Device;
use burn_ccl::Communicator;
use cubecl::hash::StableHash;
use cubecl::launched::LaunchedKernels;

pub const SAMPLES: usize = 8;
pub const STEPS: usize = 25;
const FIRST_TIMED: usize = 5;

pub struct Stopwatch {
    comm: Communicator,
    device: Device,
    begun: usize,
    start: Instant,
    launched: Option<LaunchedKernels>,
    early_kernels: HashSet<StableHash>,
    pub step_ms: f64,
    pub late_kernels: usize,
}

impl Stopwatch {
    /// Counting kernels slows each launch, so a run that counts has no time worth reporting.
    pub fn new(comm: &Communicator, device: &Device, counts_kernels: bool) -> Self {
        Self {
            comm: comm.clone(),
            device: device.clone(),
            begun: 0,
            start: Instant::now(),
            launched: counts_kernels.then(LaunchedKernels::new),
            early_kernels: HashSet::new(),
            step_ms: 0.0,
            late_kernels: 0,
        }
    }

    /// To be called before each step, and after the last.
    pub fn begin_step(&mut self) {
        match self.begun {
            3 if self.launched.is_some() => {
                self.wait_for_all();
                self.early_kernels = self.take_kernels();
                self.launched = Some(LaunchedKernels::new());
            }
            FIRST_TIMED => {
                self.wait_for_all();
                self.start = Instant::now();
            }
            STEPS => {
                self.wait_for_all();
                self.step_ms =
                    self.start.elapsed().as_secs_f64() * 1e3 / (STEPS - FIRST_TIMED) as f64;
                self.late_kernels = self.take_kernels().difference(&self.early_kernels).count();
            }
            _ => {}
        }
        self.begun += 1;
    }

    pub fn wait_for_all(&self) {
        self.device.sync().expect("the device works");
        self.comm.barrier().expect("the group works");
    }

    fn take_kernels(&mut self) -> HashSet<StableHash> {
        self.launched.take().into_iter().flat_map(LaunchedKernels::finish).collect()
    }
}
