//! Two network cards for the guest, wired only to each other: a vmxnet3, and a virtio-net with four
//! queues. The guest sees them once a test has loaded their drivers.
//!
//! QEMU gives a card several queues only on a tap. So it runs in a network namespace of its own,
//! which has two taps on a bridge and nothing else.

use std::process::Command;

use anyhow::Result;
use xshell::Shell;

use crate::system;

/// Tells a test that the cards are its own.
pub const KERNEL_OPTION: &str = "shaper.cards";

const WIRE: &str = "ip -batch - <<END
link add wire type bridge mcast_snooping 0
tuntap add vmxnet3 mode tap vnet_hdr
tuntap add virtio mode tap vnet_hdr multi_queue
link set vmxnet3 addrgenmode none
link set virtio addrgenmode none
link set wire addrgenmode none
link set vmxnet3 mtu 9000 master wire up
link set virtio mtu 9000 master wire up
link set wire up
END
exec \"$@\"";

const OPTIONS: [[&str; 2]; 4] = [
    ["-netdev", "tap,id=vmxnet3,ifname=vmxnet3,script=no,downscript=no"],
    // The address of a test's receiver. QEMU goes back to this one at each reset of the card.
    ["-device", "vmxnet3,netdev=vmxnet3,romfile=,mac=02:00:00:00:00:02"],
    ["-netdev", "tap,id=virtio,ifname=virtio,script=no,downscript=no,queues=4"],
    ["-device", "virtio-net-pci,netdev=virtio,romfile=,mq=on,vectors=10"],
];

pub fn qemu(sh: &Shell, program: &str) -> Result<Command> {
    let unshare = system::as_root(sh, "unshare")?.args(["--net", "sh", "-ec", WIRE, "sh", program]);
    Ok(unshare.args(OPTIONS.as_flattened()).into())
}
