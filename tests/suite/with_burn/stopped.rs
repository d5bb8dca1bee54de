//! A process that is stopped while it uses another's tensor.

use burn::backend::Flex;
use burn::tensor::{Device, Tensor};

use crate::harness::in_parallel;
use crate::stopped::{LENGTH, call, outlive, run_child, stop_in_own_share};

#[test]
#[ignore = "a rank of another test"]
fn child() {
    run_child(|comm, role| {
        let tensor = Tensor::<1>::ones([LENGTH], &Device::flex());
        let flex = tensor.clone().try_into_primitive::<Flex>().unwrap();
        stop_in_own_share(flex.bytes().as_ptr().cast());
        drop(flex);
        call(comm, role, tensor).map(drop)
    });
}

#[test]
fn it_gets_an_error_if_the_tensor_that_it_used_has_been_freed() {
    in_parallel(["all_reduce of a tensor", "broadcast of a tensor"], |role| {
        outlive("with_burn::stopped::child", role, |comm| {
            let tensor = comm.shared_tensor(Tensor::<1>::ones([LENGTH], &Device::flex())).unwrap();
            call(comm, role, tensor).unwrap_err();
        });
    });
}
