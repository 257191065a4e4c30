//! Text → checked policy → the contents of the kernel's maps. Nothing here needs privileges.
//!
//! Imports point one way: `check` → `compile` → `model` → `syntax`.

#![doc(hidden)]

pub mod check;
pub mod compile;
pub mod diff;
#[cfg(any(test, feature = "fixtures"))]
pub mod fixtures;
pub mod model;
pub mod print;
pub mod syntax;
#[cfg(test)]
mod tests;

pub use self::{
    check::document::Source,
    model::{
        interface::Interface,
        policy::{Policy, PolicyEntry},
    },
};
