//! Tensors as messages.

use burn::tensor::Tensor;

use crate::background::LARGE;
use crate::harness::{ALL_LINKS, on_each};
use crate::with_burn::backend::device;

#[test]
fn tensors_and_slices_keep_their_order_and_pass_collectives() {
    for links in ALL_LINKS {
        on_each(links, 5, |comm| {
            let (rank, next, previous) =
                (comm.rank(), (comm.rank() + 1) % 5, (comm.rank() + 4) % 5);
            let large = comm.start_send_slice(vec![rank as u32; LARGE], next);
            let tensor =
                comm.start_send(Tensor::<2>::full([rank + 1, 2], rank as f32, &device()), next);
            let backwards = comm.start_receive_slice(vec![0_u8; 1], next);
            comm.barrier().unwrap();

            let mut values = vec![0; LARGE];
            comm.receive_slice(&mut values, previous).unwrap();
            assert!(values == vec![previous as u32; LARGE]);
            let received: Tensor<2> = comm.start_receive(previous, &device()).wait().unwrap();
            assert_eq!(
                (received.dims(), received.max().into_scalar::<f32>()),
                ([previous + 1, 2], previous as f32)
            );
            comm.send_slice(&[rank as u8], previous).unwrap();
            assert_eq!(backwards.wait().unwrap(), [next as u8]);
            assert_eq!((large.wait().unwrap().len(), tensor.wait().unwrap()), (LARGE, ()));
        });
    }
}
