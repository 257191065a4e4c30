//! Text → checked policy → the contents of the kernel's maps. Nothing here needs privileges.
//!
//! Imports point one way: `check` → `compile` → `model` → `syntax`.

pub mod check;
pub mod compile;
pub mod diff;
pub mod model;
pub mod print;
pub mod syntax;
#[cfg(test)]
pub mod tests;

pub use self::{
    check::document::Source,
    model::{
        interface::Interface,
        policy::{Policy, PolicyEntry},
    },
};
