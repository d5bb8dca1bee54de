//! All that the library installs in its host process, unless it is told not to.
//!
//! | Hook | The promise that needs it |
//! |---|---|
//! | Panic hook | A thread that panics fails its rank, even one that it only borrowed |
//! | Exit handler | A rank whose process exits has finished, and is not lost. Its trace is whole |
//! | Fork handlers | A killed process is noticed, whatever children it leaves. A child's calls are refused |

use std::sync::{Arc, Once, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use super::state::Group;
use super::usage;
use crate::local::install_fork_handlers;

/// Each with the process that formed it, since a forked child must not speak for its parent.
static GROUPS: Mutex<Vec<(u32, Weak<Group>)>> = Mutex::new(Vec::new());

pub fn install() {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { libc::atexit(at_exit) };
        usage::install_hook();
        install_fork_handlers();
    });
}

/// Has the ranks of `group` leave it when the process exits, if the hooks are installed by then.
pub fn leave_at_exit(group: &Arc<Group>) {
    let mut groups = GROUPS.lock();
    groups.retain(|(_, group)| group.strong_count() > 0);
    groups.push((std::process::id(), Arc::downgrade(group)));
}

extern "C" fn at_exit() {
    crate::trace::flush_all();
    let Some(groups) = GROUPS.try_lock_for(Duration::from_millis(100)) else { return };
    let own = groups.iter().filter(|(process, _)| *process == std::process::id());
    let own: Vec<_> = own.filter_map(|(_, group)| group.upgrade()).collect();
    let networked = || own.iter().filter_map(|group| Some((group, group.registration.as_ref()?)));
    networked().for_each(|(group, _)| group.health.leave_all());
    networked().for_each(|(_, registration)| registration.membership.leave());
}
