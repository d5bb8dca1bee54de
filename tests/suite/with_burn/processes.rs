//! A process that dies in a call on the device.

use std::time::Duration;

use burn::tensor::Tensor;
use burn_ccl::Communicator;
use burn_ccl::ReduceOperation::Sum;

use crate::commands::{Running, start_rank};
use crate::harness::free_address;
use crate::processes::test_command;
use crate::with_burn::backend::device;
use crate::with_burn::routes::{host_label, routes};

#[test]
#[ignore = "a rank of another test"]
fn child() {
    if std::env::var("ROLE").is_err() {
        return;
    }
    let comm = Communicator::from_env().unwrap();
    comm.barrier().unwrap();
    let call = || comm.all_reduce(Tensor::<1>::ones([1 << 24], &device()), Sum).unwrap();
    call();
    println!("reduced");
    loop {
        call();
    }
}

#[test]
fn a_killed_process_ends_a_call_on_every_route_of_the_device() {
    for &(link, vendor) in routes() {
        let address = free_address();
        let mut ranks = Vec::from_iter((0..3).map(|rank| {
            let mut command = test_command("with_burn::processes::child", "device");
            command.env("BURN_CCL_VENDOR", vendor).env("NCCL_SOCKET_IFNAME", "lo");
            command.env("NCCL_HOSTID", rank.to_string()).envs(host_label(vendor, rank));
            start_rank(command, rank, 3, &address, link)
        }));
        ranks.iter_mut().for_each(|rank| rank.await_line("reduced"));
        std::thread::sleep(Duration::from_millis(100));
        drop(ranks.remove(1));
        for (_, errors) in ranks.iter_mut().map(Running::finish) {
            assert!(errors.contains("Lost { rank: 1"), "{link}, {vendor}: {errors}");
        }
    }
}
