//! Lists all devices, also when the kernel's dump of them is cut short.
//!
//! The kernel sizes a dump's buffer when the dump starts. A device that has grown since, as by new
//! alternative names, does not fit, and the dump ends there. Linux 6.1 then reports `EMSGSIZE`, and
//! 6.12 reports success. So a device that a dump lacks is asked for by its index.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    io,
};

use nix::libc::EMSGSIZE;
use rtnetlink::packet_route::{
    RouteNetlinkMessage as Message,
    link::{LinkAttribute, LinkExtentMask, LinkMessage},
    stats::{StatsFilterMask, StatsHeader, StatsMessage},
};

use super::{Device, Netlink, socket::Reply};

impl Netlink {
    /// In the order of their indices.
    pub fn devices(&self) -> io::Result<Vec<Device>> {
        self.devices_including(&[])
    }

    /// The same. A `known` index is left out only if the kernel answers that it has no such device.
    pub fn devices_including(&self, known: &[u32]) -> io::Result<Vec<Device>> {
        self.complete(self.socket.dump(all_links()), known)
    }

    fn complete(&self, dump: io::Result<Vec<Reply>>, known: &[u32]) -> io::Result<Vec<Device>> {
        let replies = match dump {
            Err(error) if error.raw_os_error() == Some(EMSGSIZE) => Vec::new(),
            replies => replies?,
        };
        let mut devices = BTreeMap::new();
        for reply in replies {
            let device = Device::parse(&reply.payload)?;
            devices.insert(device.index, device);
        }
        for &index in self.indices()?.iter().chain(known) {
            if let Entry::Vacant(missing) = devices.entry(index)
                && let Some(device) = self.device_at(index)?
            {
                missing.insert(device);
            }
        }
        Ok(devices.into_values().collect())
    }

    /// From a dump of statistics, which has a short message for each device.
    fn indices(&self) -> io::Result<Vec<u32>> {
        let mut query = StatsMessage::default();
        // The mask may not be empty, and this one calls no driver.
        query.header.filter_mask = StatsFilterMask::AfSpec;
        let replies = self.socket.dump(Message::GetStats(query))?;
        let headers = replies.iter().map(|reply| StatsHeader::parse(&reply.payload));
        headers.map(|header| Ok(header.map_err(io::Error::other)?.ifindex)).collect()
    }
}

fn all_links() -> Message {
    let mut query = LinkMessage::default();
    // Only with a mask does the kernel size its buffer for the largest device.
    query.attributes.push(LinkAttribute::ExtMask(vec![LinkExtentMask::SkipStats]));
    Message::GetLink(query)
}

#[cfg(test)]
mod kernel {
    use rtnetlink::packet_core::NLM_F_DUMP;
    use shaper_lab::net::Namespace;

    use super::*;

    #[test]
    #[ignore = "needs root"]
    fn a_device_that_grows_during_a_dump_is_listed_and_so_are_those_after_it() {
        let host = Namespace::create();
        // The kernel fills the first datagram at once, and these keep `grows` out of it.
        host.ip(&String::from_iter(
            (0..20).map(|n| format!("link add a{n} type veth peer name b{n};")),
        ));
        host.ip("link add grows index 100 type veth peer name later index 101");
        let netlink = host.within(|| Netlink::open().unwrap());
        let before = netlink.devices().unwrap();

        netlink.socket.send(all_links(), NLM_F_DUMP).unwrap();
        host.ip(&String::from_iter(
            (0..400).map(|n| format!("link property add dev grows altname {n:x>120};")),
        ));
        let dump = netlink.socket.replies().map(|(replies, _)| replies);
        let dumped = dump.as_ref().map(Vec::len);
        println!("the dump of {} devices gave {dumped:?}", before.len());
        assert!(dumped.unwrap_or(0) < before.len(), "the dump was not cut short");

        let gone = 99;
        let after = netlink.complete(dump, &[gone]).unwrap();
        let names = |devices: &[Device]| Vec::from_iter(devices.iter().map(|it| it.name.clone()));
        assert_eq!(names(&after), names(&before));
        assert_eq!(after[after.len() - 2].alternative_names.len(), 400);
    }
}
