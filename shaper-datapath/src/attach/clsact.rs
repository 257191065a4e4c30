//! TC programs as filters of a `clsact` qdisc. That is the only way before Linux 6.6, the quick way
//! for many devices, and on any kernel the way to hand packets to an IFB after all other filters.
//!
//! Filters outlive their maker without a pin. Ours are known by a handle that follows from the run
//! directory, and a record marks each qdisc that we made and so may remove.
//!
//! Filters run by priority. The `bpf` filters for all protocols can share one, and then the newest
//! runs first. So ours can get ahead of any filter but one of another kind at priority 1.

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
    host::netlink::{FILTER_NAME, Netlink, TcObject, tc_message},
};

const ALL_PROTOCOLS: u16 = (ETH_P_ALL as u16).to_be();

/// Where a filter of ours goes.
#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    /// Ahead of as many others as it can.
    First,
    /// Likewise if it is new. One that is there stays where it is.
    Same,
    /// Behind all others. It hands what it matches to an IFB, from where no filter sees it again.
    Last { ifb: u32 },
}

pub struct Clsact {
    /// The devices whose qdisc we made.
    pub records: Records,
    instance: u16,
}

impl Clsact {
    pub fn open(run_dir: Option<&Path>) -> Self {
        Self { records: Records::open(run_dir, Kind::Clsact), instance: instance(run_dir) }
    }

    /// The hooks of a device that have a filter of ours.
    pub fn find(&self, netlink: &Netlink, device: u32) -> io::Result<Vec<Site>> {
        let mut sites = Vec::new();
        if ingress_qdisc(netlink, device)?.is_some() {
            for point in [Point::TcIngress, Point::TcEgress, Point::Divert] {
                let filters = chain(netlink, (device, point))?;
                sites.extend(
                    filters.iter().any(|it| self.owns(it, point)).then_some((device, point)),
                );
            }
        }
        Ok(sites)
    }

    /// Whether a filter of ours would be the device's first.
    pub fn is_free(&self, netlink: &Netlink, device: u32) -> io::Result<bool> {
        Ok(self.records.get(device).is_some() || ingress_qdisc(netlink, device)?.is_none())
    }

    /// Names the first filter of another program that runs ahead of ours, or of all if we have none.
    pub fn stranger_ahead(&self, netlink: &Netlink, site: Site) -> io::Result<Option<String>> {
        let filters = chain(netlink, site)?;
        Ok(self.strangers_ahead(&filters, site.1).next().map(|filter| {
            let name = filter.name.as_ref().unwrap_or(&filter.kind);
            format!("the filter `{name}` at priority {}", priority_of(filter))
        }))
    }

    /// Adds our filter, or swaps the program of the one that is there. To move one, it adds
    /// another before it deletes the old, so there is no gap.
    pub fn attach(
        &mut self,
        netlink: &Netlink,
        site @ (device, point): Site,
        program: BorrowedFd,
        place: Place,
    ) -> Result<()> {
        self.ensure_qdisc(netlink, site)?;
        let filters = chain(netlink, site)?;
        let mut ours = filters.iter().filter(|it| self.owns(it, point));
        let old = ours.next();
        // A crash may have come in the middle of a move.
        ours.try_for_each(|twin| delete(netlink, twin))?;

        let best = match place {
            Place::Last { .. } => last_free_priority(&filters),
            Place::First | Place::Same => first_priority(&filters),
        };
        let best = best.context("every filter priority is taken")?;
        let overtakes = place == Place::First
            && self.strangers_ahead(&filters, point).any(|it| priority_of(it) >= best);
        let [usual, other] = self.handles(point);
        let (priority, handle) = match old {
            Some(old) if !overtakes => (priority_of(old), old.header.handle),
            Some(old) if old.header.handle == usual => (best, other),
            _ => (best, usual),
        };
        let mut filter = tc_message(device, parent(point), handle, "bpf");
        filter.header.info = u32::from(priority) << 16 | u32::from(ALL_PROTOCOLS);
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
            TcFilterBpfOption::ProgName(FILTER_NAME.into()),
            match place {
                Place::Last { ifb } => redirection(ifb),
                Place::First | Place::Same => TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
            },
        ];
        filter.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        let added = netlink.change(Message::NewTrafficFilter(filter), NLM_F_CREATE | NLM_F_REPLACE);
        added.context("cannot add a TC filter (it needs the modules cls_bpf and act_mirred)")?;
        Ok(old.filter(|_| overtakes).map_or(Ok(()), |old| delete(netlink, old))?)
    }

    pub fn detach(&mut self, netlink: &Netlink, (device, point): Site) -> Result<()> {
        let filters = chain(netlink, (device, point))?;
        filters.iter().filter(|it| self.owns(it, point)).try_for_each(|it| delete(netlink, it))?;
        self.remove_unused_qdisc(netlink, device)
    }

    /// Removes the qdiscs that we made, or leaves them to the filters that others have added.
    pub fn release_qdiscs(&mut self, netlink: &Netlink) -> Result<()> {
        self.records.devices().into_iter().try_for_each(|device| {
            self.remove_unused_qdisc(netlink, device)?;
            self.records.remove(device)
        })
    }

    /// A filter that moves takes the other one.
    fn handles(&self, point: Point) -> [TcHandle; 2] {
        let tags = if point == Point::Divert { [*b"sd", *b"sD"] } else { [*b"sh", *b"sH"] };
        tags.map(|tag| TcHandle { major: u16::from_be_bytes(tag), minor: self.instance })
    }

    fn owns(&self, filter: &TcObject, point: Point) -> bool {
        filter.kind == "bpf" && self.handles(point).contains(&filter.header.handle)
    }

    fn strangers_ahead<'a>(
        &self,
        filters: &'a [TcObject],
        point: Point,
    ) -> impl Iterator<Item = &'a TcObject> {
        filters.iter().take_while(move |it| !self.owns(it, point)).filter(|it| is_stranger(it))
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

/// The filters that a packet meets, in that order.
fn chain(netlink: &Netlink, (device, point): Site) -> io::Result<Vec<TcObject>> {
    let mut filters = netlink.filters(device, parent(point))?;
    filters.retain(|filter| filter.chain == 0);
    Ok(filters)
}

/// Whether it may end the chain. The entry with no handle only heads the filters of a priority.
fn is_stranger(filter: &TcObject) -> bool {
    filter.header.handle != TcHandle::UNSPEC && !filter.is_shapers()
}

/// The first priority that is free, or that a filter of ours can share.
fn first_priority(filters: &[TcObject]) -> Option<u16> {
    let can_share = |it: &TcObject| it.kind == "bpf" && it.header.info as u16 == ALL_PROTOCOLS;
    (1..=u16::MAX).find(|&at| filters.iter().all(|it| priority_of(it) != at || can_share(it)))
}

fn last_free_priority(filters: &[TcObject]) -> Option<u16> {
    (1..=u16::MAX).rfind(|&at| filters.iter().all(|it| priority_of(it) != at))
}

fn delete(netlink: &Netlink, filter: &TcObject) -> io::Result<()> {
    let deleted = netlink.change(Message::DelTrafficFilter(filter.address()), 0);
    let is_gone = || netlink.is_gone(filter.header.index as u32);
    deleted.or_else(|error| if is_gone() { Ok(()) } else { Err(error) })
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
