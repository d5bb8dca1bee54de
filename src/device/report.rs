//! Tells the user which route calls on device memory take, and why.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use super::route::{Reason, Route};
use crate::group::Endpoint;
use crate::health::warn;

/// What this process has logged. A program may change between two routes in every step, or make many
/// subgroups that all take the same one.
static LOGGED: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

/// Makes this the rank's route in `status`, in its trace and in the log. It is no collective, and
/// does little if the route has not changed.
pub fn report(endpoint: &Endpoint, route: Route, reason: &Reason) {
    let (group, rank) = (endpoint.group(), endpoint.rank());
    let description = format!("{route} ({})", reason.text);
    if !group.health.note_route(rank, &description) {
        return;
    }
    endpoint.meter().mark_route(&description);

    let speaks_for_process = group.threads.ranks()[0] == rank;
    let text = format!("calls on GPU tensors take the route: {description}");
    if !speaks_for_process || !LOGGED.lock().insert(text.clone()) {
        return;
    }
    match (reason.is_fallback, rank.index()) {
        // All ranks have the same reason, and their standard errors usually end up together.
        (true, 0) => warn(&text),
        (true, _) => tracing::warn!("{text}"),
        (false, _) => tracing::info!("{text}"),
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use serde_json::Value;

    use super::*;
    use crate::collective::Collective;
    use crate::communicator::Communicator;
    use crate::config::CollectiveConfig;
    use crate::signature::Signature;

    #[test]
    fn a_trace_has_the_route_and_the_device_call_around_its_host_calls() {
        let folder = tempfile::tempdir().unwrap();
        let config = CollectiveConfig::default().with_num_nodes(1).with_tuning(Default::default());
        let comm = Communicator::with_config(&config.with_trace(folder.path())).unwrap();
        assert_eq!(comm.route(), None);
        (0..2).for_each(|_| report(&comm.endpoint, Route::Ipc, &Reason::expected("why not")));
        assert_eq!(comm.route().unwrap(), "CUDA IPC (why not)");

        let work = || comm.barrier().inspect(|()| std::thread::sleep(Duration::from_millis(1)));
        let signature = Signature::of(Collective::AllReduce);
        comm.endpoint.trace_device_call(signature, 4096, Route::Ipc, work).unwrap();
        let counted = comm.totals().time;
        drop(comm);

        let file = folder.path().read_dir().unwrap().next().unwrap().unwrap().path();
        let events: Vec<Value> = serde_json::from_slice(&std::fs::read(file).unwrap()).unwrap();
        let only =
            |name: &str| match Vec::from_iter(events.iter().filter(|it| it["name"] == name))[..] {
                [event] => event,
                _ => panic!("there is not one {name} in {events:?}"),
            };
        assert_eq!(only("route")["args"]["route"], "CUDA IPC (why not)");
        let (outer, inner) = (only("all_reduce"), only("barrier"));
        assert_eq!(outer["args"]["route"], "CUDA IPC");
        assert_eq!(outer["args"]["bytes"], 4096);
        assert_eq!(outer["tid"], inner["tid"]);
        let time = |event: &Value, key: &str| event[key].as_f64().unwrap();
        let end = |event| time(event, "ts") + time(event, "dur");
        assert!(time(outer, "ts") <= time(inner, "ts") && end(inner) <= end(outer));
        assert_eq!((time(outer, "dur") * 1e3).round() as u128, counted.as_nanos());
    }
}
