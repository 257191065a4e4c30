//! The values of `tcp_flags` and `icmp_type`.

use std::{fmt, str::FromStr};

use serde_json::Value as Json;

use super::{
    problems::suggest,
    values::{List, Shape, Value},
};

/// From the lowest bit.
pub const FLAG_NAMES: [&str; 8] = ["fin", "syn", "rst", "psh", "ack", "urg", "ece", "cwr"];

/// Flags that have to be set, and others that have to be clear.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct TcpFlags {
    set: u8,
    clear: u8,
}

impl TcpFlags {
    pub fn exactly(flags: u8) -> Self {
        Self { set: flags, clear: !flags }
    }

    /// Each value of the header's byte that fits.
    pub fn bytes(self) -> impl Iterator<Item = u8> {
        (0..=u8::MAX).filter(move |byte| byte & (self.set | self.clear) == self.set)
    }

    fn parse(text: &str) -> Result<Self, String> {
        let (is_exact, names) = text.strip_prefix('=').map_or((false, text), |rest| (true, rest));
        let mut flags = Self::default();
        for word in names.split([',', '+', '&']).filter(|word| !word.is_empty()) {
            let name = word.trim_start_matches('!').to_lowercase();
            let bits = match FLAG_NAMES.iter().position(|it| *it == name) {
                Some(bit) => 1 << bit,
                None if word.eq_ignore_ascii_case("none") => {
                    flags.clear = u8::MAX;
                    continue;
                }
                None => {
                    let hint = suggest(&name, FLAG_NAMES);
                    return Err(format!("`{word}` is no TCP flag; {hint}"));
                }
            };
            *(if word.starts_with('!') { &mut flags.clear } else { &mut flags.set }) |= bits;
        }
        if flags == Self::default() {
            return Err("name the flags, as in `syn,!ack`, or write `none`".into());
        }
        if flags.set & flags.clear != 0 {
            return Err(format!("`{text}` asks for a flag to be both set and clear"));
        }
        Ok(if is_exact { Self::exactly(flags.set) } else { flags })
    }
}

/// One item of a list, as it was written.
struct Word(String);

impl FromStr for Word {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Ok(Self(text.into()))
    }
}

impl fmt::Display for Word {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl Value for TcpFlags {
    const SHAPE: Shape = Shape::List;

    fn read(json: &Json) -> Result<Self, String> {
        let words = List::<Word>::read(json)?.0.into_iter().map(|word| word.0);
        Self::parse(&Vec::from_iter(words).join(","))
    }

    fn write(&self) -> Json {
        let names = |bits: u8, sign: &'static str| {
            let named = (0..).zip(FLAG_NAMES).filter(move |(bit, _)| bits >> bit & 1 != 0);
            named.map(move |(_, name)| format!("{sign}{name}"))
        };
        match (self.set, self.clear) {
            (0, u8::MAX) => "none".into(),
            (set, clear) if set == !clear => {
                format!("={}", Vec::from_iter(names(set, "")).join(","))
            }
            (set, clear) => Vec::from_iter(names(set, "").chain(names(clear, "!"))).join(","),
        }
        .into()
    }
}

/// A name stands for the type that each of ICMP and ICMPv6 has for it, and a number for itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IcmpType(pub [Option<u8>; 2]);

const ICMP_NAMES: [(&str, [Option<u8>; 2]); 12] = [
    ("echo-request", [Some(8), Some(128)]),
    ("echo-reply", [Some(0), Some(129)]),
    ("destination-unreachable", [Some(3), Some(1)]),
    ("packet-too-big", [None, Some(2)]),
    ("time-exceeded", [Some(11), Some(3)]),
    ("parameter-problem", [Some(12), Some(4)]),
    ("redirect", [Some(5), Some(137)]),
    ("router-solicitation", [Some(10), Some(133)]),
    ("router-advertisement", [Some(9), Some(134)]),
    ("neighbor-solicitation", [None, Some(135)]),
    ("neighbor-advertisement", [None, Some(136)]),
    ("timestamp-request", [Some(13), None]),
];

impl FromStr for IcmpType {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let name = text.to_lowercase().replace('_', "-").replace("neighbour", "neighbor");
        let named = ICMP_NAMES.iter().find(|it| it.0 == name).map(|it| it.1);
        named.or_else(|| Some([Some(text.parse().ok()?); 2])).map(Self).ok_or_else(|| {
            let hint = suggest(&name, ICMP_NAMES.map(|it| it.0));
            format!("`{text}` is no ICMP type, nor a number up to 255; {hint}")
        })
    }
}

impl fmt::Display for IcmpType {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match ICMP_NAMES.iter().find(|it| it.1 == self.0) {
            Some((name, _)) => name.fmt(f),
            None => self.0[0].unwrap_or_default().fmt(f),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn flags_are_read_as_people_write_them_and_print_back() {
        for (written, printed, fitting) in [
            (json!("syn"), "syn", 128),
            (json!("SYN+ACK"), "syn,ack", 64),
            (json!(["ack", "syn"]), "syn,ack", 64),
            (json!("syn, !ack"), "syn,!ack", 64),
            (json!("=syn,ack"), "=syn,ack", 1),
            (json!("none"), "none", 1),
        ] {
            let flags = TcpFlags::read(&written).unwrap();
            assert_eq!((flags.write(), flags.bytes().count()), (printed.into(), fitting));
            assert_eq!(TcpFlags::read(&flags.write()), Ok(flags));
        }
        for (text, said) in
            [("synn", "`syn`"), ("syn,!syn", "both"), ("=", "name the"), ("syn|ack", "no TCP flag")]
        {
            assert!(TcpFlags::read(&text.into()).unwrap_err().contains(said), "{text}");
        }
    }

    #[test]
    fn a_name_has_a_type_in_each_family() {
        assert_eq!("Echo_Request".parse(), Ok(IcmpType([Some(8), Some(128)])));
        assert_eq!("3".parse::<IcmpType>().unwrap().to_string(), "3");
        assert!("256".parse::<IcmpType>().unwrap_err().contains("up to 255"));
    }
}
