//! Puts one tree into the terms of shaper, HTB, cake or nftables.

use shaper_lab::{
    path::{Path, TO_CLIENTS, TO_SERVER, UNLISTED_PREFIX, client_address},
    shaper::Shaper,
};

use super::{
    scenario::Scenario,
    tree::{Node, Tree},
};
use crate::{Bench, veth::nftables};

#[derive(Clone, Copy, PartialEq)]
pub enum Limiter {
    /// shaper, at XDP.
    Police,
    /// The same with `clamp_window = false`.
    Unclamped,
    /// The same with `adapt` on the top pool.
    Adaptive,
    /// That on the way out.
    AdaptiveDelay,
    /// shaper, on the way out.
    Delay,
    Htb,
    Cake,
    /// One limit for all, which is as near as it gets.
    Nftables,
    Nothing,
}

impl Limiter {
    pub fn name(self) -> &'static str {
        match self {
            Self::Police | Self::Delay => "shaper",
            Self::Unclamped => "unclamped",
            Self::Adaptive | Self::AdaptiveDelay => "adapt",
            Self::Nothing => "none",
            Self::Htb => "htb",
            Self::Cake => "cake",
            Self::Nftables => "nftables",
        }
    }

    pub fn can_express(self, tree: &Tree) -> bool {
        !matches!(self, Self::Cake | Self::Nftables) || tree.pools.len() <= 1
    }

    pub fn install<'a>(
        self,
        bench: &Bench,
        path: &'a Path,
        scenario: &Scenario,
    ) -> Option<Shaper<'a>> {
        let (router, tree) = (&path.router, &scenario.tree);
        match self {
            Self::Htb => router.tc(&htb(tree, scenario.queue_packets)),
            Self::Cake => router.tc(&cake(tree)),
            Self::Nftables => nftables(router, TO_SERVER, "", &one_limit(tree)),
            Self::Nothing => {}
            Self::Police | Self::Unclamped | Self::Delay | Self::Adaptive | Self::AdaptiveDelay => {
                return Some(self.start(bench, path, scenario));
            }
        }
        None
    }

    fn start<'a>(self, bench: &Bench, path: &'a Path, scenario: &Scenario) -> Shaper<'a> {
        let tree = &scenario.tree;
        let (flag, key) = match self {
            Self::Unclamped => ("--no-clamp-window", "clamp_window = false\n"),
            Self::Adaptive | Self::AdaptiveDelay => ("--adapt", ""),
            _ => ("", ""),
        };
        let of_top = if flag == "--adapt" { "'p0'\nadapt = true\n" } else { "'p0'\n" };
        if scenario.is_at_home {
            let (mut shaper, rate) = (bench.shaper(&path.clients), kbit(tree.rate()));
            shaper.start(&format!("eth0 --download {rate} --upload {rate} {flag}"));
            return shaper;
        }
        let (device, hook, action) = match self {
            Self::Delay | Self::AdaptiveDelay => (TO_CLIENTS, "tc", "delay"),
            _ => (TO_SERVER, "xdp", "police"),
        };
        let mut shaper = bench.shaper(&path.router);
        shaper.write("plans.csv", plans(tree));
        shaper.write(
            "policy.toml",
            format!(
                "[[interface]]\nname = '{device}'\nhook = '{hook}'\n{}\
                 [[subscribers]]\nfile = 'plans.csv'\naction = '{action}'\n{key}{}",
                pools(tree).replacen("'p0'\n", of_top, 1),
                unlisted(tree).unwrap_or_default()
            ),
        );
        shaper.start("--config policy.toml");
        shaper
    }

    /// Gives the subscribers the rates of `tree`. `shaper` is what `install` gave.
    pub fn change(self, path: &Path, shaper: Option<&Shaper>, tree: &Tree) {
        match (self, shaper) {
            (_, Some(shaper)) => {
                for (index, node) in tree.subscribers.iter().enumerate() {
                    shaper.ok(&format!("set s{index} --download {}", kbit(node.rate)));
                }
            }
            (Self::Htb, _) => path.router.tc(&htb_classes(tree)),
            (Self::Cake, _) => path.router.tc(&cake(tree)),
            (Self::Nothing, _) => {}
            _ => panic!("the rates of {} cannot be changed", self.name()),
        }
    }
}

fn kbit(mbit: f64) -> String {
    format!("{:.0}kbit", mbit * 1e3)
}

fn minimum(node: &Node) -> Option<String> {
    (node.min > 0.0).then(|| kbit(node.min))
}

fn pools(tree: &Tree) -> String {
    let sections = tree.pools.iter().enumerate().map(|(index, pool)| {
        let parent = pool.parent.map(|it| format!("parent = 'p{it}'\nweight = {}\n", pool.weight));
        let min = minimum(pool).map(|it| format!("min_rate = '{it}'\n"));
        let [parent, min] = [parent, min].map(Option::unwrap_or_default);
        format!("[[pool]]\nname = 'p{index}'\nrate = '{}'\n{parent}{min}", kbit(pool.rate))
    });
    sections.collect()
}

fn unlisted(tree: &Tree) -> Option<String> {
    let node = tree.subscribers.iter().find(|it| it.is_unlisted)?;
    let (pool, rate) = (node.parent?, kbit(node.rate));
    Some(format!("unlisted = '{UNLISTED_PREFIX}'\npool = 'p{pool}'\nrate = '{rate}'"))
}

fn plans(tree: &Tree) -> String {
    let listed = tree.subscribers.iter().enumerate().filter(|(_, node)| !node.is_unlisted);
    let rows = listed.map(|(index, node)| {
        let (address, rate, weight) = (client_address(index), kbit(node.rate), node.weight);
        let pool = node.parent.map(|it| format!("p{it}"));
        let [pool, min] = [pool, minimum(node)].map(Option::unwrap_or_default);
        format!("s{index},{address},{rate},{rate},{pool},{min},{weight}\n")
    });
    format!("name,addresses,download,upload,pool,min_download,weight\n{}", String::from_iter(rows))
}

fn class_id(index: usize) -> String {
    format!("1:{:x}", index + 1)
}

/// A minimum is a class's `rate`, and a weight its `quantum`.
fn htb_classes(tree: &Tree) -> String {
    const LEAST_MBIT: f64 = 0.001;
    let lines = tree.nodes().enumerate().map(|(index, node)| {
        let (parent, rate) = match node.parent {
            Some(parent) => (class_id(parent), node.min.max(LEAST_MBIT)),
            None => ("1:".into(), node.rate),
        };
        // 2 ms, so that a timer that is late costs no throughput.
        let burst = (node.rate * 250.0).max(1600.0) as u32;
        let own_burst = if node.parent.is_some() { 1600 } else { burst };
        format!(
            "class replace dev {TO_CLIENTS} parent {parent} classid {} htb rate {} burst {own_burst} ceil {} cburst {burst} quantum {}",
            class_id(index), kbit(rate), kbit(node.rate), node.weight * 1514
        )
    });
    Vec::from_iter(lines).join(";")
}

/// Each subscriber has a plain queue.
fn htb(tree: &Tree, queue_packets: u32) -> String {
    let mut lines =
        vec![format!("qdisc add dev {TO_CLIENTS} root handle 1: htb"), htb_classes(tree)];
    // Hashed by the last byte of the destination.
    let filter = format!("filter add dev {TO_CLIENTS} parent 1: prio 1 protocol ip");
    lines.push(format!("{filter} handle 2: u32 divisor 256"));
    lines.push(format!("{filter} u32 match u32 0 0 hashkey mask 0xff at 16 link 2:"));
    for (index, node) in tree.subscribers.iter().enumerate() {
        let (address, class) = (client_address(index), class_id(tree.pools.len() + index));
        let slot = address.octets()[3];
        lines
            .push(format!("qdisc add dev {TO_CLIENTS} parent {class} pfifo limit {queue_packets}"));
        lines.push(match node.is_unlisted {
            true => format!("{filter} u32 match ip dst {UNLISTED_PREFIX} flowid {class}"),
            false => format!("{filter} u32 ht 2:{slot:x} match ip dst {address} flowid {class}"),
        });
    }
    lines.join(";")
}

fn cake(tree: &Tree) -> String {
    let rate = kbit(tree.rate());
    format!("qdisc replace dev {TO_CLIENTS} root cake bandwidth {rate} besteffort dual-dsthost raw")
}

fn one_limit(tree: &Tree) -> String {
    let bytes = tree.rate() * 1e6 / 8.0;
    format!("limit rate over {bytes:.0} bytes/second burst {:.0} bytes drop", bytes / 4.0)
}
