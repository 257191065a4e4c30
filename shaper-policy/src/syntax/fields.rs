//! The fields of a rule, defined once for policy files, command-line flags and the API.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};
use shaper_common::abi::side::Side;

use super::{
    adapt::{Address, Floor},
    ban::BanAfter,
    headers::{IcmpType, TcpFlags},
    keys::keys,
    meta::{CgroupPath, Mark, Unit},
    quantity::{Capacity, Rate, Time},
    quota::{Amount, Quota, Then, Zone},
    sides::{SidedRate, sided_rates},
    values::{
        Action, Directions, Dscp, FileName, Glob, List, Name, Net, Number, Per, Proto, Shape, Span,
        Switch, Value,
    },
};

pub struct Definition {
    pub name: &'static str,
    pub role: Role,
    pub shape: Shape,
    pub placeholder: &'static str,
    pub help: &'static str,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    /// Which packets a rule takes.
    Condition,
    /// How a rule sorts them into buckets.
    Scope,
    /// What it does with them. Subscribers have these too.
    Action,
    /// When it bans a source.
    Ban,
    /// The rate of one side. Pools have these too.
    Subscriber,
    /// Only subscribers and their plans have these.
    Plan,
}

macro_rules! fields {
    ($($role:ident { $(#[doc = $help:literal] $name:ident: $type:ty = $placeholder:literal,)* })*) => {
        keys! {
            /// What was written, before defaults.
            #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
            #[serde(into = "Map<String, Json>", try_from = "Map<String, Json>")]
            pub struct Fields {
                $($(#[doc = $help] $name: $type,)*)*
            }
            aliases = &ALIASES
        }

        pub const DEFINITIONS: &[Definition] = &[$($(Definition {
            name: stringify!($name),
            role: Role::$role,
            shape: <$type>::SHAPE,
            placeholder: $placeholder,
            help: $help.trim_ascii(),
        },)*)*];

        impl Fields {
            /// These fields, with those of `defaults` where they have none.
            pub fn or(&self, defaults: &Self) -> Self {
                Self { $($($name: self.$name.as_ref().or(defaults.$name.as_ref()).cloned(),)*)* }
            }
        }
    };
}

fields! {
    Condition {
        /// Only on these interfaces; * and ? are wildcards
        interface: List<Glob> = "NAMES",
        /// As the interface sees it: ingress, egress or both [default: ingress; both for pass]
        direction: Directions = "DIRECTION",
        /// Source addresses or prefixes
        src: List<Net> = "NETS",
        /// Destination addresses or prefixes
        dst: List<Net> = "NETS",
        /// Addresses or prefixes at either end
        addr: List<Net> = "NETS",
        /// A file of source addresses, one a line
        src_file: FileName = "FILE",
        /// A file of destination addresses, one a line
        dst_file: FileName = "FILE",
        /// IP protocols, by name or number
        proto: List<Proto> = "PROTOCOLS",
        /// TCP or UDP source ports or ranges
        sport: List<Span<65535>> = "PORTS",
        /// TCP or UDP destination ports or ranges
        dport: List<Span<65535>> = "PORTS",
        /// TCP or UDP ports or ranges at either end
        port: List<Span<65535>> = "PORTS",
        /// Outer VLAN ids or ranges
        vlan: List<Span<4095>> = "IDS",
        /// DSCP values, by name or number
        dscp: List<Dscp> = "VALUES",
        /// Only SYNs that open a connection
        tcp_syn: Switch = "",
        /// TCP flags that are set, and after ! those that are clear: syn,!ack; =syn allows no others
        tcp_flags: TcpFlags = "FLAGS",
        /// ICMP or ICMPv6 types, by name or number
        icmp_type: List<IcmpType> = "TYPES",
        /// Lengths or ranges of the frame, in bytes
        length: List<Span<65535>> = "LENGTHS",
        /// TTLs or hop limits, or ranges
        ttl: List<Span<255>> = "TTLS",
        /// Only fragments after the first
        fragment: Switch = "",
        /// Tunnel ids or ranges; the interface needs `tunnels`
        vni: List<Span<{ u32::MAX }>> = "IDS",
        /// Packets of the processes in these cgroups, or below them
        cgroup: List<CgroupPath> = "PATHS",
        /// Packets of these systemd units; * and ? are wildcards
        unit: List<Unit> = "UNITS",
        /// Firewall marks, each with an optional mask: 7, 0x100/0xff00
        mark: List<Mark> = "MARKS",
    }
    Scope {
        /// What gets a bucket: flow, all, or any of src, dst, sport, dport, proto, vlan, interface, vni, cgroup [default: flow; all with a cgroup or unit]
        per: List<Per> = "KEYS",
        /// IPv4 addresses with this many bits in common share a bucket [default: 32]
        prefix4: Number<0, 32> = "BITS",
        /// IPv6 addresses with this many bits in common share a bucket [default: 128]
        prefix6: Number<0, 128> = "BITS",
        /// With direction both: another rate for outgoing packets
        egress_rate: Rate = "RATE",
        /// With one bucket for all: lower the rate while the link is slower, and raise it again
        adapt: Switch = "",
        /// The lowest that `adapt` goes: a rate, or a part of it such as 30% [default: 20%]
        adapt_floor: Floor = "RATE",
        /// Addresses beyond the link that `adapt` may ping, for traffic that is not TCP
        adapt_ping: List<Address> = "ADDRESSES",
    }
    Action {
        /// police drops the overflow, delay queues it, pass charges nothing, drop refuses all [default: police]
        action: Action = "ACTION",
        /// How fast a bucket leaks: 10mbit, 10MB/s, 500pps, 30/min
        rate: Rate = "RATE",
        /// How much a bucket holds: 64kB, 200ms, or a number of packets [default: 250ms, and 100ms under delay]
        capacity: Capacity = "SIZE",
        /// A limit on packets a second, on top of a rate in bits or bytes
        packet_rate: Rate = "RATE",
        /// Bytes added to the length of each packet
        overhead: Number<0, 1024> = "BYTES",
        /// Count what would be dropped, and drop nothing
        observe: Switch = "",
        /// Mark ECN-capable packets before the bucket is full [default: on under delay]
        ecn: Switch = "",
        /// Drop a few packets before the bucket is full, to slow TCP down [default: on under delay]
        early_drop: Switch = "",
        /// Slow TCP senders down by lowering their windows, not by dropping [default: on under police, with a rate in bits]
        clamp_window: Switch = "",
        /// Measure the round trips and resends of its TCP [default: on with one bucket or a pool, and a rate in bits]
        measure: Switch = "",
        /// The pool whose rate it shares with other rules and subscribers
        pool: Name = "POOL",
        /// Who loses packets when the pool is overloaded: from 0 (never) to 100 (first) [default: 50]
        priority: Number<0, 100> = "SCORE",
        /// How many shares each bucket gets when the pool is full [default: 1]
        weight: Number<1, 10000> = "SHARES",
        /// What each bucket gets of the pool at least
        min_rate: Rate = "RATE",
        /// Share each bucket fairly among its flows, so light ones get through [default: on under delay, and for subscribers]
        fair: Switch = "",
        /// How much each bucket may pass in a period: 2TB/month, 10GB/day, "100 packets/60s"
        quota: Quota = "QUOTA",
        /// Once the quota is spent: drop, or a slower rate [default: drop]
        quota_then: Then = "RATE",
        /// The day of the month, or of the week from Monday, on which a period begins [default: 1]
        quota_reset_day: Number<1, 31> = "DAY",
        /// The time zone of calendar periods [default: that of the daemon]
        quota_timezone: Zone = "ZONE",
    }
    Ban {
        /// Ban a source once so many of its packets have been dropped within a time: 100/10s
        ban_after: BanAfter = "DROPS/TIME",
        /// How long such a ban lasts [default: 1h]
        ban_for: Time = "TIME",
    }
    Subscriber {
        /// The rate towards a subscriber's addresses, or into the link
        download: Rate = "RATE",
        /// The rate from a subscriber's addresses, or out of the link
        upload: Rate = "RATE",
        /// What a subscriber gets at least of its pool, towards its addresses
        min_download: Rate = "RATE",
        /// What a subscriber gets at least of its pool, from its addresses
        min_upload: Rate = "RATE",
    }
    Plan {
        /// The [[plan]] that gives it the fields that it lacks
        plan: Name = "PLAN",
        /// Cut it off from all but the addresses in [suspension]
        suspended: Switch = "",
        /// A higher download rate, for --burst-for or --burst-amount
        burst_download: Rate = "RATE",
        /// A higher upload rate, likewise
        burst_upload: Rate = "RATE",
        /// How long a whole burst lasts
        burst_for: Time = "TIME",
        /// How much passes in a whole burst, such as 100MB
        burst_amount: Amount = "SIZE",
    }
}

/// Other names of fields, which flags accept and other places suggest.
pub const ALIASES: [(&str, &str); 2] = [("leak_rate", "rate"), ("burst", "capacity")];

sided_rates!(Fields);

impl Fields {
    /// Replaces `rate` and `min_rate` with a key for each side, which `value` gives. A subscriber's own
    /// `rate` would otherwise lose to the `download` of its row or its section.
    pub fn split_into_sides(&mut self, value: impl Fn(SidedRate, Side) -> Option<Rate>) {
        [[self.download, self.upload], [self.min_download, self.min_upload]] =
            [self.rates(), self.minimums()].map(|it| Side::BOTH.map(|side| value(it, side)));
        (self.rate, self.min_rate) = (None, None);
    }

    /// With a key for each side in place of `rate` and `min_rate`.
    pub fn by_side(mut self) -> Self {
        self.split_into_sides(SidedRate::get);
        self
    }

    pub fn names_in(&self, role: Role) -> impl Iterator<Item = &'static str> {
        let names = self.entries().into_iter().map(|(name, _)| name);
        names.filter(move |name| DEFINITIONS.iter().any(|it| it.name == *name && it.role == role))
    }

    pub fn has_ports(&self) -> bool {
        self.sport.is_some() || self.dport.is_some() || self.port.is_some()
    }

    /// Whether it asks about what only a first fragment has.
    pub fn reads_transport(&self) -> bool {
        self.has_ports() || self.tcp_flags.is_some() || self.icmp_type.is_some()
    }

    pub fn lists(&self) -> impl Iterator<Item = &PathBuf> {
        self.src_file.iter().chain(&self.dst_file).map(|file| &file.0)
    }

    /// Makes relative paths start from `folder`.
    pub fn anchor(&mut self, folder: &Path) {
        for FileName(path) in self.src_file.iter_mut().chain(&mut self.dst_file) {
            *path = anchored(folder, path);
        }
    }
}

pub fn anchored(folder: &Path, path: &Path) -> PathBuf {
    folder.join(path).components().collect()
}

pub fn is_on(switch: Option<Switch>) -> bool {
    switch == Some(Switch(true))
}

impl From<Fields> for Map<String, Json> {
    fn from(fields: Fields) -> Self {
        fields.entries().into_iter().map(|(name, json)| (name.into(), json)).collect()
    }
}

impl TryFrom<Map<String, Json>> for Fields {
    type Error = String;

    fn try_from(map: Map<String, Json>) -> Result<Self, String> {
        Patch(map).applied_to(&Self::default())
    }
}

/// Fields to change, with `null` for those to clear.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Patch(pub Map<String, Json>);

impl Patch {
    pub fn applied_to(&self, fields: &Fields) -> Result<Fields, String> {
        let mut fields = fields.clone();
        self.0.iter().try_for_each(|(name, json)| fields.set(name, json))?;
        Ok(fields)
    }
}
