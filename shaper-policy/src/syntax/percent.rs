//! A percentage as people write it.

use std::{fmt, str::FromStr};

use super::values::as_text;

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

impl fmt::Display for Percent {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

as_text!(Percent);
