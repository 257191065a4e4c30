//! Finds what a bypass would skip, or what keeps it from working. Each error says which, and its cure.

use std::{fs, io, path::Path};

use anyhow::{Context, Result, bail, ensure};
use nix::libc::{
    NF_ARP_FORWARD, NF_INET_FORWARD, NF_INET_POST_ROUTING, NF_INET_PRE_ROUTING, NFPROTO_ARP,
    NFPROTO_BRIDGE, NFPROTO_INET, NFPROTO_IPV4, NFPROTO_IPV6,
};
use rtnetlink::packet_route::tc::TcHandle;
use shaper_engine::report::attachment::Point;

use crate::{
    attach::{link, neighbours, queues},
    host::{
        self, driver, interrupts,
        netlink::{Device, Netlink, TcObject, XdpFeatures, active_chains, xdp_features},
        topology::Topology,
    },
};

/// Above this, some drivers spread a frame over several buffers.
const LARGEST_SINGLE_MTU: u32 = 3000;
/// For kernels that cannot tell: drivers that redirect, and send what is redirected, in Linux 6.1.
const KNOWN_DRIVERS: [&str; 11] = [
    "atlantic",
    "bnxt_en",
    "ena",
    "i40e",
    "ice",
    "igb",
    "igc",
    "ixgbe",
    "mlx5_core",
    "sfc",
    "virtio_net",
];

/// Each CPU sends what it redirects through the queue with its own number, and loses it if there is none.
const DRIVERS_WITH_A_QUEUE_PER_CPU: [&str; 2] = ["i40e", "mlx5_core"];

/// A bridge with two ports, of which shaper limits one.
#[derive(Clone, Copy)]
pub struct Crossing<'a> {
    pub bridge: &'a Device,
    pub limited: &'a Device,
    pub other: &'a Device,
}

/// What a daemon has put on the limited port.
#[derive(Default)]
pub struct Ours {
    /// The ids of its TCX programs. It may lack the privilege to know them by their names.
    pub programs: Vec<u32>,
    pub qdisc: Option<TcHandle>,
}

impl<'a> Crossing<'a> {
    pub fn of(limited: &'a Device, topology: &'a Topology) -> Result<Self> {
        let master = limited.master.and_then(|master| topology.get(master));
        let bridge = master.filter(|it| it.is_a("bridge"));
        let bridge = bridge.with_context(|| format!("{} is no port of a bridge", limited.name))?;
        let others = Vec::from_iter(topology.ports(bridge).filter(|it| it.index != limited.index));
        let other = match others[..] {
            [other] => other,
            [] => bail!("the bridge {} has no second port", bridge.name),
            _ => bail!("the bridge {} has {} ports, and not two", bridge.name, others.len() + 1),
        };
        // XDP would run on its members, and skip whatever they have at TC.
        for port in [limited, other] {
            ensure!(topology.ports(port).next().is_none(), "the port {} is a bond", port.name);
        }
        Ok(Self { bridge, limited, other })
    }

    pub fn ports(self) -> [&'a Device; 2] {
        [self.limited, self.other]
    }

    pub fn check(self, netlink: &Netlink, topology: &Topology, ours: &Ours) -> Result<()> {
        let Self { bridge, limited, other } = self;
        let settings = netlink.bridge_settings(bridge.index)?;
        ensure!(bridge.is_up, "the bridge {} is down", bridge.name);
        ensure!(!settings.filters_vlans, "the bridge {} has VLAN filtering on", bridge.name);
        ensure!(
            limited.mtu == other.mtu,
            "{} has MTU {} and {} has MTU {}; give both the same",
            limited.name,
            limited.mtu,
            other.name,
            other.mtu
        );
        for port in self.ports() {
            check_port(port, netlink, topology)?;
            check_tc(port, netlink, (port.index == limited.index).then_some(ours))?;
        }
        check_queues(limited, other, netlink)?;
        check_queues(other, limited, netlink)?;
        self.check_netfilter(settings.calls_netfilter)
    }

    /// Until both ports have an XDP program, this cannot find all.
    pub fn check_drivers(self, are_hooked: bool) -> Result<()> {
        self.ports().into_iter().try_for_each(|port| check_driver(port, are_hooked))
    }

    /// Only the hooks of forwarded frames matter, since all others still take the bridge.
    fn check_netfilter(self, bridge_calls: [bool; 3]) -> Result<()> {
        let calls = |family: usize, name: &str| {
            let setting = fs::read_to_string(format!("/proc/sys/net/bridge/bridge-nf-call-{name}"));
            setting.is_ok_and(|it| it.trim() != "0" || bridge_calls[family])
        };
        let [v4, v6, arp] = [calls(0, "iptables"), calls(1, "ip6tables"), calls(2, "arptables")];
        let cure =
            "; if they are not meant for it, set the sysctls net.bridge.bridge-nf-call-* to 0";
        for chain in active_chains().context("cannot list the chains of nftables")? {
            let forwards =
                [NF_INET_PRE_ROUTING, NF_INET_FORWARD, NF_INET_POST_ROUTING].contains(&chain.hook);
            let is_called = match chain.family {
                NFPROTO_IPV4 => v4 && forwards,
                NFPROTO_IPV6 => v6 && forwards,
                NFPROTO_INET => (v4 || v6) && forwards,
                NFPROTO_ARP => arp && chain.hook == NF_ARP_FORWARD,
                _ => false,
            };
            let is_on_its_way = chain.family == NFPROTO_BRIDGE && forwards
                || self.ports().iter().any(|port| port.names().any(|name| chain.is_on(name)));
            ensure!(
                !is_called && !is_on_its_way,
                "the bridge's traffic meets netfilter rules, in the chain `{}` of the nftables table `{}`{}",
                chain.name,
                chain.table,
                if is_called { cure } else { "" }
            );
        }
        for (is_called, tables) in [(v4, "ip_tables"), (v6, "ip6_tables"), (arp, "arp_tables")] {
            ensure!(
                !is_called || !may_have_legacy_rules(tables),
                "the bridge's traffic may meet netfilter rules of the legacy {tables}{cure}"
            );
        }
        for module in ["ebtable_broute", "ebtable_filter", "ebtable_nat"] {
            ensure!(
                !Path::new("/sys/module").join(module).exists(),
                "the bridge's traffic may meet netfilter rules of the legacy ebtables; unload {module}"
            );
        }
        Ok(())
    }
}

/// Only root may read the list of their tables.
fn may_have_legacy_rules(tables: &str) -> bool {
    match fs::read(format!("/proc/thread-self/net/{tables}_names")) {
        Ok(names) => !names.is_empty(),
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    }
}

fn check_port(
    port @ Device { name, .. }: &Device,
    netlink: &Netlink,
    topology: &Topology,
) -> Result<()> {
    let settings = netlink.port_settings(port.index)?;
    ensure!(
        settings.is_forwarding,
        "the port {name} is not forwarding: it is down, or blocked by STP"
    );
    if let Some(flag) = settings.special_flag {
        bail!("the port {name} has `{flag}`");
    }
    if let Some(upper) = topology.directly_above(port).find(|it| it.parent == Some(port.index)) {
        bail!("{} takes some of the frames of {name} before the bridge does", upper.name);
    }
    // A veth has this offload only in name.
    let is_stripping = |it: &String| it == "rx-vlan-hw-parse" || it == "rx-vlan-stag-hw-parse";
    match netlink.offloads(name)?.into_iter().find(is_stripping).filter(|_| !port.is_a("veth")) {
        Some(offload) => bail!(
            "an offload of {name} strips VLAN tags, which would be lost; run `ethtool -K {name} {offload} off`"
        ),
        None => Ok(()),
    }
}

fn check_queues(from: &Device, to @ Device { name, .. }: &Device, netlink: &Netlink) -> Result<()> {
    if !DRIVERS_WITH_A_QUEUE_PER_CPU.contains(&driver::name(to.index)?.as_str()) {
        return Ok(());
    }
    let queues = netlink.sending_queues(to).unwrap_or(u32::MAX);
    let last_cpu = interrupts::last_cpu_of(from.index).unwrap_or(host::cpus()? - 1);
    ensure!(
        last_cpu < queues,
        "{name} has {queues} queues, so it cannot send what CPU {last_cpu} receives from {}; add queues with `ethtool -L {name}`, or move the interrupts",
        from.name
    );
    Ok(())
}

/// `ours` is `None` for a port on which even a shaper's programs are another's.
fn check_tc(
    Device { index, name, .. }: &Device,
    netlink: &Netlink,
    ours: Option<&Ours>,
) -> Result<()> {
    for (point, parent) in
        [(Point::TcIngress, TcHandle::MIN_INGRESS), (Point::TcEgress, TcHandle::MIN_EGRESS)]
    {
        // A kernel with no TCX refuses the question.
        for id in link::tcx_programs((*index, point)).unwrap_or_default() {
            match ours {
                Some(ours) if ours.programs.contains(&id) => {}
                _ if let Some(stranger) = neighbours::stranger(id) => {
                    bail!("{name} has {stranger} at TC")
                }
                Some(_) => {}
                None => bail!("a shaper also limits {name}"),
            }
        }
        let parent = TcHandle { major: TcHandle::CLSACT.major, minor: parent };
        // Each priority has an entry with no handle, ahead of its filters.
        let mut filters = netlink.filters(*index, parent)?.into_iter();
        let is_others = |it: &TcObject| {
            it.header.handle != TcHandle::UNSPEC && !(it.is_shapers() && ours.is_some())
        };
        if let Some(filter) = filters.find(is_others) {
            bail!("{name} has a TC filter of the kind `{}` at {}", filter.kind, point.name());
        }
    }
    match queues::of_another(netlink, *index, ours.and_then(|it| it.qdisc))? {
        Some(kind) => bail!("{name} has the TC qdisc `{kind}`"),
        None => Ok(()),
    }
}

fn check_driver(port @ Device { index, name, mtu, .. }: &Device, is_hooked: bool) -> Result<()> {
    let driver = driver::name(*index)?;
    let features = xdp_features(*index)?.or_else(|| {
        let features = XdpFeatures { redirects: true, sends: true, sends_jumbo_frames: false };
        KNOWN_DRIVERS.contains(&driver.as_str()).then_some(features)
    });
    let features = features.with_context(|| {
        format!("this kernel cannot tell whether the driver of {name}, {driver}, can redirect; Linux 6.3 can")
    })?;
    ensure!(features.redirects, "the driver of {name}, {driver}, cannot redirect at XDP");
    ensure!(
        features.sends || !port.is_a("veth"),
        "the driver of {name}, veth, sends XDP frames only to a peer that has the offload GRO or XDP on"
    );
    if !is_hooked {
        return Ok(());
    }
    ensure!(features.sends, "the driver of {name}, {driver}, cannot send what XDP redirects");
    ensure!(
        features.sends_jumbo_frames || *mtu <= LARGEST_SINGLE_MTU,
        "the driver of {name}, {driver}, cannot send what XDP redirects at MTU {mtu}"
    );
    Ok(())
}
