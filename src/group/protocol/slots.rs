//! Gives each rank a device slot: a number that it keeps for life, and that no other rank with the
//! same GPUs holds. Whoever makes a roster decides, so newcomers and survivors agree.
//!
//! A rank with no choice of GPU must not use up the slot of one that has. It still gets a free slot,
//! since it may see more than it seems to, as through Vulkan.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::roster::{DeviceSlot, Member, NodeId, NodeInfo, Roster};

/// Fills in the slots of the members that have none. `departed` are members of earlier groups.
pub fn assign<'a>(
    members: &mut [Member],
    departed: &[Member],
    info: impl Fn(NodeId) -> Option<&'a NodeInfo>,
) {
    let mut machines = HashMap::<_, Vec<_>>::new();
    for member in members {
        let Some(info) = info(member.node) else { continue };
        machines.entry(info.machine()).or_default().push((member, info));
    }
    let departed: Vec<_> = departed.iter().filter_map(|it| Some((it, info(it.node)?))).collect();
    for nodes in machines.values_mut() {
        nodes.sort_by_key(|(_, info)| !info.gpus.has_choice());
        assign_on_machine(nodes, &departed);
    }
}

fn assign_on_machine(nodes: &mut [(&mut Member, &NodeInfo)], departed: &[(&Member, &NodeInfo)]) {
    // A restarted process comes first. It may still have memory on its old device.
    for at in 0..nodes.len() {
        let (member, info) = &nodes[at];
        if member.slots.is_empty()
            && let Some((old, _)) = departed.iter().find(|(_, old)| is_restart(old, info))
            && old.slots.len() == member.ids.len()
            && held(nodes, info).is_disjoint(&old.slots.iter().copied().collect())
        {
            nodes[at].0.slots = old.slots.clone();
        }
    }
    for at in 0..nodes.len() {
        let (member, info) = &nodes[at];
        if member.slots.is_empty() {
            let held = held(nodes, info);
            let free = (0..).map(DeviceSlot).filter(|slot| !held.contains(slot));
            nodes[at].0.slots = free.take(member.ids.len()).collect();
        }
    }
}

/// The slots that `own` must leave to `nodes`.
fn held(nodes: &[(&mut Member, &NodeInfo)], own: &NodeInfo) -> BTreeSet<DeviceSlot> {
    let rivals = nodes.iter().filter(|(_, info)| info.gpus.overlaps(&own.gpus));
    let rivals = rivals.filter(|(_, info)| info.gpus.has_choice() || !own.gpus.has_choice());
    rivals.flat_map(|(member, _)| member.slots.iter().copied()).collect()
}

fn is_restart(old: &NodeInfo, new: &NodeInfo) -> bool {
    old.launcher_rank == new.launcher_rank
        && old.machine() == new.machine()
        && old.gpus.overlaps(&new.gpus)
}

/// The members of `old` and its predecessors that may yet be restarted, once `members` go on.
pub fn departed<'a>(
    old: &Roster,
    members: &[Member],
    info: impl Fn(NodeId) -> Option<&'a NodeInfo>,
) -> Vec<Member> {
    let launcher_rank = |member: &Member| info(member.node)?.launcher_rank;
    let present: HashSet<_> = members.iter().filter_map(launcher_rank).collect();
    let is_missing = |it: &&Member| launcher_rank(it).is_some_and(|rank| !present.contains(&rank));
    old.workers().iter().chain(&old.departed).filter(is_missing).cloned().collect()
}

#[cfg(test)]
mod tests;
