//! Rank 1 sends more than a receiver's system takes unasked, and exits. Rank 0 receives once there is
//! a file named `go`.

use std::time::Duration;

use burn_ccl::{CollectiveError, Communicator};

fn main() -> Result<(), CollectiveError> {
    let comm = Communicator::from_env()?;
    let message = Vec::from_iter(0..100_000_u32);
    if comm.rank() == 1 {
        return comm.send_slice(&message, 0);
    }
    while !std::path::Path::new("go").exists() {
        std::thread::sleep(Duration::from_millis(10));
    }
    let mut received = vec![0_u32; message.len()];
    comm.receive_slice(&mut received, 1)?;
    println!("{}", if received == message { "received" } else { "wrong" });
    Ok(())
}
