//! TC programs as filters of a `clsact` qdisc. That is the only way before Linux 6.6, the quick way
//! for many devices, and on any kernel the way to hand packets to an IFB after all other filters.
//!
//! Filters outlive their maker without a pin. Ours are known by a handle that follows from the run
//! directory, and a record marks each qdisc that we made and so may remove.

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
    path::Path,
};

use anyhow::{Context, Result, ensure};
use nix::libc::ETH_P_ALL;
use rtnetlink::{
    packet_core::{DefaultNla, Emitable, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::{
        RouteNetlinkMessage as Message,
        tc::{
            TcAction, TcActionAttribute, TcActionMirrorOption, TcActionOption, TcActionType,
            TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcMessage, TcMirror,
            TcMirrorActionType, TcOption,
        },
    },
};
use shaper_engine::report::attachment::Point;

use super::site::{Site, instance};
use crate::{
    attach::records::{Kind, Records},
    host::netlink::{Netlink, TcObject, tc_message},
};

pub struct Clsact {
    /// The devices whose qdisc we made.
    pub records: Records,
    instance: u16,
}

impl Clsact {
    pub fn open(run_dir: Option<&Path>) -> Result<Self> {
        Ok(Self { records: Records::open(run_dir, Kind::Clsact)?, instance: instance(run_dir) })
    }

    /// The hooks of a device that have a filter of ours.
    pub fn find(&self, netlink: &Netlink, device: u32) -> io::Result<Vec<Site>> {
        let mut sites = Vec::new();
        if ingress_qdisc(netlink, device)?.is_some() {
            for point in [Point::TcIngress, Point::TcEgress, Point::Divert] {
                let filters = netlink.filters(device, parent(point))?;
                sites.extend(self.ours(&filters, point).map(|_| (device, point)));
            }
        }
        Ok(sites)
    }

    /// Whether a filter of ours would be the device's first.
    pub fn is_free(&self, netlink: &Netlink, device: u32) -> io::Result<bool> {
        Ok(self.records.get(device).is_some() || ingress_qdisc(netlink, device)?.is_none())
    }

    /// Adds our filter, or swaps the program of the one that is there. It goes as early as there is
    /// room, or as late if it hands what it matches to an `ifb`.
    pub fn attach(
        &mut self,
        netlink: &Netlink,
        (device, point): Site,
        program: BorrowedFd,
        ifb: Option<u32>,
    ) -> Result<()> {
        self.ensure_qdisc(netlink, (device, point))?;
        let filters = netlink.filters(device, parent(point))?;
        let mut free = (1..=u16::MAX)
            .filter(|priority| filters.iter().all(|other| priority_of(other) != *priority));
        let priority = self.ours(&filters, point).map(priority_of);
        let priority =
            priority.or_else(|| if ifb.is_some() { free.next_back() } else { free.next() });

        let mut filter = tc_message(device, parent(point), self.handle(point), "bpf");
        filter.header.info = u32::from(priority.context("every filter priority is taken")?) << 16
            | u32::from((ETH_P_ALL as u16).to_be());
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
            TcFilterBpfOption::ProgName("shaper".into()),
            ifb.map_or(TcFilterBpfOption::Flags(TcBpfFlags::DirectAction), redirection),
        ];
        filter.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        let added = netlink.change(Message::NewTrafficFilter(filter), NLM_F_CREATE | NLM_F_REPLACE);
        added.context("cannot add a TC filter (it needs the modules cls_bpf and act_mirred)")
    }

    pub fn detach(&mut self, netlink: &Netlink, (device, point): Site) -> Result<()> {
        if let Some(filter) = self.ours(&netlink.filters(device, parent(point))?, point) {
            let deleted = netlink.change(Message::DelTrafficFilter(filter.address()), 0);
            deleted.or_else(|error| if netlink.is_gone(device) { Ok(()) } else { Err(error) })?;
        }
        self.remove_unused_qdisc(netlink, device)
    }

    /// Removes the qdiscs that we made, or leaves them to the filters that others have added.
    pub fn release_qdiscs(&mut self, netlink: &Netlink) -> Result<()> {
        self.records.devices().into_iter().try_for_each(|device| {
            self.remove_unused_qdisc(netlink, device)?;
            self.records.remove(device)
        })
    }

    fn handle(&self, point: Point) -> TcHandle {
        TcHandle {
            major: u16::from_be_bytes(if point == Point::Divert { *b"sd" } else { *b"sh" }),
            minor: self.instance,
        }
    }

    fn ours<'a>(&self, filters: &'a [TcObject], point: Point) -> Option<&'a TcObject> {
        filters.iter().find(|it| it.header.handle == self.handle(point) && it.kind == "bpf")
    }

    fn ensure_qdisc(&mut self, netlink: &Netlink, (device, point): Site) -> Result<()> {
        if let Some(found) = ingress_qdisc(netlink, device)? {
            ensure!(
                point != Point::TcEgress || found.kind == "clsact",
                "its `ingress` qdisc leaves no room for a filter on egress: replace that with `clsact`"
            );
            return Ok(());
        }
        let was_recorded = self.records.get(device).is_some();
        self.records.insert(device, Vec::new())?;
        let added =
            netlink.change(Message::NewQueueDiscipline(qdisc(device)), NLM_F_CREATE | NLM_F_EXCL);
        if added.is_err() && !was_recorded {
            self.records.remove(device)?;
        }
        match added {
            // It is newer than the list of qdiscs.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            added => added.context("cannot add a clsact qdisc (it needs the module sch_ingress)"),
        }
    }

    fn remove_unused_qdisc(&mut self, netlink: &Netlink, device: u32) -> Result<()> {
        let is_empty = |point| netlink.filters(device, parent(point)).map(|all| all.is_empty());
        if self.records.get(device).is_some()
            && is_empty(Point::TcIngress)?
            && is_empty(Point::TcEgress)?
        {
            // It may have gone with its device.
            netlink.change(Message::DelQueueDiscipline(qdisc(device)), 0).ok();
            self.records.remove(device)?;
        }
        Ok(())
    }
}

/// A device has room for one qdisc of the kinds `clsact` and `ingress`.
fn ingress_qdisc(netlink: &Netlink, device: u32) -> io::Result<Option<&TcObject>> {
    Ok(netlink.qdiscs(device)?.iter().find(|qdisc| qdisc.header.parent == TcHandle::CLSACT))
}

fn parent(point: Point) -> TcHandle {
    let minor = if point == Point::TcEgress { TcHandle::MIN_EGRESS } else { TcHandle::MIN_INGRESS };
    TcHandle { major: u16::MAX, minor }
}

fn priority_of(filter: &TcObject) -> u16 {
    (filter.header.info >> 16) as u16
}

fn qdisc(device: u32) -> TcMessage {
    tc_message(device, TcHandle::CLSACT, TcHandle { major: u16::MAX, minor: 0 }, "clsact")
}

/// `mirred`, since before Linux 6.4 an IFB drops what a program redirects to it.
fn redirection(ifb: u32) -> TcFilterBpfOption {
    const TCA_BPF_ACT: u16 = 1;
    let mut mirror = TcMirror::default();
    (mirror.generic.action, mirror.eaction, mirror.ifindex) =
        (TcActionType::Stolen, TcMirrorActionType::EgressRedir, ifb);
    let mut action = TcAction::default();
    let parameters = TcActionOption::Mirror(TcActionMirrorOption::Parms(mirror));
    action.attributes = vec![
        TcActionAttribute::Kind("mirred".into()),
        TcActionAttribute::Options(vec![parameters]),
    ];
    let mut bytes = vec![0; action.buffer_len()];
    action.emit(&mut bytes);
    TcFilterBpfOption::Other(DefaultNla::new(TCA_BPF_ACT, bytes))
}
