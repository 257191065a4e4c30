//! Four network cards for the guest, wired only to each other: a vmxnet3 to a virtio-net with four
//! queues, and another such virtio-net to an e1000. The guest sees them once a test has loaded their drivers.
//!
//! QEMU gives a card several queues only on a tap. So it runs in a network namespace of its own,
//! which has the taps on two bridges and nothing else.

use std::process::Command;

use anyhow::Result;
use xshell::Shell;

use crate::system;

/// Tells a test that the cards are its own.
pub const KERNEL_OPTION: &str = "shaper.cards";

const WIRE: &str = r#"wire() {
    ip link add $1 type bridge mcast_snooping 0
    ip tuntap add $2 mode tap vnet_hdr
    ip tuntap add $3 mode tap vnet_hdr multi_queue
    for device in $1 $2 $3; do ip link set $device addrgenmode none; done
    for tap in $2 $3; do ip link set $tap mtu 9000 master $1 up; done
    ip link set $1 up
}
wire wire vmxnet3 virtio
wire wire2 e1000 virtio2
exec "$@""#;

const OPTIONS: [[&str; 2]; 8] = [
    ["-netdev", "tap,id=vmxnet3,ifname=vmxnet3,script=no,downscript=no"],
    // The address of a test's receiver. QEMU goes back to this one at each reset of the card.
    ["-device", "vmxnet3,netdev=vmxnet3,romfile=,mac=02:00:00:00:00:02"],
    ["-netdev", "tap,id=virtio,ifname=virtio,script=no,downscript=no,queues=4"],
    ["-device", "virtio-net-pci,netdev=virtio,romfile=,mq=on,vectors=10"],
    ["-netdev", "tap,id=virtio2,ifname=virtio2,script=no,downscript=no,queues=4"],
    ["-device", "virtio-net-pci,netdev=virtio2,romfile=,mq=on,vectors=10"],
    ["-netdev", "tap,id=e1000,ifname=e1000,script=no,downscript=no"],
    ["-device", "e1000,netdev=e1000,romfile="],
];

pub fn qemu(sh: &Shell, program: &str) -> Result<Command> {
    let unshare = system::as_root(sh, "unshare")?.args(["--net", "sh", "-ec", WIRE, "sh", program]);
    Ok(unshare.args(OPTIONS.as_flattened()).into())
}
