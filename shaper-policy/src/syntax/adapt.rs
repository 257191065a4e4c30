//! The values of the keys that go with `adapt`.

use std::{fmt, net::IpAddr, str::FromStr};

use super::{quantity::Rate, values::display_as_inner};

/// The lowest that an adaptive rate goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Floor {
    Rate(Rate),
    Percent(u8),
}

impl FromStr for Floor {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let Some(number) = text.trim().strip_suffix('%') else {
            return text.parse().map(Self::Rate);
        };
        let percent = number.trim().parse().ok().filter(|it| (1..=100).contains(it));
        percent
            .map(Self::Percent)
            .ok_or_else(|| format!("`{text}` is no part of a rate: write one from 1% to 100%"))
    }
}

impl fmt::Display for Floor {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Rate(rate) => rate.fmt(f),
            Self::Percent(percent) => write!(f, "{percent}%"),
        }
    }
}

/// That of one host.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Address(pub IpAddr);

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_a_host = |it: &IpAddr| {
            !it.is_multicast() && !it.is_unspecified() && *it != IpAddr::from([u8::MAX; 4])
        };
        text.parse().ok().filter(is_a_host).map(Self).ok_or_else(|| {
            format!("`{text}` is no address of a host: write one like 192.0.2.1 or 2001:db8::1")
        })
    }
}

display_as_inner!(Address);
