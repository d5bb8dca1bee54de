//! A rank of the chaos test. It checks every value of random collectives and messages, in the whole
//! group and in subgroups. It goes on without ranks that fail, and takes in those that wait. It prints
//! its device slot, and a line once a new group has made some calls.

use std::time::Duration;

use burn_ccl::ReduceOperation::Sum;
use burn_ccl::{CollectiveError, Communicator, Counts};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

type Result<T> = std::result::Result<T, CollectiveError>;

fn call(comm: &Communicator, seed: u64) -> Result<()> {
    let (rank, size, rng) = (comm.rank(), comm.size(), &mut SmallRng::seed_from_u64(seed));
    let (block, root) = (*[1, 300, 9000, 70_000].choose(rng).unwrap(), rng.random_range(0..size));
    let value =
        |rank: usize, at: usize| (seed as u32 ^ at as u32).wrapping_mul(2 * rank as u32 + 1);
    let sum = |at| (0..size).map(|rank| value(rank, at)).fold(0, u32::wrapping_add);
    let own = Vec::from_iter((0..size * block).map(|at| value(rank, at)));
    let mut values = own.clone();
    let expected: &dyn Fn(usize) -> u32 = match rng.random_range(0..9) {
        0 | 1 => comm.all_reduce(&mut values, Sum).map(|()| &sum)?,
        2 => {
            values = comm
                .start(move |comm| comm.all_reduce(&mut values, Sum).map(|()| values))
                .wait()?;
            &sum
        }
        3 => {
            let mut shared = comm.shared_slice(own.len())?;
            shared.copy_from_slice(&own);
            comm.all_reduce(&mut shared, Sum)?;
            values.copy_from_slice(&shared);
            &sum
        }
        4 => {
            comm.broadcast(&mut values, root)?;
            &|at| value(root, at)
        }
        5 => {
            comm.all_gather_slice(&mut values, Counts::Even)?;
            &|at| value(at / block, at)
        }
        6 => {
            comm.reduce_scatter_slice(&mut values, Sum, Counts::Even)?;
            &|at| if at / block == rank { sum(at) } else { own[at] }
        }
        7 => {
            comm.all_to_all_slice(&mut values)?;
            &|at| value(at / block, rank * block + at % block)
        }
        _ => {
            comm.send_receive_slice(
                &own,
                (rank + root) % size,
                &mut values,
                (rank + size - root) % size,
            )?;
            &|at| value((rank + size - root) % size, at)
        }
    };
    if !values.iter().enumerate().all(|(at, &found)| found == expected(at)) {
        println!("wrong {seed}");
    }
    Ok(())
}

/// Works until a larger group takes the place of this one.
fn work(comm: &Communicator, subgroups: &mut Vec<Communicator>) -> Result<Communicator> {
    let id = comm.broadcast_value(Some(&rand::random::<u32>()), 0)?;
    for step in 0.. {
        if step % 16 == 0 {
            // The rows and the columns of a grid. A dead rank is in only one of each.
            let (rank, width) = (comm.rank(), 2 + step as usize / 16 % 2);
            *subgroups =
                vec![comm.split(rank / width, 0)?, comm.split(rank % width, comm.size() - rank)?];
        }
        for group in subgroups.iter().chain([comm]) {
            call(group, u64::from(id) + step)?;
        }
        if step == 2 {
            println!("group {} {id} {}", comm.generation(), comm.size());
        }
        if step >= 2
            && let Some(grown) = comm.admit()?
        {
            return Ok(grown);
        }
        // Many jobs share the machine.
        std::thread::sleep(Duration::from_millis(if step % 4 == 3 { 30 } else { 0 }));
    }
    unreachable!()
}

fn main() -> Result<()> {
    let mut comm = Communicator::join(&Default::default())?;
    println!("slot {}", comm.device_slot());
    // They outlast a failure, so that the ranks that wait in them hear nothing of a departure.
    let mut subgroups = Vec::new();
    loop {
        comm = work(&comm, &mut subgroups).or_else(|error| {
            println!("error {}", error.to_string().replace('\n', ";"));
            if error.is_survivable() { comm.shrink() } else { Err(error) }
        })?;
    }
}
