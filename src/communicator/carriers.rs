//! What a [`Carrier`](super::Carrier) may ask of its rank.

use super::Communicator;

impl Communicator {
    pub(crate) fn is_bound_to_plan(&self) -> bool {
        self.0.group.settings.catalog.bound().is_some()
    }

    pub(crate) fn is_gpu_aware(&self) -> bool {
        self.0.group.is_gpu_aware
    }
}

#[cfg(feature = "cuda")]
mod cuda {
    use std::any::Any;

    use parking_lot::MutexGuard;

    use super::Communicator;
    use crate::config::Settings;
    use crate::error::CollectiveError;
    use crate::executor::Vigil;
    use crate::signature::Signature;

    impl Communicator {
        pub(crate) fn settings(&self) -> &Settings {
            &self.0.group.settings
        }

        pub(crate) fn attachment(&self) -> MutexGuard<'_, Option<Box<dyn Any + Send>>> {
            self.0.attachment.lock()
        }

        /// For waiting on work that belongs to this rank's last call.
        pub(crate) fn vigil(&self, signature: Signature) -> Vigil<'_> {
            Vigil::new(self.watch(Some(self.0.recorder().calls())), signature)
        }

        /// The real cause of what a library reports, if it is a rank that has failed.
        pub(crate) fn inquest(&self, suspicion: CollectiveError) -> CollectiveError {
            self.watch(Some(self.0.recorder().calls())).inquest(None, suspicion)
        }
    }
}
