//! What limiters add to frames that cross a veth.

use shaper_lab::{
    frame::Frame,
    net::{Pair, stdout_of},
    traffic::{Wire, iperf},
};

use crate::{
    Bench,
    harness::{PER_SOURCE, SOURCES, source},
    in_turns, seconds, table,
};

const FRAMES: u32 = 1 << 14;
const ROUNDS: usize = 61;

const NFTABLES: &str = "table netdev bench {
    set v4 { type ipv4_addr; flags dynamic, timeout; timeout 1s; size 262144; }
    set v6 { type ipv6_addr; flags dynamic, timeout; timeout 1s; size 262144; }
    chain in {
        type filter hook ingress device eth0 priority 0;
        update @v4 { ip saddr limit rate over 100/second burst 25 packets } drop
        update @v6 { ip6 saddr limit rate over 100/second burst 25 packets } drop
    }
}";
const HASHLIMIT: &str =
    "-m hashlimit --hashlimit-name bench --hashlimit-mode srcip --hashlimit-above 100/second
    --hashlimit-burst 25 --hashlimit-htable-size 262144 --hashlimit-htable-max 262144";

/// Frames are for another host, so that what a limiter passes is dropped right behind it. iptables
/// comes too late to see those, and is held against a plain DROP of its own.
pub fn beside_netfilter(bench: &Bench) {
    let pairs: [_; 5] = std::array::from_fn(|_| Pair::create());
    let [_plain, with_shaper, with_nftables, with_drop, with_hashlimit] =
        pairs.each_ref().map(|pair| &pair.receiver);
    let mut shaper = bench.shaper(with_shaper);
    shaper.start_with(&format!("[[rule]]\nname = 'a'\n{PER_SOURCE}"));
    stdout_of(with_nftables.command("nft").arg(NFTABLES).output().unwrap());
    for (host, condition) in [(with_hashlimit, HASHLIMIT), (with_hashlimit, ""), (with_drop, "")] {
        for iptables in ["iptables-legacy", "ip6tables-legacy"] {
            host.run(&format!("{iptables} -t raw -A PREROUTING {condition} -j DROP"));
        }
    }
    for pair in &pairs[..3] {
        pair.receiver.ip("link set eth0 address 02:00:00:00:00:99");
    }
    let wires = pairs.each_ref().map(|pair| Wire::open(&pair.sender, "eth0"));

    let rows = SOURCES.into_iter().flat_map(|sources| [(sources, false), (sources, true)]).map(
        |((sources, mask), v6)| {
            let (mut frames, mut first) = (Vec::new(), 0);
            let costs = in_turns(ROUNDS, wires.len(), |subject| {
                if subject == 0 {
                    frames =
                        (first..first + FRAMES).map(|number| frame(number & mask, v6)).collect();
                    first += FRAMES;
                }
                seconds(|| wires[subject].send_all(&frames)) * 1e9 / f64::from(FRAMES)
            });
            let (shaper, nftables, hashlimit) =
                (costs[1] - costs[0], costs[2] - costs[0], costs[4] - costs[3]);
            let family = if v6 { "IPv6" } else { "IPv4" };
            format!(
                "{sources}|{family}|{:.0}|{shaper:.0}|{nftables:.0}|{hashlimit:.0}|{:.2}",
                costs[0],
                shaper / nftables
            )
        },
    );
    table(
        "Nanoseconds added to a frame on a veth",
        "sources|family|no limiter|shaper|nftables|hashlimit|shaper / nftables",
        rows,
    );
}

fn frame(number: u32, v6: bool) -> Vec<u8> {
    let (base, src) = if v6 {
        (Frame::v6(), source(number).to_ipv6_compatible().into())
    } else {
        (Frame::default(), source(number).into())
    };
    Frame { src, ..base }.bytes()
}

pub fn cost_of_attaching(bench: &Bench) {
    let pairs = [Pair::create(), Pair::create()];
    let mut shaper = bench.shaper(&pairs[1].receiver);
    shaper.start("eth0 --direction both --dport 9 --rate 1mbit");
    let gbit = in_turns(7, 2, |subject| {
        let report = iperf(&pairs[subject].sender, &pairs[subject].receiver, "--time 1");
        report["end"]["sum_received"]["bits_per_second"].as_f64().unwrap() / 1e9
    });
    table(
        "TCP over a veth in Gbit/s, with no rule matching",
        "unattached|attached|ratio",
        [format!("{:.1}|{:.1}|{:.2}", gbit[0], gbit[1], gbit[1] / gbit[0])],
    );
}
