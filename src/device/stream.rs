//! Which GPU stream work runs on. CubeCL gives each thread one.

#[cfg(feature = "burn")]
use cubecl_environment::stream::StreamId;

/// Wraps `work` so that it follows the kernels that this thread has queued, wherever it runs.
///
/// Burn's GPU backends need this whether or not the feature of the same name is on.
pub(crate) fn on_callers_stream<T>(work: impl FnOnce() -> T + Send) -> impl FnOnce() -> T + Send {
    cfg_select! {
        feature = "burn" => {
            let stream = StreamId::current();
            move || stream.executes(work)
        }
        _ => work,
    }
}

/// A second stream of this thread, for work that must not wait for the kernels on its first.
#[cfg(feature = "burn")]
pub(crate) fn side_stream() -> StreamId {
    thread_local! {
        static SIDE: StreamId = StreamId::allocate();
    }
    SIDE.with(|stream| *stream)
}
