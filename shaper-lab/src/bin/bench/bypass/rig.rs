//! A box between two hosts that [feed](crate::feed) it frames, and count and drop what it delivers.

use std::{fmt::Write, fs, process::Command};

use shaper_lab::{inline::Inline, net::stdout_of, shaper::Shaper};

use super::traffic::{Round, SUBSCRIBERS, address};
use crate::{Bench, feed::Feed, harness::Harness};

const PORTS: [&str; 2] = ["eth0", "eth1"];
/// One pool is above so many sites, and those above so many masts.
const SITES: u32 = 10;
const MASTS: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Subject {
    Drop,
    Redirect,
    Bridge,
    Htb,
    AtTc,
    OneRule,
    Subscribers,
}

impl Subject {
    pub const ALL: [Self; 7] = [
        Self::Drop,
        Self::Redirect,
        Self::Bridge,
        Self::Htb,
        Self::AtTc,
        Self::OneRule,
        Self::Subscribers,
    ];

    pub fn name(self) -> &'static str {
        [
            "bare drop",
            "bare redirect",
            "bare bridge",
            "bridge, HTB",
            "bridge, shaper",
            "bypass, one rule",
            "bypass, subscribers",
        ][self as usize]
    }
}

pub struct Rig<'a> {
    pub subject: Subject,
    feeds: [Feed<'a>; 2],
    programs: Harness,
    _shaper: Shaper<'a>,
}

impl<'a> Rig<'a> {
    /// No limit is ever reached.
    pub fn new(bench: &Bench, subject: Subject, hosts: &'a Inline) -> Self {
        let Inline { inside, middle, outside } = hosts;
        let (mut programs, mut shaper) = (Harness::new(bench), bench.shaper(middle));
        hosts.bridge();
        hosts.set_up_hosts();
        // Or the bare bridge would call on netfilter for nothing.
        for family in ["iptables", "ip6tables", "arptables"] {
            let name = format!("net.bridge.bridge-nf-call-{family}");
            fs::exists("/proc/sys/net/bridge").unwrap().then(|| middle.sysctl(&name, "0"));
        }
        [inside, outside].iter().for_each(|host| programs.attach(host, "eth0", "sink"));
        match subject {
            Subject::Drop => PORTS.iter().for_each(|port| programs.attach(middle, port, "sink")),
            Subject::Redirect => [0, 1].iter().for_each(|it| programs.redirect(middle, PORTS[*it], PORTS[1 - it])),
            Subject::Bridge => {}
            Subject::Htb => middle.tc(&(htb("eth0", 16) + &htb("eth1", 12))),
            Subject::AtTc => shaper.start_with(&format!("hook = 'tc'\n{}", subscribers(&shaper))),
            Subject::OneRule => shaper.start_with("bypass = true\n[[rule]]\nname = 'a'\ndirection = 'both'\nper = 'all'\nrate = '1Gpps'"),
            Subject::Subscribers => shaper.start_with(&format!("bypass = true\n{}", subscribers(&shaper))),
        }
        hosts.wait_until_forwarding();
        if matches!(subject, Subject::OneRule | Subject::Subscribers) {
            shaper.wait_for_bypass();
        }
        let feeds = [inside, outside].map(|host| Feed::new(bench, host, 2));
        Self { subject, feeds, programs, _shaper: shaper }
    }

    pub fn send(&self, cpu: usize, round: &Round) {
        for (burst, feed) in round.iter().zip(self.feeds.iter().cycle()) {
            feed.wires[cpu].send_all(burst);
        }
    }

    pub fn delivered(&mut self) -> u64 {
        self.programs.sunk()
    }
}

/// With a queue for each of two CPUs. With GRO on, a port takes XDP frames even with no program.
pub fn veths() -> Inline {
    let hosts = Inline::unwired();
    add_veth(&hosts, "eth0");
    add_veth(&hosts, "eth1");
    hosts
}

fn add_veth(hosts: &Inline, port: &str) {
    let host = &if port == "eth0" { &hosts.inside } else { &hosts.outside }.name;
    let queues = "numtxqueues 2 numrxqueues 2";
    hosts
        .middle
        .ip(&format!("link add {port} {queues} type veth peer name eth0 {queues} netns {host}"));
    hosts.middle.run(&format!("ethtool -K {port} gro on"));
}

/// Two ports that are cabled to each other. One is the box's `eth0`, and the other feeds it.
pub struct Card {
    pub hosts: Inline,
    names: [String; 2],
    stripped_tags: bool,
}

impl Card {
    pub fn take(ports: &str) -> Self {
        let (first, second) =
            ports.split_once(',').expect("`ports` names two, as in ports=eth2,eth3");
        let ip = |words: &[&str]| stdout_of(Command::new("ip").args(words).output().unwrap());
        for port in [first, second] {
            assert!(
                ip(&["link", "show", "dev", port, "up"]).is_empty(),
                "{port} may be in use: set it down first"
            );
        }
        let hosts = Inline::unwired();
        for (port, host) in [(first, &hosts.middle), (second, &hosts.inside)] {
            ip(&["link", "set", "dev", port, "netns", &host.name, "name", "eth0"]);
        }
        let stripped_tags = hosts.middle.run("ethtool -k eth0").contains("rx-vlan-offload: on");
        let card = Self { hosts, names: [first, second].map(String::from), stripped_tags };
        if stripped_tags {
            card.hosts.middle.run("ethtool -K eth0 rxvlan off");
        }
        card.hosts.inside.ip("link set eth0 promisc on");
        add_veth(&card.hosts, "eth1");
        card
    }
}

impl Drop for Card {
    fn drop(&mut self) {
        let Inline { inside, middle, .. } = &self.hosts;
        if self.stripped_tags {
            middle.run("ethtool -K eth0 rxvlan on");
        }
        for (name, host) in self.names.iter().zip([middle, inside]) {
            let home = std::process::id();
            host.ip(&format!(
                "link set eth0 nomaster promisc off down; link set eth0 netns {home} name {name}"
            ));
        }
    }
}

fn subscribers(shaper: &Shaper) -> String {
    let pool = |name: String, parent: String| {
        format!("[[pool]]\nname = '{name}'\nrate = '400gbit'\n{parent}\n")
    };
    let sites = (0..SITES).map(|it| pool(format!("site{it}"), "parent = 'top'".into()));
    let masts =
        (0..MASTS).map(|it| pool(format!("mast{it}"), format!("parent = 'site{}'", it % SITES)));
    let rows = (0..SUBSCRIBERS)
        .map(|it| format!("s{it},{},1gbit,1gbit,mast{}\n", address(it), it % MASTS));
    shaper.write(
        "plans.csv",
        "name,addresses,download,upload,pool\n".to_owned() + &String::from_iter(rows),
    );
    pool("top".into(), String::new())
        + &String::from_iter(sites.chain(masts))
        + "[[subscribers]]\nfile = 'plans.csv'"
}

/// The same tree. Two hash tables of `u32` find a leaf by the address at `offset` in the IP header.
fn htb(port: &str, offset: u32) -> String {
    let mut commands = format!("qdisc add dev {port} root handle 1: htb;");
    let mut class = |parent: u32, id: u32, rate: &str| {
        let sizes = "burst 10mb cburst 10mb quantum 1514";
        write!(
            commands,
            "class add dev {port} parent 1:{parent:x} classid 1:{id:x} htb rate {rate} {sizes};"
        )
        .unwrap();
    };
    let [first_site, first_mast, first_leaf] = [2, 100, 1000];
    class(0, 1, "400gbit");
    (0..SITES).for_each(|it| class(1, first_site + it, "400gbit"));
    (0..MASTS).for_each(|it| class(first_site + it % SITES, first_mast + it, "400gbit"));
    (0..SUBSCRIBERS).for_each(|it| class(first_mast + it % MASTS, first_leaf + it, "1gbit"));
    let mut filter = |rest: String| {
        write!(commands, "filter add dev {port} parent 1: prio 1 protocol ip {rest};").unwrap()
    };
    filter("handle 1: u32 divisor 256".into());
    filter(format!("u32 ht 800: match u32 0 0 hashkey mask 0xff00 at {offset} link 1:"));
    for subscriber in 0..SUBSCRIBERS {
        let (high, low) = (subscriber >> 8, subscriber & 0xff);
        let (table, leaf) = (2 + high, first_leaf + subscriber);
        if low == 0 {
            filter(format!("handle {table:x}: u32 divisor 256"));
            filter(format!(
                "u32 ht 1:{high:x}: match u32 0 0 hashkey mask 0xff at {offset} link {table:x}:"
            ));
        }
        let word = address(subscriber).to_bits();
        filter(format!(
            "u32 ht {table:x}:{low:x}: match u32 {word:#x} 0xffffffff at {offset} flowid 1:{leaf:x}"
        ));
    }
    commands
}
