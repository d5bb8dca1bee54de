//! Tells the group when a rank ends without its communicator being dropped: because the process
//! exits, or because a thread that only borrowed it dies of a panic.

use std::cell::{Cell, RefCell};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, Weak};

use parking_lot::Mutex;

use super::Member;
use super::group::Group;

/// Each with the process that formed it, since a forked child must not speak for its parent.
static GROUPS: Mutex<Vec<(u32, Weak<Group>)>> = Mutex::new(Vec::new());

thread_local! {
    /// The serial of the member that this thread used last, or [`PANICKED`].
    static LAST: Cell<u64> = const { Cell::new(0) };
    /// How often that has changed.
    static SWITCHES: Cell<u64> = const { Cell::new(0) };
    static USED: Used = const { Used(RefCell::new(Vec::new())) };
}

/// The thread has panicked, and made no call since.
const PANICKED: u64 = u64::MAX;

pub fn next_serial() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

pub fn watch_over(group: &Arc<Group>) {
    static INSTALL: Once = Once::new();
    INSTALL.call_once(|| {
        // SAFETY: the handler is a plain function that does not unwind.
        unsafe { libc::atexit(leave_all) };
        // By the time that a thread's locals are dropped, `thread::panicking` is false again.
        let previous = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            LAST.set(PANICKED);
            previous(panic);
        }));
    });
    let mut groups = GROUPS.lock();
    groups.retain(|(_, group)| group.strong_count() > 0);
    groups.push((std::process::id(), Arc::downgrade(group)));
}

extern "C" fn leave_all() {
    crate::trace::flush_all();
    let Some(groups) = GROUPS.try_lock_for(std::time::Duration::from_millis(100)) else { return };
    let own = groups.iter().filter(|(process, _)| *process == std::process::id());
    for group in own.filter_map(|(_, group)| group.upgrade()) {
        if let Some(network) = &group.network {
            group.health.leave_all();
            network.membership.leave();
        }
    }
}

#[inline]
pub fn note_use(member: &Arc<Member>) {
    if LAST.replace(member.serial) != member.serial {
        SWITCHES.set(SWITCHES.get() + 1);
        let _ = USED.try_with(|used| used.add(member));
    }
}

#[cfg(feature = "train")]
pub fn switches() -> u64 {
    SWITCHES.get()
}

/// The members that a thread has made calls on.
struct Used(RefCell<Vec<Weak<Member>>>);

impl Used {
    fn add(&self, member: &Arc<Member>) {
        let mut members = self.0.borrow_mut();
        if !members.iter().any(|known| known.as_ptr() == Arc::as_ptr(member)) {
            members.retain(|known| known.strong_count() > 0);
            members.push(Arc::downgrade(member));
        }
    }
}

impl Drop for Used {
    fn drop(&mut self) {
        if LAST.try_with(Cell::get) == Ok(PANICKED) {
            self.0
                .get_mut()
                .iter()
                .filter_map(Weak::upgrade)
                .for_each(|member| drop(member.panicked()));
        }
    }
}

impl super::Communicator {
    /// Makes this thread's death by panic fail the rank, before it has made any call.
    pub(crate) fn adopt(&self) {
        note_use(&self.0);
    }
}
