//! A percentage as people write it.

use std::str::FromStr;

use super::values::{as_text, display_as_inner};

/// From 0 to 100, with or without its sign.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Percent(pub f64);

impl FromStr for Percent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let percent =
            text.trim_end_matches('%').trim().parse().ok().filter(|it| (0.0..=100.0).contains(it));
        percent.map(Self).ok_or_else(|| format!("`{text}` is no percentage from 0 to 100"))
    }
}

display_as_inner!(Percent);
as_text!(Percent);
