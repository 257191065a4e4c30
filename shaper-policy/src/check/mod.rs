//! Makes a policy from a file, or from another policy and an edit, and says what is wrong with it.

mod containers;
pub mod document;
mod edit;
mod hidden;
pub mod intent;
pub mod live;
mod nodes;
mod overrides;
mod placement;
mod plans;
mod pools;
mod reader;
mod references;
mod rows;
mod schedules;
mod shares;
mod spelling;
mod subscriber_edit;
pub mod subscriber_spec;
mod subscribers;
