//! Sends a call to the executor, or to the routes for device memory.

use super::memory::Memory;
use super::route::AgreedRoute;
use crate::error::Result;
use crate::executor::CallSpec;
use crate::group::Endpoint;

/// What one rank keeps from call to call. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Router {
    #[cfg(feature = "gpu")]
    routes: std::sync::Arc<super::gpu::Routes>,
    #[cfg(feature = "gpu")]
    pub offers: std::sync::Arc<super::gpu::OfferTaker>,
}

impl Router {
    /// That of the last call in which every rank had device memory.
    #[cfg_attr(not(feature = "burn"), allow(dead_code))]
    pub fn agreed_route(&self) -> Option<AgreedRoute> {
        cfg_select! {
            feature = "gpu" => self.routes.agreed(),
            _ => None,
        }
    }

    #[inline]
    pub fn run<'a>(
        &self,
        endpoint: &Endpoint,
        spec: CallSpec<'a>,
        memory: Memory<'a>,
    ) -> Result<()> {
        match memory {
            Memory::Host(buffers) => {
                #[cfg(feature = "gpu")]
                self.routes.announce_host(endpoint, spec.signature)?;
                endpoint.execute(&spec.on(buffers))
            }
            #[cfg(feature = "gpu")]
            Memory::Device(buffers) => self.routes.run(endpoint, spec, buffers),
        }
    }
}
