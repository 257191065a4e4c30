//! The error for counts that were read from the kernel, and could not be written to disk.

use std::fmt;

#[derive(Debug)]
pub struct NotSaved(&'static str);

impl NotSaved {
    pub(super) const QUOTAS: Self = Self("quotas");
    pub(super) const BANS: Self = Self("bans");
    pub(super) const HISTORY: Self = Self("history");
    pub(super) const WITHOUT_POLICY: Self =
        Self("counts and bans without the saved policy (start the daemon, which saves them)");
}

impl fmt::Display for NotSaved {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "cannot save the {}", self.0)
    }
}
