//! TC programs as filters of a `clsact` qdisc, which is the only way before Linux 6.6.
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
    packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::{
        RouteNetlinkMessage as Message,
        tc::{TcAttribute, TcBpfFlags, TcFilterBpfOption, TcHandle, TcHeader, TcMessage, TcOption},
    },
};

use super::netlink::Netlink;

pub struct Clsact {
    /// There is none for a namespace that goes with the process.
    run_dir: Option<PathBuf>,
    handle: TcHandle,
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
        let minor =
            xxhash_rust::xxh3::xxh3_64(run_dir.map_or(&[], |it| it.as_os_str().as_encoded_bytes()))
                as u16;
        Self {
            run_dir: run_dir.map(Into::into),
            handle: TcHandle { major: u16::from_be_bytes(*b"sh"), minor },
        }
    }

    fn is_ours(&self, filter: &TcMessage) -> bool {
        filter.header.handle == self.handle && kind_of(filter) == "bpf"
    }

    pub fn is_attached(&self, netlink: &Netlink, device: u32, egress: bool) -> io::Result<bool> {
        Ok(filters(netlink, device, egress)?.iter().any(|filter| self.is_ours(filter)))
    }

    /// Adds our filter as early as there is room, or swaps the program of the one that is there.
    pub fn attach(
        &self,
        netlink: &Netlink,
        device: u32,
        egress: bool,
        program: BorrowedFd,
    ) -> Result<()> {
        self.ensure_qdisc(netlink, device, egress)?;
        let others = filters(netlink, device, egress)?;
        let is_free = |priority: &u16| others.iter().all(|other| priority_of(other) != *priority);
        let ours = others.iter().find(|filter| self.is_ours(filter)).map(priority_of);
        let priority = ours
            .or_else(|| (1..=u16::MAX).find(is_free))
            .context("every filter priority is taken")?;

        let mut filter = tc_message(device, parent(egress), self.handle, "bpf");
        filter.header.info = u32::from(priority) << 16 | u32::from((ETH_P_ALL as u16).to_be());
        let options = [
            TcFilterBpfOption::ProgFd(program.as_raw_fd() as u32),
            TcFilterBpfOption::ProgName("shaper".into()),
            TcFilterBpfOption::Flags(TcBpfFlags::DirectAction),
        ];
        filter.attributes.push(TcAttribute::Options(options.map(TcOption::Bpf).into()));
        let added = netlink.change(Message::NewTrafficFilter(filter), NLM_F_CREATE | NLM_F_REPLACE);
        added.context("cannot add a TC filter (it needs the module cls_bpf)")
    }

    pub fn detach(&self, netlink: &Netlink, device: u32, egress: bool) -> Result<()> {
        for filter in
            filters(netlink, device, egress)?.into_iter().filter(|filter| self.is_ours(filter))
        {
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
            .flat_map(|folder| super::pins::names(folder))
            .filter_map(|name| name.strip_prefix("clsact-")?.parse().ok())
    }

    /// Leaves a qdisc to the filters that others have added to it.
    pub fn disown(&self, device: u32) {
        self.marker(device).map(fs::remove_file);
    }

    fn marker(&self, device: u32) -> Option<PathBuf> {
        Some(self.run_dir.as_ref()?.join(format!("clsact-{device}")))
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
