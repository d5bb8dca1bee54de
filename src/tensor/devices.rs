//! Picks each rank's device.

use std::collections::BTreeMap;

use burn::tensor::Device;
use parking_lot::Mutex;

use crate::error::{CollectiveError, Result};

type List = fn() -> Vec<Device>;

/// The backends of this build, each with a way to list its devices.
const BACKENDS: &[(&str, List)] = &[
    ("cpu", || vec![Device::flex()]),
    #[cfg(feature = "cuda")]
    ("cuda", || Device::enumerate(burn::tensor::DeviceType::Cuda).into_vec()),
    #[cfg(feature = "rocm")]
    ("rocm", || Device::enumerate(burn::tensor::DeviceType::Rocm).into_vec()),
    #[cfg(feature = "vulkan")]
    ("vulkan", || adapters(burn::tensor::DeviceType::Vulkan, Device::vulkan)),
    #[cfg(feature = "metal")]
    ("metal", || adapters(burn::tensor::DeviceType::Metal, Device::metal)),
    #[cfg(feature = "wgpu")]
    ("wgpu", || adapters(burn::tensor::DeviceType::Wgpu, Device::wgpu)),
];

/// A machine's list mixes its cards with integrated and software devices. Several cards count;
/// otherwise the system's own choice does.
#[cfg(feature = "wgpu")]
fn adapters(
    backend: burn::tensor::DeviceType,
    open: fn(burn::tensor::DeviceKind) -> Device,
) -> Vec<Device> {
    use burn::tensor::DeviceKind::{DefaultDevice, DiscreteGpu};
    let all = Device::enumerate(backend).into_vec();
    let cards = (0..all.len()).map(|index| open(DiscreteGpu(index)));
    match Vec::from_iter(cards.filter(|card| all.contains(card))) {
        cards if cards.len() > 1 || all.is_empty() => cards,
        _ => vec![open(DefaultDevice)],
    }
}

/// The device that `name` asks for, or else the one whose turn `slot` is.
pub fn pick(name: &str, slot: usize) -> Result<Device> {
    let refuse =
        |why: String| CollectiveError::Config(format!("there is no device `{name}`: {why}"));
    let (backend, index) = name.split_once(':').map_or((name, None), |(a, b)| (a, Some(b)));
    let Some(&(backend, list)) = BACKENDS.iter().find(|known| known.0 == backend) else {
        let names = Vec::from_iter(BACKENDS.iter().map(|known| known.0)).join(", ");
        return Err(refuse(format!(
            "this build has {names}, and each GPU backend needs its Cargo feature"
        )));
    };
    // wgpu can fail to open a device while another thread lists them.
    static LISTS: Mutex<BTreeMap<&str, Vec<Device>>> = Mutex::new(BTreeMap::new());
    let devices = LISTS.lock().entry(backend).or_insert_with(list).clone();
    let index = index.map_or(slot.checked_rem(devices.len()), |index| index.parse().ok());
    let device = index.and_then(|index| devices.get(index)).cloned();
    device.ok_or_else(|| refuse(format!("this machine has {} of that kind", devices.len())))
}
