//! Follows changes to devices and their settings, qdiscs, filters and routes.

use std::{io, thread};

use nix::libc::{
    ENOBUFS, RTM_DELROUTE, RTM_NEWACTION, RTM_NEWROUTE, RTM_NEWTFILTER, RTPROT_STATIC,
};
use rtnetlink::{
    MulticastGroup as Group,
    packet_route::route::RouteHeader,
    sys::protocols::{NETLINK_GENERIC, NETLINK_ROUTE},
};

use super::{
    Netlink, TcObject,
    socket::{Reply, Socket},
};

const RTM_NEWCHAIN: u16 = 100;

/// Calls `changed` after any change that matters, and after events were lost. It never says what
/// changed: whoever lists the devices again cannot be misled by a missing event.
pub fn watch(changed: impl Fn() + Clone + Send + 'static) -> io::Result<()> {
    if let Some(group) = Netlink::open()?.ethtool_group() {
        follow(Socket::open(NETLINK_GENERIC, &[group])?, |_| true, changed.clone())?;
    }
    let groups = [Group::Link, Group::Tc, Group::Ipv4Route].map(|group| group as u32);
    follow(Socket::open(NETLINK_ROUTE, &groups)?, matters, changed)
}

fn follow(
    socket: Socket,
    matters: fn(&Reply) -> bool,
    changed: impl Fn() + Send + 'static,
) -> io::Result<()> {
    let listen = move || {
        loop {
            match socket.receive() {
                Ok(events) if events.iter().any(matters) => changed(),
                Ok(_) => {}
                Err(error) if error.raw_os_error() == Some(ENOBUFS) => changed(),
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return tracing::error!("cannot follow the interfaces: {error}"),
            }
        }
    };
    thread::Builder::new().name("netlink".into()).spawn(listen).map(drop)
}

fn matters(event: &Reply) -> bool {
    match event.kind {
        // Checking a filter replaces it, which must not set off the next check.
        RTM_NEWTFILTER => !TcObject::parse(&event.payload).is_ok_and(|it| it.is_shapers()),
        RTM_NEWCHAIN | RTM_NEWACTION => false,
        // A routing daemon may change its routes all the time.
        RTM_NEWROUTE | RTM_DELROUTE => RouteHeader::parse(&event.payload)
            .is_ok_and(|route| u8::from(route.protocol) <= RTPROT_STATIC),
        _ => true,
    }
}
