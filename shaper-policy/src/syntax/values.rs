//! The values that fields take, each read from text in one way for files, flags and the API.

use std::{fmt, net::IpAddr, path::PathBuf, str::FromStr};

use ipnet::{IpNet, Ipv4Net};
use serde_json::Value as Json;
use shaper_common::abi::side::Direction;

pub use super::glob::Glob;
use super::{
    problems::suggest,
    quantity::{Capacity, Rate, Time},
};

pub trait Value: Sized {
    const SHAPE: Shape = Shape::Single;
    fn read(json: &Json) -> Result<Self, String>;
    fn write(&self) -> Json;
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Single,
    List,
    Switch,
    Path,
}

fn text_of(json: &Json) -> Result<String, String> {
    match json {
        Json::String(text) => Ok(text.clone()),
        Json::Number(_) | Json::Bool(_) => Ok(json.to_string()),
        Json::Array(_) => Err("expected a single value, not a list".into()),
        Json::Object(_) => Err("expected a single value, not a table".into()),
        Json::Null => Err("expected a single value, not null".into()),
    }
}

impl<T: FromStr<Err = String> + fmt::Display> Value for T {
    fn read(json: &Json) -> Result<Self, String> {
        text_of(json)?.parse()
    }

    fn write(&self) -> Json {
        let text = self.to_string();
        match text.parse::<u64>() {
            Ok(number) if !text.starts_with(['0', '+']) || text == "0" => number.into(),
            _ => text.into(),
        }
    }
}

/// Splits text at the separators that people put between addresses, ports and the like.
pub fn items(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| c.is_whitespace() || c == ',' || c == ';').filter(|item| !item.is_empty())
}

/// One value or several.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct List<T>(pub Vec<T>);

impl<T: FromStr<Err = String> + fmt::Display> Value for List<T> {
    const SHAPE: Shape = Shape::List;

    fn read(json: &Json) -> Result<Self, String> {
        const MOST_VALUES: usize = 4_000_000;
        let elements = json.as_array().map_or(std::slice::from_ref(json), Vec::as_slice);
        let mut list = Vec::new();
        for element in elements {
            let (text, before) = (text_of(element)?, list.len());
            for item in items(&text) {
                if list.len() == MOST_VALUES {
                    return Err(format!("the list is over the limit of {MOST_VALUES} values"));
                }
                list.push(item.parse()?);
            }
            if list.len() == before {
                return Err("a value is empty".into());
            }
        }
        Ok(Self(list))
    }

    fn write(&self) -> Json {
        match self.0.as_slice() {
            [only] => only.write(),
            all => all.iter().map(Value::write).collect(),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Switch(pub bool);

impl Value for Switch {
    const SHAPE: Shape = Shape::Switch;

    fn read(json: &Json) -> Result<Self, String> {
        let text = text_of(json)?;
        text.to_lowercase()
            .parse()
            .map(Self)
            .map_err(|_| format!("`{text}` is neither true nor false"))
    }

    fn write(&self) -> Json {
        self.0.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FileName(pub PathBuf);

impl Value for FileName {
    const SHAPE: Shape = Shape::Path;

    fn read(json: &Json) -> Result<Self, String> {
        text_of(json).map(|text| Self(text.into()))
    }

    fn write(&self) -> Json {
        self.0.to_string_lossy().into()
    }
}

/// The name of a rule, a subscriber or a pool.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Name(pub String);

pub fn check_name(name: &str) -> Result<(), String> {
    const LONGEST_NAME: usize = 255;
    match name.len() {
        _ if name.trim().is_empty() => Err("the name is empty".into()),
        ..=LONGEST_NAME => Ok(()),
        len => Err(format!("a name of {len} bytes is over the limit of {LONGEST_NAME}")),
    }
}

impl Value for Name {
    fn read(json: &Json) -> Result<Self, String> {
        let name = text_of(json)?;
        check_name(&name).map(|()| Self(name))
    }

    fn write(&self) -> Json {
        self.0.clone().into()
    }
}

/// A whole number within bounds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Number<const MIN: u32, const MAX: u32>(pub u32);

impl<const MIN: u32, const MAX: u32> FromStr for Number<MIN, MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = text.trim().parse().ok().filter(|number| (MIN..=MAX).contains(number));
        number.map(Self).ok_or_else(|| format!("`{text}` is no whole number from {MIN} to {MAX}"))
    }
}

impl<const MIN: u32, const MAX: u32> fmt::Display for Number<MIN, MAX> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// A number, or a range such as `27015-27030`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span<const MAX: u32> {
    pub first: u32,
    pub last: u32,
}

impl<const MAX: u32> FromStr for Span<MAX> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        match (first.parse::<Number<0, MAX>>(), last.parse::<Number<0, MAX>>()) {
            (Ok(Number(first)), Ok(Number(last))) if first <= last => Ok(Self { first, last }),
            (Ok(_), Ok(_)) => Err(format!("`{text}` runs backwards: write {last}-{first}")),
            _ => Err(format!("`{text}` is no number from 0 to {MAX}, nor a range like 10-20")),
        }
    }
}

impl<const MAX: u32> fmt::Display for Span<MAX> {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let Self { first, last } = self;
        if first == last { first.fmt(f) } else { write!(f, "{first}-{last}") }
    }
}

/// An address or a CIDR prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Net(pub IpNet);

impl Net {
    /// The length may be a dotted mask, and an IPv4 address may be mapped into IPv6.
    pub fn parse(text: &str) -> Option<Self> {
        const MAPPED_LEN: u8 = 96;
        let (address, prefix) = text.split_once('/').map_or((text, None), |(a, p)| (a, Some(p)));
        let net = match (address.parse().ok()?, prefix) {
            (IpAddr::V4(address), Some(mask)) if mask.contains('.') => {
                Ipv4Net::with_netmask(address, mask.parse().ok()?).ok()?.into()
            }
            (address, Some(len)) => IpNet::new(address, len.parse().ok()?).ok()?,
            (address, None) => address.into(),
        };
        Some(Self(match net.addr().to_canonical() {
            // Lists of bogons have the whole block, and do not mean all of IPv4 by it.
            address @ IpAddr::V4(_) if net.prefix_len() > MAPPED_LEN => {
                IpNet::new(address, net.prefix_len() - MAPPED_LEN).ok()?.trunc()
            }
            _ => net.trunc(),
        }))
    }
}

impl FromStr for Net {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text).ok_or_else(|| {
            format!("`{text}` is no address or prefix: write one like 192.0.2.1, 192.0.2.0/24 or 2001:db8::/32")
        })
    }
}

impl fmt::Display for Net {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.0.prefix_len() == self.0.max_prefix_len() {
            self.0.addr().fmt(f)
        } else {
            self.0.fmt(f)
        }
    }
}

/// Defines a number that may be written by name.
macro_rules! named_numbers {
    ($(#[$doc:meta])* $type:ident, $what:literal, $max:literal, $($name:literal = $number:literal),*) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub struct $type(pub u8);

        impl $type {
            const NAMES: &[(&str, u8)] = &[$(($name, $number)),*];
        }

        impl FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let named = Self::NAMES.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
                let numbered = || text.parse::<Number<0, $max>>().ok().map(|number| number.0 as u8);
                named.map(|(_, number)| *number).or_else(numbered).map(Self).ok_or_else(|| {
                    let hint = suggest(text, Self::NAMES.iter().map(|(name, _)| *name));
                    format!("`{text}` is no {} name or number up to {}; {hint}", $what, $max)
                })
            }
        }

        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
                match Self::NAMES.iter().find(|(_, number)| *number == self.0) {
                    Some((name, _)) => name.fmt(f),
                    None => self.0.fmt(f),
                }
            }
        }
    };
}

named_numbers! {
    /// An IP protocol.
    Proto, "protocol", 255,
    "tcp" = 6, "udp" = 17, "icmp" = 1, "icmpv6" = 58, "icmp6" = 58, "igmp" = 2, "gre" = 47,
    "esp" = 50, "ospf" = 89, "vrrp" = 112, "sctp" = 132
}

named_numbers! {
    /// A differentiated services code point.
    Dscp, "DSCP", 63,
    "cs0" = 0, "le" = 1, "cs1" = 8, "af11" = 10, "af12" = 12, "af13" = 14, "cs2" = 16, "af21" = 18,
    "af22" = 20, "af23" = 22, "cs3" = 24, "af31" = 26, "af32" = 28, "af33" = 30, "cs4" = 32,
    "af41" = 34, "af42" = 36, "af43" = 38, "cs5" = 40, "va" = 44, "ef" = 46, "cs6" = 48, "cs7" = 56
}

/// Defines an enum that is written as one of a few words.
#[macro_export]
macro_rules! words {
    ($($(#[$doc:meta])* $type:ident { $($(#[$about:meta])* $variant:ident = $word:literal),* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $type { $($(#[$about])* #[serde(rename = $word)] $variant),* }

        impl $type {
            pub fn name(self) -> &'static str {
                match self { $(Self::$variant => $word),* }
            }
        }

        impl std::str::FromStr for $type {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                use $crate::syntax::problems::suggest;
                match text.to_lowercase().as_str() {
                    $($word => Ok(Self::$variant),)*
                    _ => Err(format!("`{text}` is unknown; {}", suggest(text, [$($word),*]))),
                }
            }
        }

        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                f.pad(self.name())
            }
        }
    )*};
}

words! {
    #[derive(Default)]
    Action { #[default] Police = "police", Delay = "delay", Pass = "pass", Drop = "drop" }
    Directions { Ingress = "ingress", Egress = "egress", Both = "both" }
    Per {
        Flow = "flow", All = "all", Src = "src", Dst = "dst", Sport = "sport", Dport = "dport",
        Proto = "proto", Vlan = "vlan", Interface = "interface", Vni = "vni", Cgroup = "cgroup"
    }
    Hook { Auto = "auto", Xdp = "xdp", XdpGeneric = "xdp-generic", Tc = "tc" }
    TunnelKind { Vxlan = "vxlan", Geneve = "geneve", Gre = "gre", Ipip = "ipip", Gtp = "gtp" }
    WhenFull { Pass = "pass", Drop = "drop" }
    OnExit { Detach = "detach", Keep = "keep" }
}

impl Action {
    pub fn limits(self) -> bool {
        matches!(self, Self::Police | Self::Delay)
    }
}

impl Directions {
    pub fn includes(self, direction: Direction) -> bool {
        self == Self::Both || self == direction.into()
    }

    pub fn each(self) -> impl Iterator<Item = Direction> {
        Direction::BOTH.into_iter().filter(move |it| self.includes(*it))
    }
}

impl From<Direction> for Directions {
    fn from(direction: Direction) -> Self {
        [Self::Ingress, Self::Egress][direction]
    }
}

/// Makes serde write and read values as their text.
macro_rules! as_text {
    ($($type:ty),*) => {$(
        impl serde::Serialize for $type {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $type {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

pub(super) use as_text;

/// Makes newtypes print as the value that they wrap.
macro_rules! display_as_inner {
    ($($type:ty),*) => {$(
        impl std::fmt::Display for $type {
            fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
                std::fmt::Display::fmt(&self.0, f)
            }
        }
    )*};
}

pub(crate) use display_as_inner;

display_as_inner!(Glob);
as_text!(Net, Proto, Dscp, Glob, Capacity, Rate, Time);
