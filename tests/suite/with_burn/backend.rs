//! The device that the tests run on.

use std::sync::LazyLock;

use burn::tensor::Device;
use burn_ccl::Communicator;

/// The backend that a `test-*` feature names. `TEST_DEVICE` picks among several.
pub fn backend() -> String {
    let by_feature = cfg_select! {
        feature = "test-cuda" => "cuda",
        feature = "test-rocm" => "rocm",
        feature = "test-vulkan" => "vulkan",
        feature = "test-metal" => "metal",
        feature = "test-wgpu" => "wgpu",
        _ => "cpu",
    };
    std::env::var("TEST_DEVICE").unwrap_or(by_feature.into())
}

pub fn device() -> Device {
    static DEVICE: LazyLock<Device> =
        LazyLock::new(|| Communicator::threads(1).unwrap()[0].device(&backend()).unwrap());
    DEVICE.clone()
}
