//! Choices on described machines.

use Route::*;
use VendorChoice::{Auto, NcclLocal, Off};

use super::*;
use crate::strategies::Location;

const INSISTS: VendorChoice = VendorChoice::Nccl;

/// Ranks, each a process of its own unless said otherwise.
struct Machines {
    topology: Topology,
    devices: Vec<DeviceId>,
    offers: Vec<Result<Offer, String>>,
}

/// `hosts` has each rank's. Each has a GPU of its own, and an NCCL that cannot encrypt.
fn machines(hosts: &[usize]) -> Machines {
    let location = |(process, &host)| Location { machine: host, host, process, crowded: false };
    let device = |rank| DeviceId { runtime: 1, index: 0, uuid: [rank as u8 + 1; 16] };
    let encryption = Encryption::Off("NCCL is old".into());
    Machines {
        topology: Topology::new(hosts.iter().enumerate().map(location).collect()),
        devices: (0..hosts.len()).map(device).collect(),
        offers: vec![Ok(Offer { encryption, is_confined: false, has_rdma: false }); hosts.len()],
    }
}

impl Machines {
    fn with(mut self, ranks: &[usize], change: impl Fn(&mut Offer)) -> Self {
        ranks.iter().for_each(|&rank| change(self.offers[rank].as_mut().unwrap()));
        self
    }

    fn with_tls(self, ranks: &[usize]) -> Self {
        self.with(ranks, |offer| offer.encryption = Encryption::On)
    }

    fn without_nccl(mut self, rank: usize) -> Self {
        self.offers[rank] = Err("no such file".into());
        self
    }

    fn with_uuid(mut self, byte: u8) -> Self {
        self.devices.iter_mut().for_each(|device| device.uuid = [byte; 16]);
        self
    }

    fn situation(&self, vendor: VendorChoice, encrypts: bool) -> Situation<'_> {
        let Self { topology, devices, .. } = self;
        Situation { topology, devices, vendor, encrypts, has_chosen_strategy: false }
    }

    fn choose(&self, vendor: VendorChoice, encrypts: bool) -> Result<Choice, String> {
        let situation = self.situation(vendor, encrypts);
        situation.choose_without_offers().map_or_else(|| situation.choose(&self.offers), Ok)
    }
}

#[test]
fn each_kind_of_machine_gets_its_route() {
    let (one, two, lone) = (&[0, 0][..], &[0, 1, 0, 1][..], &[0, 1][..]);
    let all = &[0, 1, 2, 3];
    let other_key = |offer: &mut Offer| offer.encryption = Encryption::OtherKey;
    // The routes under `auto`, `auto` without encryption, `nccl`, `nccl-local` and `off`.
    let (ipc, staged, nccl, local) = (Some(Ipc), Some(Staged), Some(Nccl), Some(NcclWithinHosts));
    let table = [
        (machines(one), [nccl, nccl, nccl, nccl, ipc]),
        (machines(one).with_uuid(1), [ipc, ipc, nccl, nccl, ipc]),
        (machines(one).with_uuid(0), [staged; 5]),
        (machines(one).without_nccl(1), [ipc, ipc, None, None, ipc]),
        (machines(one).with_tls(&[0]), [ipc, ipc, None, None, ipc]),
        (machines(two), [local, nccl, nccl, local, staged]),
        (machines(two).with_tls(all), [nccl, nccl, nccl, local, staged]),
        (machines(two).with_tls(&[0, 2]), [local, local, None, local, staged]),
        (machines(two).with(all, other_key), [local, nccl, nccl, local, staged]),
        (machines(two).with(&[3], |it| it.is_confined = true), [local, local, None, local, staged]),
        (machines(two).without_nccl(3), [staged, staged, None, None, staged]),
        (machines(&[0, 0, 1]).without_nccl(2), [local, local, None, local, staged]),
        (machines(lone), [staged, nccl, nccl, staged, staged]),
        (machines(lone).with_tls(&[0, 1]), [nccl, nccl, nccl, staged, staged]),
    ];
    let settings = [(Auto, true), (Auto, false), (INSISTS, true), (NcclLocal, true), (Off, true)];
    for (row, (machines, expected)) in table.into_iter().enumerate() {
        let route = |(vendor, encrypts)| machines.choose(vendor, encrypts).ok().map(|it| it.0);
        assert_eq!(settings.map(route), expected, "in row {row}");
    }
}

#[test]
fn threads_on_one_device_need_no_nccl_even_if_the_user_insists() {
    let mut threads = machines(&[0, 0]).with_uuid(1);
    threads.topology = Topology::new(vec![threads.topology.location(Rank(0)); 2]);
    assert_eq!(threads.situation(INSISTS, true).choose_without_offers().unwrap().0, OneDevice);
}

#[test]
fn a_chosen_strategy_keeps_only_auto_from_nccl() {
    let machines = machines(&[0, 0]);
    let route = |vendor| {
        let situation = Situation { has_chosen_strategy: true, ..machines.situation(vendor, true) };
        situation.choose_without_offers().map(|choice| choice.0)
    };
    assert_eq!([Auto, INSISTS].map(route), [Some(Ipc), None]);
}

#[test]
fn the_reason_names_the_rank_and_warns_of_what_was_lost() {
    let reason = |machines: Machines| machines.choose(Auto, true).unwrap().1;
    let missing = reason(machines(&[0, 0]).without_nccl(1));
    assert_eq!(missing, Reason::fallback("rank 1 cannot use NCCL: no such file"));

    for has_rdma in [false, true] {
        let cluster = || machines(&[0, 0, 1]).with(&[2], |offer| offer.has_rdma = has_rdma);
        for reason in [cluster(), cluster().with_tls(&[0, 1, 2])].map(reason) {
            assert!(reason.text.ends_with(HOW_TO_GET_INFINIBAND));
            assert_eq!(reason.is_fallback, has_rdma);
        }
    }
}

#[test]
fn only_auto_falls_back_and_one_step_at_a_time() {
    let next = |hosts: &[usize], vendor, route| {
        let machines = machines(hosts);
        let choice =
            machines.situation(vendor, false).fall_back(route, "why".into(), &machines.offers);
        choice.ok().map(|(route, reason)| (route, reason == Reason::fallback("why")))
    };
    assert_eq!(next(&[0, 0, 1], Auto, Nccl), Some((NcclWithinHosts, true)));
    assert_eq!(next(&[0, 0, 1], Auto, NcclWithinHosts), Some((Staged, true)));
    assert_eq!(next(&[0, 1], Auto, Nccl), Some((Staged, true)));
    assert_eq!(next(&[0, 0], Auto, Nccl), Some((Ipc, true)));
    assert_eq!(next(&[0, 0, 1], INSISTS, Nccl), None);
    assert_eq!(next(&[0, 0, 1], NcclLocal, NcclWithinHosts), None);
}
