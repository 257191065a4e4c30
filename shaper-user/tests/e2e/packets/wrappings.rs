//! Whatever wrapping gets a datagram to a socket, a rule that drops stops it.

use std::collections::BTreeSet;

use fastrand::Rng;
use shaper_lab::{
    frame::{RECEIVER_MAC, SENDER_MAC, UDP, checksum},
    net::Pair,
    traffic::{Udp, Wire},
    wait_until,
};

use super::XDP_AND_TC;
use crate::started;

const SEED: u64 = 1;
const DATAGRAMS: u16 = 400;
/// Of tags, and of labels. A deeper stack meets the rules with no addresses or ports.
const READ_DEPTH: usize = 8;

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
}

fn words(words: &[u16]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

impl Wrapping {
    fn random(number: u16, random: &mut Rng) -> Self {
        let mut up_to = |most| if random.bool() { random.usize(..=most) } else { 0 };
        let (tags, labels, options, more, padding) =
            (up_to(20), up_to(12), up_to(4), up_to(2), up_to(40));
        let links = [Link::Snap, Link::Pppoe { is_short: false }, Link::Pppoe { is_short: true }];
        Self {
            number,
            tags: (0..tags).map(|_| if random.bool() { 0x8100 } else { 0x88a8 }).collect(),
            link: links.get(random.usize(..8)).copied().unwrap_or(Link::Ethernet),
            labels,
            is_v6: random.bool(),
            options,
            fragments: 1 + more,
            padding,
        }
    }

    fn is_readable(&self) -> bool {
        self.tags.len().max(self.labels) <= READ_DEPTH
    }

    /// Source and destination.
    fn addresses(&self) -> Vec<u8> {
        match self.is_v6 {
            true => [1, 2].map(|host| words(&[0x2001, 0xdb8, 0, 0, 0, 0, 0, host])).concat(),
            false => vec![192, 0, 2, 1, 192, 0, 2, 2],
        }
    }

    fn datagram(&self) -> Vec<u8> {
        const LEN: u16 = 96;
        let mut datagram = words(&[4000, 5000, LEN, 0, 0, 0, 0, self.number]);
        datagram.resize(LEN.into(), 0);
        let sum =
            checksum(&[self.addresses(), words(&[UDP.into(), LEN]), datagram.clone()].concat());
        datagram[6..8].copy_from_slice(&sum.to_be_bytes());
        datagram
    }

    fn frames(&self) -> Vec<Vec<u8>> {
        let datagram = self.datagram();
        let len = datagram.len() / self.fragments;
        let frames = datagram.chunks(len).enumerate().map(|(index, piece)| {
            let (offset, has_more) = ((index * len) as u16, index + 1 < self.fragments);
            let header = match self.is_v6 {
                true => self.ipv6(len, offset | u16::from(has_more)),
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

    fn ipv6(&self, payload: usize, fragment: u16) -> Vec<u8> {
        const HOP_BY_HOP: u16 = 0;
        const ROUTING: u16 = 43;
        const FRAGMENT: u16 = 44;
        const DESTINATION: u16 = 60;
        let mut chain = [HOP_BY_HOP, DESTINATION, ROUTING, DESTINATION][..self.options].to_vec();
        chain.extend((self.fragments > 1).then_some(FRAGMENT));
        chain.push(UDP.into());
        let extensions = chain.windows(2).flat_map(|pair| match pair[0] {
            FRAGMENT => words(&[pair[1] << 8, fragment, 0, self.number]),
            ROUTING => words(&[pair[1] << 8, 0, 0, 0]),
            _ => words(&[pair[1] << 8, 0x0104, 0, 0]),
        });
        let extensions = Vec::from_iter(extensions);
        let start = [0x6000, 0, (extensions.len() + payload) as u16, chain[0] << 8 | 64];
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
fn send<'a>(wire: &Wire, wrappings: impl IntoIterator<Item = &'a Wrapping>) -> u64 {
    let frames = wrappings.into_iter().flat_map(Wrapping::frames);
    frames.inspect(|frame| wire.send(frame)).count() as u64
}

/// This host takes no IP out of SNAP or PPPoE, so only the counters speak for those.
fn none_gets_past(pair: &Pair, reads_mpls: bool) {
    let mut random = Rng::with_seed(SEED);
    let wrappings =
        Vec::from_iter((0..DATAGRAMS).map(|number| Wrapping::random(number, &mut random)));
    let sockets = ["192.0.2.2:5000", "[2001:db8::2]:5000"]
        .map(|address| Udp::new(&pair.sender, &pair.receiver, address));
    let wire = Wire::open(&pair.sender, "eth0");

    send(&wire, &wrappings);
    // How much deeper a kernel reads depends on its version.
    let delivered = wrappings.iter().filter(|it| {
        it.is_readable() && it.link == Link::Ethernet && (reads_mpls || it.labels == 0)
    });
    let mut missing = BTreeSet::from_iter(delivered.map(|it| u64::from(it.number)));
    assert!(missing.len() > usize::from(DATAGRAMS) / 5);
    wait_until("the datagrams arrive with no shaper", || {
        for number in sockets.iter().flat_map(Udp::received) {
            missing.remove(&number);
        }
        missing.is_empty()
    });

    for hook in XDP_AND_TC {
        let shaper = started(&pair.receiver, &format!("eth0 --hook {hook} --action drop"));
        let all = send(&wire, &wrappings);
        assert_eq!(shaper.settled("default", all), [0, all], "{hook}");

        shaper.ok("set default --dst 192.0.2.2 --dst 2001:db8::2 --proto udp --dport 5000");
        let all = all + send(&wire, wrappings.iter().filter(|it| it.is_readable()));
        assert_eq!(shaper.settled("default", all), [0, all], "{hook}");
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
