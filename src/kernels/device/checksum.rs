//! The [checksum](crate::kernels::checksum) of device memory.

use cubecl::prelude::*;
use cubecl::server::Handle;

use super::{argument, grid};
use crate::kernels::checksum::MULTIPLIERS;

/// Enough units (GPU threads) to use a good part of a device's bandwidth, and few enough that the
/// host adds their sums quickly.
const MOST_UNITS: usize = 16 << 10;

/// Returns a buffer of `u32`s whose wrapping sum is the checksum of the first `words` of `buffer`.
pub(crate) fn partial_checksums(client: &Client, buffer: &Handle, words: usize) -> Handle {
    assert!(words > 0 && 4 * words as u64 <= buffer.size_in_used());
    let units = words.min(MOST_UNITS);
    let sums = client.empty(4 * units);
    let (cubes, dim, address) = grid(client, units, 4, [buffer].into_iter());
    // SAFETY: the kernel reads `words` words and writes `units`, which the buffers hold.
    unsafe {
        checksum_kernel::launch_unchecked(
            client,
            cubes,
            dim,
            address,
            argument(buffer, 4),
            argument(&sums, 4),
            words,
            units,
        );
    }
    sums
}

#[cube(launch_unchecked, address_type = "dynamic")]
fn checksum_kernel(buffer: &[u32], sums: &mut [u32], words: usize, units: usize) {
    if ABSOLUTE_POS >= units {
        terminate!();
    }
    let mut sum = 0u32;
    for index in range_stepped(ABSOLUTE_POS, words, units) {
        let keyed = buffer[index] ^ (index as u32 * comptime![MULTIPLIERS[0]]);
        let once = (keyed ^ (keyed >> 16)) * comptime![MULTIPLIERS[1]];
        let twice = (once ^ (once >> 13)) * comptime![MULTIPLIERS[2]];
        sum += twice ^ (twice >> 16);
    }
    sums[ABSOLUTE_POS] = sum;
}
