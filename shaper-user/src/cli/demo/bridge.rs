//! The scene with a bypass: the datapath is on a bridge between the sender and the receiver.

use std::{
    fs::File,
    net::{Ipv4Addr, UdpSocket},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result, ensure};
use rtnetlink::{LinkBridge, LinkUnspec};
use shaper_common::abi::counters::HostCounter;
use shaper_datapath::{host, host::netlink::Netlink};
use shaper_engine::text::counted;

use super::{
    Scene, Tally, sender,
    testbed::{self, DEVICE, RECEIVER, SENDER, Testbed, bring_up},
};

const OTHER_PORT: &str = "onward";

pub const SCENE: Scene = Scene {
    title: "shaper run receiver --rate 4mbit --bypass   on a bridge, the driver forwards what passes",
    // The first key belongs to the interface.
    rules: "bypass = true\n[[rule]]\nname = 'default'\nrate = '4mbit'",
    rows: 5,
    senders: &[sender("polite", 2.0, 2.0), sender("flood", 16.0, 4.0)],
};

/// Gives `None` if this kernel cannot do it. It moves the calling thread into the bridge's namespace.
pub fn play(tell: &impl Fn(String) -> Result<()>) -> Result<Option<Vec<Tally>>> {
    let mut testbed = match build() {
        Ok(testbed) => testbed,
        Err(why) => return tell(format!("  no bypass here: {why:#}")).map(|()| None),
    };
    let view = testbed.enforce(SCENE.rules)?;
    let bypass = testbed.datapath.wiring.attachments[0].bypass.as_ref();
    if let Some(why) = bypass.and_then(|it| it.why.as_ref()) {
        return tell(format!("  no bypass here: {why}")).map(|()| None);
    }
    let tallies = SCENE.play(&mut testbed, tell)?;
    let bypassed = view.host_count(HostCounter::Bypassed).packets;
    let received: u64 = tallies.iter().map(|it| it.received).sum();
    ensure!(
        bypassed >= received,
        "the demo failed: only {bypassed} of {received} packets bypassed the bridge"
    );
    tell(format!("  {} crossed with no socket buffer on the way", counted(received, "packet")))?;
    Ok(Some(tallies))
}

fn build() -> Result<Testbed> {
    let middle = host::enter_new_namespace()?;
    let senders = host_at(&middle, DEVICE, SENDER)?;
    let receivers = host_at(&middle, OTHER_PORT, RECEIVER)?;
    let netlink = Netlink::open()?;
    netlink
        .with(async |handle| handle.link().add(LinkBridge::new("bridge").build()).execute().await)
        .context("cannot make a bridge")?;
    let bridge = bring_up(&netlink, "bridge", &[])?;
    for port in [DEVICE, OTHER_PORT] {
        let joined = LinkUnspec::new_with_index(bring_up(&netlink, port, &[])?).controller(bridge);
        netlink.with(async |handle| handle.link().set(joined.build()).execute().await)?;
        // Asking makes the kernel act on a new carrier at once.
        netlink.device_named(port)?;
    }
    Testbed::between(senders, receivers)
}

/// Makes a host on a veth whose other end is `port`, and gives its sockets.
fn host_at(middle: &File, port: &str, address: Ipv4Addr) -> Result<Vec<UdpSocket>> {
    testbed::in_new_namespace(|| {
        let device = testbed::add_veth(port, middle.as_raw_fd(), address)?;
        // Only then does a veth take XDP frames.
        host::driver::turn_gro_on(device)?;
        testbed::bind(address)
    })
}
