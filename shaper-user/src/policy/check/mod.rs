//! Makes a policy from a file, or from another policy and an edit, and says what is wrong with it.

pub mod document;
pub mod edit;
pub mod hidden;
pub mod references;
