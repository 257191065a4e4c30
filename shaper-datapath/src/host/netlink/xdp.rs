//! What a driver says that it can do with XDP, as it is set up now.

use std::io;

use nix::libc::{CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME, CTRL_CMD_GETFAMILY, GENL_ID_CTRL};
use rtnetlink::sys::protocols::NETLINK_GENERIC;

use super::socket::{Attributes, Plain, Socket};

const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_XDP_ACT_REDIRECT: u64 = 1 << 1;
const NETDEV_XDP_ACT_NDO_XMIT: u64 = 1 << 2;
const NETDEV_XDP_ACT_NDO_XMIT_SG: u64 = 1 << 6;

pub struct XdpFeatures {
    pub redirects: bool,
    /// It sends what another device redirects. Many drivers do only while they run a program.
    pub sends: bool,
    /// Also a frame that lies in several buffers.
    pub sends_jumbo_frames: bool,
}

/// `None` if the kernel cannot tell, as before Linux 6.3.
pub fn xdp_features(device: u32) -> io::Result<Option<XdpFeatures>> {
    let socket = Socket::open(NETLINK_GENERIC, &[])?;
    let query = Plain::new(GENL_ID_CTRL as u16, [CTRL_CMD_GETFAMILY as u8, 1, 0, 0]);
    let query = query.with(CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0");
    let family = match ask(&socket, query, CTRL_ATTR_FAMILY_ID as u16) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        family => u16::from_ne_bytes(family?),
    };
    let query = Plain::new(family, [NETDEV_CMD_DEV_GET, 1, 0, 0]);
    let query = query.with(NETDEV_A_DEV_IFINDEX, &device.to_ne_bytes());
    let features = u64::from_ne_bytes(ask(&socket, query, NETDEV_A_DEV_XDP_FEATURES)?);
    Ok(Some(XdpFeatures {
        redirects: features & NETDEV_XDP_ACT_REDIRECT != 0,
        sends: features & NETDEV_XDP_ACT_NDO_XMIT != 0,
        sends_jumbo_frames: features & NETDEV_XDP_ACT_NDO_XMIT_SG != 0,
    }))
}

/// Gives one attribute of the reply.
fn ask<const LEN: usize>(socket: &Socket, query: Plain, kind: u16) -> io::Result<[u8; LEN]> {
    let replies = socket.request(query, 0)?;
    let value = |payload: &[u8]| Attributes(payload.get(4..)?).get(kind)?.0.try_into().ok();
    replies.first().and_then(|it| value(&it.payload)).ok_or(io::ErrorKind::InvalidData.into())
}
