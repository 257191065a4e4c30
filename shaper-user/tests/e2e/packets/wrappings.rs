//! Whatever wrapping gets a datagram to a socket, a rule that drops stops it.

use std::{collections::BTreeSet, iter};

use fastrand::Rng;
use shaper_lab::{
    frame::{Frame, RECEIVER_MAC, SENDER_MAC, Tunnel, UDP, checksum, fragments},
    net::Pair,
    traffic::{Udp, Wire},
    wait_until,
};

use super::XDP_AND_TC;
use crate::started;

const SEED: u64 = 1;
const DATAGRAMS: u16 = 400;
/// Every kernel reads so many tags, labels or extension headers. How many more depends on its version.
const SURE_DEPTH: usize = 8;
const VNI: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Link {
    Ethernet,
    Snap,
    Pppoe { is_short: bool },
}

#[derive(Debug)]
struct Wrapping {
    number: u16,
    /// The EtherTypes of tags for VLAN 0, which Linux takes off and ignores.
    tags: Vec<u16>,
    link: Link,
    /// Explicit nulls.
    labels: usize,
    is_v6: bool,
    /// Words of IPv4 options, or IPv6 extension headers.
    options: usize,
    fragments: usize,
    padding: usize,
    /// The IPv6 extension headers lie behind the fragment header, and so in several fragments.
    hides_ports: bool,
    /// Its IPv6 header gives no length, which Linux allows ahead of hop-by-hop options.
    hides_length: bool,
    /// It comes through VXLAN, whose packets are in fragments if they are longer than this.
    tunnel_mtu: Option<usize>,
    /// The seed of the order in which its frames are sent.
    order: u64,
}

fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

impl Wrapping {
    fn random(number: u16, random: &mut Rng) -> Self {
        let mut up_to = |most| if random.bool() { random.usize(..=most) } else { 0 };
        let (tags, labels, options, more, padding) =
            (up_to(20), up_to(12), up_to(20), up_to(2), up_to(40));
        let links = [Link::Snap, Link::Pppoe { is_short: false }, Link::Pppoe { is_short: true }];
        let is_v6 = random.bool();
        Self {
            number,
            tags: (0..tags).map(|_| if random.bool() { 0x8100 } else { 0x88a8 }).collect(),
            link: links.get(random.usize(..8)).copied().unwrap_or(Link::Ethernet),
            labels,
            is_v6,
            options: if is_v6 { options } else { options / 2 },
            fragments: 1 + more,
            padding,
            hides_ports: is_v6 && more != 0 && random.bool(),
            hides_length: is_v6 && more + padding == 0 && options != 0 && random.bool(),
            tunnel_mtu: [400, 1400].get(random.usize(..5)).copied(),
            order: random.u64(..),
        }
    }

    fn is_surely_delivered(&self, reads_mpls: bool) -> bool {
        self.tags.len().max(self.labels).max(self.options) <= SURE_DEPTH
            && self.link == Link::Ethernet
            && (self.labels == 0 || (reads_mpls && self.tunnel_mtu.is_none()))
            && !self.hides_ports
            && !self.hides_length
    }

    /// Source and destination.
    fn addresses(&self) -> Vec<u8> {
        match self.is_v6 {
            true => [1, 2].map(|host| words(&[0x2001, 0xdb8, 0, 0, 0, 0, 0, host])).concat(),
            false => vec![192, 0, 2, 1, 192, 0, 2, 2],
        }
    }

    fn datagram(&self) -> Vec<u8> {
        const LEN: u16 = 720;
        let mut datagram = words(&[4000, 5000, LEN, 0, 0, 0, 0, self.number]);
        datagram.resize(LEN.into(), 0);
        let sum =
            checksum(&[self.addresses(), words(&[UDP.into(), LEN]), datagram.clone()].concat());
        datagram[6..8].copy_from_slice(&sum.to_be_bytes());
        datagram
    }

    fn frames(&self) -> Vec<Vec<u8>> {
        let mut frames = self.inner_frames();
        if let Some(mtu) = self.tunnel_mtu {
            let outer = |(id, inner): (u16, &Vec<u8>)| {
                fragments(&Tunnel::Vxlan.wrap_bytes(VNI, &Frame::default(), inner, 14), id, mtu)
            };
            let first_id = DATAGRAMS + 32 * self.number;
            frames = (first_id..).zip(&frames).flat_map(outer).collect();
        }
        Rng::with_seed(self.order).shuffle(&mut frames);
        frames
    }

    fn inner_frames(&self) -> Vec<Vec<u8>> {
        const IP_OFFSET: usize = 14;
        let datagram = self.datagram();
        if self.hides_ports {
            let header = self.ipv6(datagram.len(), None);
            let whole = [&[0; IP_OFFSET], &header[..], &datagram].concat();
            let pieces = fragments(&whole, self.number, 64);
            return pieces.iter().map(|piece| self.frame(&piece[IP_OFFSET..])).collect();
        }
        let len = datagram.len() / self.fragments;
        let frames = datagram.chunks(len).enumerate().map(|(index, piece)| {
            let (offset, has_more) = ((index * len) as u16, index + 1 < self.fragments);
            let header = match self.is_v6 {
                true => {
                    self.ipv6(len, (self.fragments > 1).then_some(offset | u16::from(has_more)))
                }
                false => self.ipv4(len, (offset / 8) | (u16::from(has_more) << 13)),
            };
            self.frame(&[&header, piece].concat())
        });
        frames.collect()
    }

    fn ipv4(&self, payload: usize, fragment: u16) -> Vec<u8> {
        const NO_OPERATION: u8 = 1;
        let len = 20 + 4 * self.options as u16;
        let start = [
            0x4000 | len << 6,
            len + payload as u16,
            self.number,
            fragment,
            64 << 8 | u16::from(UDP),
            0,
        ];
        let mut header = [words(&start), self.addresses()].concat();
        header.resize(len.into(), NO_OPERATION);
        let sum = checksum(&header);
        header[10..12].copy_from_slice(&sum.to_be_bytes());
        header
    }

    fn ipv6(&self, payload: usize, fragment: Option<u16>) -> Vec<u8> {
        const HOP_BY_HOP: u16 = 0;
        const ROUTING: u16 = 43;
        const FRAGMENT: u16 = 44;
        const DESTINATION: u16 = 60;
        let first = if self.hides_ports { DESTINATION } else { HOP_BY_HOP };
        let kinds = [first, DESTINATION, ROUTING].into_iter().chain(iter::repeat(DESTINATION));
        let mut chain = Vec::from_iter(kinds.take(self.options));
        chain.extend(fragment.and(Some(FRAGMENT)));
        chain.push(UDP.into());
        let extensions = chain.windows(2).flat_map(|pair| match pair[0] {
            FRAGMENT => words(&[pair[1] << 8, fragment.unwrap(), 0, self.number]),
            ROUTING => words(&[pair[1] << 8, 0, 0, 0]),
            _ => words(&[pair[1] << 8, 0x0104, 0, 0]),
        });
        let extensions = Vec::from_iter(extensions);
        let len = if self.hides_length { 0 } else { extensions.len() + payload };
        let start = [0x6000, 0, len as u16, chain[0] << 8 | 64];
        [words(&start), self.addresses(), extensions].concat()
    }

    fn frame(&self, packet: &[u8]) -> Vec<u8> {
        let null = if self.is_v6 { 2 } else { 0 };
        let labels = (1..=self.labels)
            .map(|depth| [0, null << 12 | u16::from(depth == self.labels) << 8 | 64]);
        let payload = [&words(Vec::from_iter(labels).as_flattened()), packet].concat();
        let (ether_type, ppp) = match (self.labels, self.is_v6) {
            (0, false) => (0x0800, 0x21),
            (0, true) => (0x86dd, 0x57),
            _ => (0x8847, 0x281),
        };
        let len = payload.len() as u16;
        let link = match self.link {
            Link::Ethernet => words(&[ether_type]),
            Link::Snap => words(&[len + 8, 0xaaaa, 0x0300, 0, ether_type]),
            Link::Pppoe { is_short: true } if ppp < 0x100 => {
                [words(&[0x8864, 0x1100, 1, len + 1]), vec![ppp as u8]].concat()
            }
            Link::Pppoe { .. } => words(&[0x8864, 0x1100, 1, len + 2, ppp]),
        };
        let tags = self.tags.iter().flat_map(|kind| words(&[*kind, 0])).collect();
        [[RECEIVER_MAC, SENDER_MAC].concat(), tags, link, payload, vec![0; self.padding]].concat()
    }
}

/// Gives the number of frames.
fn send(wire: &Wire, wrapping: &Wrapping) -> u64 {
    wrapping.frames().iter().inspect(|frame| wire.send(frame)).count() as u64
}

/// This host takes no IP out of SNAP or PPPoE, so only the counters speak for those.
fn none_gets_past(pair: &Pair, reads_mpls: bool) {
    let mut random = Rng::with_seed(SEED);
    let wrappings =
        Vec::from_iter((0..DATAGRAMS).map(|number| Wrapping::random(number, &mut random)));
    let sockets = ["192.0.2.2:5000", "[2001:db8::2]:5000"]
        .map(|address| Udp::new(&pair.sender, &pair.receiver, address));
    let wire = Wire::open(&pair.sender, "eth0");
    let mac = RECEIVER_MAC.map(|byte| format!("{byte:02x}")).join(":");
    pair.receiver
        .ip(&format!("link add overlay up address {mac} type vxlan id {VNI} dstport 4789"));
    for device in ["all", "overlay"] {
        pair.receiver.sysctl(&format!("net.ipv4.conf.{device}.rp_filter"), "0");
    }

    let mut delivered = BTreeSet::new();
    for wrapping in &wrappings {
        send(&wire, wrapping);
        wait_until(&format!("{wrapping:?} arrives with no shaper"), || {
            delivered.extend(sockets.iter().flat_map(Udp::received));
            delivered.contains(&wrapping.number.into()) || !wrapping.is_surely_delivered(reads_mpls)
        });
    }
    assert!(delivered.len() > usize::from(DATAGRAMS) / 5);

    for hook in XDP_AND_TC {
        let flags = format!("eth0 --hook {hook} --tunnels vxlan --action drop");
        let shaper = started(&pair.receiver, &flags);
        let send_all = || wrappings.iter().map(|it| send(&wire, it)).sum::<u64>();
        let all = send_all();
        assert_eq!(shaper.settled("default", all), [0, all], "{hook}");
        drop(shaper);

        let rule = "--dst 192.0.2.2 --dst 2001:db8::2 --proto udp --dport 5000";
        let shaper = started(&pair.receiver, &format!("{flags} {rule}"));
        send_all();
        // A fragment that comes ahead of the first has no ports, and is of no use without that.
        let met = || {
            let unmatched = shaper.json("stats")["unmatched"]["packets"].as_u64().unwrap();
            shaper.verdicts("default")[1] + unmatched
        };
        wait_until("all have been seen", || met() >= all);
        assert!(shaper.verdicts("default")[1] >= DATAGRAMS.into(), "{hook}");
        assert!(sockets.iter().all(|socket| socket.received().is_empty()), "{hook}");
    }
}

#[test]
#[ignore = "needs root"]
fn none_gets_past_a_rule_that_drops() {
    none_gets_past(&Pair::create(), false);
}

mod stock {
    use super::*;

    #[test]
    #[ignore = "needs root and a stock kernel"]
    fn nor_where_the_kernel_reads_mpls() {
        let pair = Pair::create();
        pair.receiver.run("modprobe mpls_router");
        pair.receiver.sysctl("net.mpls.platform_labels", "16");
        for device in ["eth0", "lo"] {
            pair.receiver.sysctl(&format!("net.mpls.conf.{device}.input"), "1");
        }
        none_gets_past(&pair, true);
    }
}
