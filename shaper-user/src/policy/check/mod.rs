//! Makes a policy from a file, or from another policy and an edit, and says what is wrong with it.

mod containers;
pub mod document;
mod edit;
pub mod enrolment;
mod hidden;
mod nodes;
mod overrides;
mod placement;
mod pools;
mod reader;
mod references;
mod roster;
mod rows;
mod shares;
mod target;
