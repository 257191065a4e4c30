//! Makes a policy from a file, or from another policy and an edit, and says what is wrong with it.

pub mod document;
mod edit;
mod hidden;
mod overrides;
mod placement;
mod pools;
mod reader;
mod references;
mod shares;
mod target;
