//! A limit on the work of importing a plan, so that no file can take too long.

/// The work that is left. One unit is reading one entry of a vector clock.
pub struct Budget(usize);

impl Budget {
    pub const WHOLE: Self = Self(u32::MAX as usize);
    /// What it takes to translate and prove one operand.
    pub const OPERAND: usize = 1 << 10;
    /// What it takes to find something in a hash map.
    pub const LOOKUP: usize = 1 << 7;

    pub fn spend(&mut self, work: usize) -> Result<(), String> {
        self.0 = self.0.checked_sub(work).ok_or("it is too large to be proved")?;
        Ok(())
    }
}
