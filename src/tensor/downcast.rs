//! Tells a backend's primitive from others at run time.

use std::any::Any;

/// Gives `value` back as a `To`, if that is what it is.
pub fn downcast<From: Any, To: Any>(value: From) -> Result<To, From> {
    let mut slot = Some(value);
    let cast = (&mut slot as &mut dyn Any).downcast_mut::<Option<To>>().and_then(Option::take);
    cast.ok_or_else(|| slot.expect("it was not taken"))
}
