//! Fashion-MNIST, and a generated stand-in of the same shape.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use burn::tensor::{Device, Int, Tensor, TensorData};
use flate2::read::MultiGzDecoder;
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};

use crate::Result;

pub const PIXELS: usize = 28 * 28;
pub const CLASSES: usize = 10;

pub struct Images {
    pixels: Vec<u8>,
    labels: Vec<u8>,
}

pub struct Data {
    pub train: Images,
    pub test: Images,
}

impl Data {
    /// Reads the four gzipped IDX files.
    pub fn load(folder: &Path) -> Result<Self> {
        let images = |set: &str| -> Result<Images> {
            let pixels = read_idx(&folder.join(format!("{set}-images-idx3-ubyte.gz")), &[28, 28])?;
            let labels = read_idx(&folder.join(format!("{set}-labels-idx1-ubyte.gz")), &[])?;
            if pixels.len() != labels.len() * PIXELS
                || labels.iter().any(|&label| usize::from(label) >= CLASSES)
            {
                return Err(
                    format!("the {set} files need one label from 0 to 9 for each image").into()
                );
            }
            Ok(Images { pixels, labels })
        };
        Ok(Self { train: images("train")?, test: images("t10k")? })
    }

    /// Each class is a faint pattern under heavy noise. The same on every rank.
    pub fn generate() -> Self {
        let mut rng = SmallRng::seed_from_u64(0);
        let patterns: Vec<u8> = (0..CLASSES * PIXELS).map(|_| rng.random_range(0..56)).collect();
        let mut images = |count| {
            let labels: Vec<u8> = (0..count).map(|_| rng.random_range(0..CLASSES as u8)).collect();
            let clean =
                labels.iter().flat_map(|&label| &patterns[usize::from(label) * PIXELS..][..PIXELS]);
            Images { pixels: clean.map(|pixel| pixel + rng.random_range(0..200)).collect(), labels }
        };
        Self { train: images(8000), test: images(1000) }
    }
}

impl Images {
    pub fn len(&self) -> usize {
        self.labels.len()
    }

    /// The pixels, scaled to lie between -1 and 1, and the labels.
    pub fn batch(&self, indices: &[usize], device: &Device) -> (Tensor<2>, Tensor<1, Int>) {
        let mut pixels = Vec::with_capacity(indices.len() * PIXELS);
        for index in indices {
            pixels.extend(
                self.pixels[index * PIXELS..][..PIXELS]
                    .iter()
                    .map(|&pixel| f32::from(pixel) / 127.5 - 1.0),
            );
        }
        let labels: Vec<_> = indices.iter().map(|&index| i32::from(self.labels[index])).collect();
        (
            Tensor::from_data(TensorData::new(pixels, [indices.len(), PIXELS]), device),
            Tensor::from_data(TensorData::new(labels, [indices.len()]), device),
        )
    }
}

/// The values of an IDX file of bytes, whose items have the dimensions `item`.
fn read_idx(path: &Path, item: &[u32]) -> Result<Vec<u8>> {
    const LARGEST: u64 = 1 << 31;
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| MultiGzDecoder::new(file).take(LARGEST).read_to_end(&mut bytes))
        .map_err(|error| format!("cannot read {} as a gzip file: {error}", path.display()))?;

    let (head, values) = bytes.split_at(bytes.len().min(8 + 4 * item.len()));
    let words: Vec<_> = head.as_chunks().0.iter().map(|&word| u32::from_be_bytes(word)).collect();
    let magic = 0x801 + item.len() as u32;
    match &words[..] {
        [found, count @ (1..), dims @ ..]
            if (*found, dims) == (magic, item)
                && values.len() == *count as usize * item.iter().product::<u32>() as usize =>
        {
            Ok(values.into())
        }
        _ => Err(format!(
            "{} is not a whole IDX file of bytes with items of shape {item:?}, under 2 GiB",
            path.display()
        )
        .into()),
    }
}
