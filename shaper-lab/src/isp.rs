//! A made-up ISP, in the files that LibreQoS would have for it.

use std::net::Ipv4Addr;

use serde_json::{Map, Value as Json, json};

use crate::shaper::Shaper;

pub const SECTION: &str = "[[subscribers]]\nfile = 'ShapedDevices.csv'\nnetwork = 'network.json'";
const HEADER: &str = "Circuit ID,Circuit Name,Device ID,Device Name,Parent Node,MAC,IPv4,IPv6,\
    Download Min Mbps,Upload Min Mbps,Download Max Mbps,Upload Max Mbps,Comment\n";
const ROOTS: u32 = 10;
const CHILDREN: u32 = 7;
const PLANS: u32 = 8;

/// Subscriber `n` is named `c{n}`, and hangs from `node-{n % nodes}`.
pub struct Isp {
    pub subscribers: u32,
    pub nodes: u32,
    /// Nodes with their Mbit/s down and up. The others have room for all.
    pub bottlenecks: Vec<(u32, [f64; 2])>,
}

impl Isp {
    pub fn parent(node: u32) -> Option<u32> {
        Some(node.checked_sub(ROOTS)? / CHILDREN)
    }

    /// Within 100.64.0.0/10, with a gap after each.
    pub fn address(subscriber: u32) -> Ipv4Addr {
        Ipv4Addr::from_bits(Ipv4Addr::new(100, 64, 0, 0).to_bits() + 2 * subscriber)
    }

    /// From one edition to the next, one in a hundred subscribers comes or goes, and one changes its plan.
    pub fn write(&self, shaper: &Shaper, edition: u32) {
        let present = (0..self.subscribers).filter(|n| n % 100 != 98 || edition.is_multiple_of(2));
        let rows = present.map(|n| {
            let plan = (n / self.nodes + if n % 100 == 99 { edition } else { 0 }) % PLANS + 1;
            let (node, v4, [high, low]) = (n % self.nodes, Self::address(n), [n >> 16, n & 0xffff]);
            let (download, upload) = (25 * plan, 5 * plan);
            format!(
                "c{n},\"Unit {n}, Block {node}\",{n},cpe-{n},node-{node},,{v4},\
                 2001:db8:{:x}:{low:x}::/64,0.01,0.01,{download},{upload},\n",
                high + 1
            )
        });
        shaper.write("ShapedDevices.csv", HEADER.to_owned() + &String::from_iter(rows));
        shaper.write("network.json", format!("{:#}", self.children(None)));
    }

    fn children(&self, parent: Option<u32>) -> Json {
        let nodes = (0..self.nodes).filter(|node| Self::parent(*node) == parent).map(|node| {
            let rates = self.bottlenecks.iter().find(|it| it.0 == node).map(|it| it.1);
            let [download, upload] = rates.unwrap_or([10_000.0, 2000.0]);
            let keys = json!({
                "downloadBandwidthMbps": download, "uploadBandwidthMbps": upload,
                "children": self.children(Some(node)),
            });
            (format!("node-{node}"), keys)
        });
        Map::from_iter(nodes).into()
    }
}
