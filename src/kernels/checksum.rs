//! A checksum for comparing buffers between ranks, the same on the host and on every device.
//!
//! It is the wrapping sum of one hash for each 32-bit word, so the order of work does not matter.
//! A change to any one word always shows.

use fearless_simd::{Level, dispatch};

/// Odd, so that each multiplication can be undone.
pub const MULTIPLIERS: [u32; 3] = [0x9e37_79b9, 0x85eb_ca6b, 0xc2b2_ae35];

#[inline(always)]
fn hash(word: u32, index: u32) -> u32 {
    let keyed = word ^ index.wrapping_mul(MULTIPLIERS[0]);
    let once = (keyed ^ keyed >> 16).wrapping_mul(MULTIPLIERS[1]);
    let twice = (once ^ once >> 13).wrapping_mul(MULTIPLIERS[2]);
    twice ^ twice >> 16
}

/// A partial last word is padded with zeros.
pub(crate) fn checksum(bytes: &[u8]) -> u32 {
    let (words, rest) = bytes.as_chunks();
    let mut sum = dispatch!(Level::new(), _simd => sum_of_hashes(words));
    if !rest.is_empty() {
        let mut last = [0; 4];
        last[..rest.len()].copy_from_slice(rest);
        sum = sum.wrapping_add(hash(u32::from_le_bytes(last), words.len() as u32));
    }
    sum
}

#[inline(always)]
fn sum_of_hashes(words: &[[u8; 4]]) -> u32 {
    let (mut sum, mut index) = (0_u32, 0_u32);
    for &word in words {
        sum = sum.wrapping_add(hash(u32::from_le_bytes(word), index));
        index = index.wrapping_add(1);
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::checksum;

    #[test]
    fn every_flipped_bit_and_every_swap_shows() {
        let bytes: Vec<u8> = (0..=130).collect();
        for bit in 0..8 * bytes.len() {
            let mut changed = bytes.clone();
            changed[bit / 8] ^= 1 << (bit % 8);
            assert_ne!(checksum(&changed), checksum(&bytes));
        }
        for word in 1..bytes.len() / 4 {
            let mut changed = bytes.clone();
            changed.as_chunks_mut::<4>().0.swap(0, word);
            assert_ne!(checksum(&changed), checksum(&bytes));
        }
    }
}
