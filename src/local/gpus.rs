//! Which of its machine's GPUs a process may use. No driver is asked, since most jobs load none.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::system;

const VARIABLES: [&str; 3] =
    ["CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"];

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct VisibleGpus {
    /// The device number of each GPU's file that the process may open.
    files: BTreeSet<u64>,
    /// The entries of each of [`VARIABLES`].
    lists: [Vec<String>; 3],
    has_choice: bool,
}

impl VisibleGpus {
    pub fn of_this_process() -> Self {
        let values = VARIABLES.map(|name| std::env::var(name).ok());
        Self::new(system::gpu_files(), values.each_ref().map(Option::as_deref))
    }

    /// `values` are those of [`VARIABLES`].
    pub fn new(files: BTreeSet<u64>, values: [Option<&str>; 3]) -> Self {
        let lists_several = |value: &&str| value.contains(',');
        let has_choice = !files.is_empty() && values.iter().flatten().all(lists_several);
        // A list of one leaves its own backend no choice, and other backends ignore it.
        let lists = values.map(|value| {
            let entries = value.filter(lists_several).into_iter().flat_map(|it| it.split(','));
            entries.map(|entry| entry.trim().to_owned()).collect()
        });
        Self { files, lists, has_choice }
    }

    /// False for a process that seems to have no GPU, or is told which one to use.
    pub fn has_choice(&self) -> bool {
        self.has_choice
    }

    /// Whether two processes of one machine choose among the same GPUs.
    pub fn overlaps(&self, other: &Self) -> bool {
        // NVIDIA's driver may make its files on first use, so an earlier process may have seen fewer.
        let has_same_files =
            self.files.is_subset(&other.files) || other.files.is_subset(&self.files);
        let mut lists = self.lists.iter().zip(&other.lists);
        has_same_files && lists.all(|(a, b)| a.starts_with(b) || b.starts_with(a))
    }
}
