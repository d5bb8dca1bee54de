//! When calls take the route through CUDA IPC. All ranks come to the same answers.

use std::collections::BTreeSet;

use super::agreement::DeviceId;
use crate::rank::Rank;
use crate::strategies::Topology;

/// A refusal costs about as much as a small call, so this keeps a lasting one cheap.
const LONGEST_PAUSE: u32 = 256;

/// The system may refuse one page, or lack memory for a moment. So calls try again, ever more rarely.
#[derive(Default)]
pub struct Retries {
    pause: u32,
    calls_to_skip: u32,
}

impl Retries {
    /// To be called once for each call.
    pub fn is_due(&mut self) -> bool {
        let is_due = self.calls_to_skip == 0;
        self.calls_to_skip = self.calls_to_skip.saturating_sub(1);
        is_due
    }

    pub fn note(&mut self, has_succeeded: bool) {
        if has_succeeded {
            self.pause = 0;
        } else {
            self.calls_to_skip = self.pause;
            self.pause = (2 * self.pause).clamp(1, LONGEST_PAUSE);
        }
    }
}

/// The devices to which `rank`'s needs peer access. Mapping another process's memory enables that
/// by itself.
pub fn other_devices_of_process(
    topology: &Topology,
    devices: &[DeviceId],
    rank: Rank,
) -> BTreeSet<u32> {
    let process = |rank| topology.location(rank).process;
    let threads = Rank::all(devices.len()).filter(|&other| process(other) == process(rank));
    let indices = threads.map(|other| devices[other.index()].index);
    indices.filter(|&index| index != devices[rank.index()].index).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::strategies::Location;

    #[test]
    fn a_refusal_is_retried_at_once_and_a_lasting_one_rarely() {
        let tries = |succeeds: fn(usize) -> bool| {
            let mut retries = Retries::default();
            let is_tried = |&call: &usize| {
                let is_due = retries.is_due();
                if is_due {
                    retries.note(succeeds(call));
                }
                is_due
            };
            Vec::from_iter((0..2000).filter(is_tried))
        };
        assert_eq!(tries(|call| call % 10 != 3).len(), 2000);
        let lasting = tries(|_| false);
        assert_eq!(lasting[..6], [0, 1, 3, 6, 11, 20]);
        assert!(lasting.len() < 20 && lasting.last() > Some(&1700));
        assert!(tries(|call| call > 50).ends_with(&Vec::from_iter(100..2000)));
    }

    #[test]
    fn threads_get_peer_access_to_the_other_gpus_of_their_process() {
        let places = [(0, 0), (0, 1), (0, 1), (0, 2), (1, 3), (1, 0)];
        let location = |(process, _)| Location { machine: 0, host: 0, process, crowded: false };
        let topology = Topology::new(places.map(location).into());
        let devices = places.map(|(_, index)| DeviceId { runtime: 1, index, uuid: [1; 16] });
        let of = |rank| Vec::from_iter(other_devices_of_process(&topology, &devices, Rank(rank)));
        assert_eq!([of(0), of(2), of(5)], [vec![1, 2], vec![0, 2], vec![3]]);
    }
}
