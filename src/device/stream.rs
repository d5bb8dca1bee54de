//! Keeps work that moves to another thread on the GPU stream that it came from.

/// Wraps `work` so that it follows the kernels that this thread has queued, wherever it runs.
///
/// Burn's GPU backends need this whether or not the feature of the same name is on.
pub(crate) fn on_callers_stream<T>(work: impl FnOnce() -> T + Send) -> impl FnOnce() -> T + Send {
    cfg_select! {
        feature = "burn" => {
            let stream = cubecl_environment::stream::StreamId::current();
            move || stream.executes(work)
        }
        _ => work,
    }
}
