//! Packet → the side of the rule or subscriber that it belongs to.

mod search;
mod side;

pub use self::{
    search::{Match, MatchCache, question, search},
    side::Side,
};
