//! Where the threads of one process meet, so that one of them acts for all.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::error::{CollectiveError, Result};

/// How often the first thread asks again whether to wait for more.
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Serves one meeting. Each thread comes with a `Key` and an `Input`, and leaves with an `Output`.
pub(crate) struct Gathering<Key, Input, Output> {
    stage: Mutex<Stage<Key, Input, Output>>,
    ended: Condvar,
}

enum Stage<Key, Input, Output> {
    Open(BTreeMap<Key, Input>),
    Acting,
    /// The outputs that have yet to be collected.
    Ended(Result<BTreeMap<Key, Output>>),
}

impl<Key, Input, Output> Default for Gathering<Key, Input, Output> {
    fn default() -> Self {
        Self { stage: Mutex::new(Stage::Open(BTreeMap::new())), ended: Condvar::new() }
    }
}

impl<Key: Ord + Copy, Input, Output> Gathering<Key, Input, Output> {
    /// Waits until `is_complete` accepts the threads that have come. One of them then runs `act`,
    /// which returns an output for each, in the order of their keys.
    ///
    /// An error from either closure goes to all. A thread that comes too late is
    /// [`Excluded`](CollectiveError::Excluded).
    pub fn join(
        &self,
        key: Key,
        input: Input,
        is_complete: impl Fn(&BTreeMap<Key, Input>) -> Result<bool>,
        act: impl FnOnce(BTreeMap<Key, Input>) -> Result<Vec<Output>>,
    ) -> Result<Output> {
        let mut stage = self.stage.lock();
        match &mut *stage {
            Stage::Open(arrived) => _ = arrived.insert(key, input),
            Stage::Acting | Stage::Ended(Ok(_)) => return Err(CollectiveError::Excluded),
            Stage::Ended(Err(error)) => return Err(error.clone()),
        }
        let is_first = matches!(&*stage, Stage::Open(arrived) if arrived.len() == 1);
        while let Stage::Open(arrived) = &mut *stage {
            match is_complete(arrived) {
                Ok(true) => {
                    let arrived = std::mem::take(arrived);
                    *stage = Stage::Acting;
                    MutexGuard::unlocked(&mut stage, || self.act_for(arrived, act));
                    break;
                }
                Ok(false) if is_first => _ = self.ended.wait_for(&mut stage, POLL_INTERVAL),
                Ok(false) => break,
                Err(error) => self.end(&mut stage, Err(error)),
            }
        }
        loop {
            match &mut *stage {
                Stage::Ended(Ok(outputs)) => {
                    return outputs.remove(&key).ok_or(CollectiveError::Excluded);
                }
                Stage::Ended(Err(error)) => return Err(error.clone()),
                Stage::Open(_) | Stage::Acting => self.ended.wait(&mut stage),
            }
        }
    }

    /// Ends the meeting for all, unless it has ended. What the acting thread returns is dropped.
    pub fn fail(&self, error: CollectiveError) {
        self.end(&mut self.stage.lock(), Err(error));
    }

    /// The error with which the meeting has ended, if it has.
    pub fn failure(&self) -> Option<CollectiveError> {
        match &*self.stage.lock() {
            Stage::Ended(Err(error)) => Some(error.clone()),
            _ => None,
        }
    }

    fn act_for(
        &self,
        arrived: BTreeMap<Key, Input>,
        act: impl FnOnce(BTreeMap<Key, Input>) -> Result<Vec<Output>>,
    ) {
        /// Releases the others if `act` panics.
        struct Guard<'a, K: Ord + Copy, I, O>(&'a Gathering<K, I, O>);

        impl<K: Ord + Copy, I, O> Drop for Guard<'_, K, I, O> {
            fn drop(&mut self) {
                let reason = "the thread that acted for this process panicked";
                self.0.fail(CollectiveError::Conflict(reason.into()));
            }
        }

        let _guard = Guard(self);
        let keys: Vec<_> = arrived.keys().copied().collect();
        let outcome = act(arrived).map(|outputs| keys.into_iter().zip(outputs).collect());
        self.end(&mut self.stage.lock(), outcome);
    }

    fn end(&self, stage: &mut Stage<Key, Input, Output>, outcome: Result<BTreeMap<Key, Output>>) {
        if !matches!(*stage, Stage::Ended(_)) {
            *stage = Stage::Ended(outcome);
            self.ended.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::thread;

    use super::*;

    type Doubling = Gathering<u8, u8, u8>;

    fn join(gathering: &Doubling, key: u8, act: fn() -> Result<()>) -> Result<u8> {
        let double =
            |all: BTreeMap<u8, u8>| act().map(|()| all.values().map(|it| 2 * it).collect());
        gathering.join(key, key + 10, |arrived| Ok(arrived.len() == 3), double)
    }

    fn outcomes(gathering: &Doubling, act: fn() -> Result<()>) -> [Option<Result<u8>>; 3] {
        thread::scope(|scope| {
            let threads = [2, 0, 1].map(|key| scope.spawn(move || join(gathering, key, act)));
            threads.map(|thread| thread.join().ok())
        })
    }

    #[test]
    fn each_thread_gets_its_own_output_and_a_latecomer_none() {
        let gathering = Doubling::default();
        assert_eq!(outcomes(&gathering, || Ok(())), [24, 20, 22].map(|it| Some(Ok(it))));
        assert_eq!(join(&gathering, 3, || Ok(())), Err(CollectiveError::Excluded));
    }

    #[test]
    fn nobody_waits_for_a_thread_that_failed_or_panicked() {
        let refused = outcomes(&Doubling::default(), || Err(CollectiveError::NotRegistered(7)));
        assert_eq!(refused, [const { Some(Err(CollectiveError::NotRegistered(7))) }; 3]);
        let panicked = outcomes(&Doubling::default(), || panic!("on purpose"));
        assert_eq!(panicked.iter().flatten().filter(|outcome| outcome.is_err()).count(), 2);
    }
}
