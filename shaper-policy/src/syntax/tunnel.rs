//! A kind of tunnel to look into, as in `vxlan` or `vxlan:8472`.

use std::{fmt, str::FromStr};

use super::values::{Number, TunnelKind, as_text};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tunnel {
    pub kind: TunnelKind,
    /// The UDP port that it sends to. GRE and IPIP have none.
    pub port: Option<u16>,
}

impl TunnelKind {
    fn usual_port(self) -> Option<u16> {
        match self {
            Self::Vxlan => Some(4789),
            Self::Geneve => Some(6081),
            Self::Gtp => Some(2152),
            Self::Gre | Self::Ipip => None,
        }
    }
}

impl FromStr for Tunnel {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, port) = text.split_once(':').map_or((text, None), |(k, p)| (k, Some(p)));
        let kind: TunnelKind = kind.parse()?;
        match (port.map(str::parse::<Number<1, 65535>>).transpose()?, kind.usual_port()) {
            (Some(_), None) => Err(format!("`{text}`: {kind} does not use UDP, and has no port")),
            (given, usual) => Ok(Self { kind, port: given.map(|it| it.0 as u16).or(usual) }),
        }
    }
}

impl fmt::Display for Tunnel {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.port.filter(|_| self.port != self.kind.usual_port()) {
            Some(port) => write!(f, "{}:{port}", self.kind),
            None => self.kind.fmt(f),
        }
    }
}

as_text!(Tunnel);

/// A packet to one port can be read in one way only.
pub fn check_ports(tunnels: &[Tunnel]) -> Result<(), String> {
    let mut kinds = foldhash::HashMap::default();
    for (port, kind) in tunnels.iter().filter_map(|it| Some((it.port?, it.kind))) {
        if let Some(other) = kinds.insert(port, kind).filter(|other| *other != kind) {
            return Err(format!("tunnels: {other} and {kind} both have port {port}; change one"));
        }
    }
    Ok(())
}
