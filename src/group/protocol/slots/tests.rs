//! Slots on described machines.

use std::ops::Range;

use super::*;
use crate::local::{HostId, VisibleGpus};

/// A process in a container of its own.
#[derive(Clone)]
struct Process {
    machine: &'static str,
    files: Range<u64>,
    cuda_variable: Option<&'static str>,
    ranks: u64,
}

const PLAIN: Process = Process { machine: "a", files: 0..8, cuda_variable: None, ranks: 1 };

fn with_files(files: Range<u64>) -> Process {
    Process { files, ..PLAIN }
}

fn with_variable(cuda_variable: &'static str) -> Process {
    Process { cuda_variable: Some(cuda_variable), ..PLAIN }
}

struct Job {
    infos: Vec<NodeInfo>,
    roster: Roster,
}

impl Job {
    fn new(founders: impl IntoIterator<Item = Process>) -> Self {
        let mut job = Self { infos: Vec::new(), roster: Roster::first(0, Vec::new()) };
        job.replace(&[], founders.into_iter().enumerate());
        job
    }

    /// Processes go by their launcher's ranks.
    fn replace(&mut self, dead: &[usize], newcomers: impl IntoIterator<Item = (usize, Process)>) {
        let mut members = self.roster.members.clone();
        members.retain(|it| !dead.contains(&self.infos[it.node.0 as usize].launcher_rank.unwrap()));
        for (launcher_rank, Process { machine, files, cuda_variable, ranks }) in newcomers {
            let id = NodeId(self.infos.len() as u64);
            let host_id = HostId { pid_namespace: id.0, ..HostId::named(machine.into()) };
            self.infos.push(NodeInfo {
                launcher_rank: Some(launcher_rank),
                gpus: VisibleGpus::new(files.collect(), [cuda_variable, None, None]),
                ..NodeInfo::described(id, host_id)
            });
            members.push(Member::new(id, (0..ranks).collect(), None));
        }
        let info = |node: NodeId| self.infos.get(node.0 as usize);
        assign(&mut members, &self.roster.departed, info);
        self.roster.departed = departed(&self.roster, &members, info);
        self.roster.members = members;
    }

    fn slots(&self) -> Vec<u32> {
        self.roster.members.iter().flat_map(|it| &it.slots).map(|slot| slot.0).collect()
    }
}

#[test]
fn ranks_that_see_the_same_gpus_take_turns() {
    let elsewhere = Process { machine: "b", ..PLAIN };
    let threads = Process { ranks: 2, ..PLAIN };
    let cases: [(Vec<_>, &[u32]); _] = [
        (vec![PLAIN; 4], &[0, 1, 2, 3]),
        (vec![PLAIN, elsewhere.clone(), PLAIN, elsewhere], &[0, 0, 1, 1]),
        (vec![threads.clone(), PLAIN, threads], &[0, 1, 2, 3, 4]),
        ([0..1, 1..2, 2..3].map(with_files).into(), &[0, 0, 0]),
        ([0..4, 4..8, 0..4, 4..8, 4..8].map(with_files).into(), &[0, 0, 1, 1, 2]),
        ([0..0, 0..2, 0..8].map(with_files).into(), &[2, 0, 1]),
        (["0,1", "2,3", "0, 1", "2,3"].map(with_variable).into(), &[0, 0, 1, 1]),
        (["0,1", "1,0"].map(with_variable).into(), &[0, 0]),
        (vec![PLAIN, with_variable("0,1"), with_variable("0,1,2")], &[0, 1, 2]),
        // Any slot picks a rank's only CUDA device, and Vulkan still sees them all.
        (["0", "1", "2"].map(with_variable).into(), &[0, 1, 2]),
    ];
    for (case, (processes, expected)) in cases.into_iter().enumerate() {
        assert_eq!(Job::new(processes).slots(), expected, "case {case}");
    }
}

#[test]
fn a_rank_with_no_choice_of_gpu_uses_up_no_turn() {
    let pair = with_variable("0,1");
    for bystander in [with_files(0..0), with_variable(""), with_variable("2")] {
        assert_eq!(Job::new([pair.clone(), bystander.clone(), pair.clone()]).slots(), [0, 2, 1]);

        let mut job = Job::new([pair.clone(), bystander]);
        job.replace(&[], [(2, pair.clone())]);
        assert_eq!(job.slots(), [0, 1, 1]);
    }
}

#[test]
fn restarted_ranks_get_their_own_slots_in_any_order() {
    let mut job = Job::new(vec![PLAIN; 5]);
    job.replace(&[1, 2], []);
    job.replace(&[3], []);
    assert_eq!(job.slots(), [0, 4]);
    job.replace(&[], [(3, PLAIN)]);
    assert_eq!(job.slots(), [0, 4, 3]);
    job.replace(&[], [(9, PLAIN), (1, PLAIN)]);
    assert_eq!(job.slots(), [0, 4, 3, 2, 1]);
    // Its own is taken by now.
    job.replace(&[], [(2, PLAIN)]);
    assert_eq!(job.slots(), [0, 4, 3, 2, 1, 5]);
    assert!(job.roster.departed.is_empty());
}

#[test]
fn a_rank_that_comes_back_changed_gets_the_lowest_free_slots() {
    let cases: [(_, &[u32]); _] = [
        (Process { machine: "b", ..PLAIN }, &[1, 0]),
        (with_files(8..9), &[1, 0]),
        (Process { ranks: 2, ..PLAIN }, &[1, 0, 2]),
    ];
    for (newcomer, expected) in cases {
        let mut job = Job::new(vec![PLAIN; 3]);
        job.replace(&[0, 2], []);
        job.replace(&[], [(2, newcomer)]);
        assert_eq!(job.slots(), expected);
    }
}
