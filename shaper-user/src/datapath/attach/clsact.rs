//! TC programs as filters of a `clsact` qdisc. That is the only way before Linux 6.6, and on any
//! kernel the way to hand packets to an IFB after all other filters.
//!
//! Filters outlive their maker without a pin. Ours are known by a handle that follows from the run
//! directory, and a file there marks each qdisc that we made and so may remove.

use std::{
    fs, io,
    os::fd::{AsRawFd, BorrowedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use nix::libc::ETH_P_ALL;
use rtnetlink::{
    packet_core::{DefaultNla, Emitable, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::{
        RouteNetlinkMessage as Message,
        tc::{
            TcAction, TcActionAttribute, TcActionMirrorOption, TcActionOption, TcActionType,
            TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcMirror,
            TcMirrorActionType, TcOption,
        },
    },
};

use super::hooks::{Point, Site};
use crate::host::netlink::Netlink;

/// With the index of a device, the name of a file that tells that we made its qdisc.
pub const MARKER: &str = "clsact-";

pub struct Clsact {
    /// There is none for a namespace that goes with the process.
    run_dir: Option<PathBuf>,
    instance: u16,
}

/// Tells what the daemons of one run directory make from what others do.
pub fn instance(run_dir: Option<&Path>) -> u16 {
    xxhash_rust::xxh3::xxh3_64(run_dir.map_or(&[], |it| it.as_os_str().as_encoded_bytes())) as u16
}

pub fn kind_of(message: &TcMessage) -> &str {
    let kind = message.attributes.iter().find_map(|attribute| match attribute {
        TcAttribute::Kind(kind) => Some(kind.as_str()),
        _ => None,
    });
    kind.unwrap_or_default()
}

pub fn tc_message(device: u32, parent: TcHandle, handle: TcHandle, kind: &str) -> TcMessage {
    let header = TcHeader { index: device as i32, parent, handle, ..TcHeader::default() };
    TcMessage::from_parts(header, vec![TcAttribute::Kind(kind.into())])
}

pub fn qdiscs(netlink: &Netlink, device: u32) -> io::Result<Vec<TcMessage>> {
    let all = netlink.dump(Message::GetQueueDiscipline(TcMessage::with_index(device as i32)))?;
    let own = all.into_iter().filter_map(|message| match message {
        Message::NewQueueDiscipline(qdisc) if qdisc.header.index == device as i32 => Some(qdisc),
        _ => None,
    });
    Ok(own.collect())
}

fn parent(egress: bool) -> TcHandle {
    TcHandle {
        major: u16::MAX,
        minor: if egress { TcHandle::MIN_EGRESS } else { TcHandle::MIN_INGRESS },
    }
}

fn filters(netlink: &Netlink, device: u32, egress: bool) -> io::Result<Vec<TcMessage>> {
    let mut query = TcMessage::with_index(device as i32);
    query.header.parent = parent(egress);
    let filters =
        netlink.dump(Message::GetTrafficFilter(query))?.into_iter().filter_map(|message| {
            match message {
                Message::NewTrafficFilter(filter) => Some(filter),
                _ => None,
            }
        });
    Ok(filters.collect())
}

fn priority_of(filter: &TcMessage) -> u16 {
    (filter.header.info >> 16) as u16
}

impl Clsact {
    pub fn new(run_dir: Option<&Path>) -> Self {
        Self { run_dir: run_dir.map(Into::into), instance: instance(run_dir) }
    }

    fn handle(&self, point: Point) -> TcHandle {
        TcHandle {
            major: u16::from_be_bytes(if point == Point::Divert { *b"sd" } else { *b"sh" }),
            minor: self.instance,
        }
    }

    fn ours(&self, netlink: &Netlink, (device, point): Site) -> io::Result<Option<TcMessage>> {
        let mut all = filters(netlink, device, point == Point::TcEgress)?.into_iter();
        Ok(all
            .find(|filter| filter.header.handle == self.handle(point) && kind_of(filter) == "bpf"))
    }

    pub fn is_attached(&self, netlink: &Netlink, site: Site) -> io::Result<bool> {
        Ok(self.ours(netlink, site)?.is_some())
    }

    /// Adds our filter, or swaps the program of the one that is there. It goes as early as there is
    /// room, or as late if it hands what it matches to an `ifb`.
    pub fn attach(
        &self,
        netlink: &Netlink,
        (device, point): Site,
        program: BorrowedFd,
        ifb: Option<u32>,
    ) -> Result<()> {
        let egress = point == Point::TcEgress;
        self.ensure_qdisc(netlink, device, egress)?;
        let others = filters(netlink, device, egress)?;
        let mut free = (1..=u16::MAX)
            .filter(|priority| others.iter().all(|other| priority_of(other) != *priority));
        let priority = self.ours(netlink, (device, point))?.map(|filter| priority_of(&filter));
        let priority =
            priority.or_else(|| if ifb.is_some() { free.next_back() } else { free.next() });

        let mut filter = tc_message(device, parent(egress), self.handle(point), "bpf");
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

    pub fn detach(&self, netlink: &Netlink, site @ (device, _): Site) -> Result<()> {
        if let Some(filter) = self.ours(netlink, site)? {
            netlink.change(
                Message::DelTrafficFilter(TcMessage::from_parts(filter.header, Vec::new())),
                0,
            )?;
        }
        let is_unused = filters(netlink, device, false)?.is_empty()
            && filters(netlink, device, true)?.is_empty();
        if is_unused && self.marker(device).is_some_and(|marker| marker.exists()) {
            // It may have gone with its device.
            netlink.change(Message::DelQueueDiscipline(qdisc(device)), 0).ok();
            self.disown(device);
        }
        Ok(())
    }

    /// The devices whose qdisc we made.
    pub fn marked(&self) -> impl Iterator<Item = u32> {
        self.run_dir
            .iter()
            .flat_map(|folder| crate::host::folder::names(folder))
            .filter_map(|name| name.strip_prefix(MARKER)?.parse().ok())
    }

    /// Leaves a qdisc to the filters that others have added to it.
    pub fn disown(&self, device: u32) {
        self.marker(device).map(fs::remove_file);
    }

    fn marker(&self, device: u32) -> Option<PathBuf> {
        Some(self.run_dir.as_ref()?.join(format!("{MARKER}{device}")))
    }

    fn ensure_qdisc(&self, netlink: &Netlink, device: u32, egress: bool) -> Result<()> {
        match qdiscs(netlink, device)?.iter().find(|qdisc| qdisc.header.parent == TcHandle::CLSACT)
        {
            Some(qdisc) if egress && kind_of(qdisc) != "clsact" => {
                bail!(
                    "its `ingress` qdisc leaves no room for a filter on egress: replace that with `clsact`"
                )
            }
            Some(_) => Ok(()),
            None => {
                self.marker(device)
                    .map(|marker| fs::write(marker, ""))
                    .transpose()
                    .context("cannot write to the run directory")?;
                let added = netlink
                    .change(Message::NewQueueDiscipline(qdisc(device)), NLM_F_CREATE | NLM_F_EXCL);
                added.context("cannot add a clsact qdisc (it needs the module sch_ingress)")
            }
        }
    }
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
