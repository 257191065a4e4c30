//! The `fq` qdiscs that hold delayed packets, and the IFB that gives ingress one.
//!
//! Before a device's qdisc is replaced, a record says what it was. Whoever finds that record can put
//! it back, also after a crash.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::errno::Errno;
use rtnetlink::{
    LinkUnspec,
    packet_core::{NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE},
    packet_route::{
        RouteNetlinkMessage as Message,
        link::{InfoKind, LinkAttribute, LinkInfo},
        tc::{TcHandle, TcMessage},
    },
};
use shaper_engine::report::{
    attachment::{Attachment, Queue},
    stats::QueueStats,
};

use super::{queue_size::Size, site::instance};
use crate::{
    attach::records::{Kind, Records},
    host,
    host::netlink::{Device, Netlink, TcObject, tc_message},
};

/// No policy applies to devices whose names start like this.
pub const IFB_PREFIX: &str = "shaper-ifb";

pub struct Queues {
    /// The devices that have our qdisc, each with its earlier one.
    pub records: Records,
    pub handle: TcHandle,
    ifb_name: String,
    sizes: BTreeMap<u32, Size>,
}

/// Somebody has set it up on the way out. The kernel's own have no handle.
fn is_configured(qdisc: &TcObject) -> bool {
    qdisc.header.parent != TcHandle::CLSACT && qdisc.header.handle != TcHandle::UNSPEC
}

fn configured(netlink: &Netlink, device: u32) -> io::Result<Vec<&TcObject>> {
    Ok(netlink.qdiscs(device)?.iter().filter(|it| is_configured(it)).collect())
}

/// The kind of a qdisc on a device's way out that is neither the kernel's default nor `ours`.
pub fn of_another(
    netlink: &Netlink,
    device: u32,
    ours: Option<TcHandle>,
) -> io::Result<Option<String>> {
    let qdiscs = netlink.current_qdiscs()?.remove(&device).unwrap_or_default();
    let is_ours = |it: &TcObject| {
        ours.is_some_and(|ours| it.header.handle == ours || it.header.parent.major == ours.major)
    };
    Ok(qdiscs.into_iter().find(|it| is_configured(it) && !is_ours(it)).map(|it| it.kind))
}

/// What the root qdisc of each queue has dropped, and what it holds.
pub fn stats(attachments: &[Attachment]) -> io::Result<Vec<QueueStats>> {
    let queues = attachments.iter().flat_map(|it| &it.queues);
    let queues = BTreeMap::from_iter(queues.map(|queue| (queue.index, queue)));
    let Some(netlink) = (!queues.is_empty()).then(Netlink::open).transpose()? else {
        return Ok(Vec::new());
    };
    let stats = queues.into_values().map(|Queue { direction, device, index }| {
        let root = netlink.qdiscs(*index)?.iter().find(|it| it.header.parent == TcHandle::ROOT);
        let stats = root.and_then(|root| root.stats.as_ref());
        let (dropped, waiting) = stats.map_or((0, 0), |it| (it.drops.into(), it.qlen.into()));
        Ok(QueueStats { device: device.clone(), direction: *direction, dropped, waiting })
    });
    stats.collect()
}

impl Queues {
    pub fn open(run_dir: Option<&Path>) -> Result<Self> {
        let instance = instance(run_dir);
        Ok(Self {
            records: Records::open(run_dir, Kind::Qdisc),
            handle: TcHandle { major: 0x5000 | instance >> 4, minor: 0 },
            ifb_name: format!("{IFB_PREFIX}{instance:04x}"),
            sizes: BTreeMap::new(),
        })
    }

    /// Makes sure of the IFB, which serves all interfaces: it hands each packet back where it came in.
    pub fn ifb(&mut self, netlink: &Netlink, size: Size) -> Result<Device> {
        if netlink.device_named(&self.ifb_name)?.is_none() {
            let mut link = LinkUnspec::new_with_name(&self.ifb_name).build();
            link.attributes.extend([
                LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Ifb)]),
                // Each has its own lock and tasklet, and the kernel keeps a flow in one of them.
                LinkAttribute::NumTxQueues(host::online_cpus()?),
            ]);
            netlink
                .change(Message::NewLink(link), NLM_F_CREATE | NLM_F_EXCL)
                .context("cannot make an IFB (it needs the module ifb)")?;
        }
        let ifb = netlink.device_named(&self.ifb_name)?.context("the IFB has gone")?;
        // Before it is up, when each new qdisc would have to stop all of its queues.
        self.install(netlink, &ifb, size, true)?;
        if !ifb.is_up {
            let up = LinkUnspec::new_with_index(ifb.index).up().build();
            netlink.change(Message::SetLink(up), 0).context("cannot set the IFB up")?;
        }
        Ok(ifb)
    }

    /// Gives each queue that the device uses an `fq`: at the root, or else beneath an `mq`.
    pub fn install(
        &mut self,
        netlink: &Netlink,
        device: &Device,
        size: Size,
        may_replace: bool,
    ) -> Result<()> {
        let found = configured(netlink, device.index)?;
        let old_size = self.sizes.get(&device.index).copied();
        let size = old_size.map_or(size, |old| size.at_least(old));
        let root = found.iter().find(|qdisc| qdisc.header.handle == self.handle);
        if root.is_none() {
            self.make_way(netlink, device, &found, may_replace)?;
        }
        let is_sized = root.is_some() && old_size == Some(size);
        if root.is_some_and(|root| root.kind == "mq") {
            self.fill_mq(netlink, netlink.qdiscs(device.index)?, size, is_sized)?;
        } else if netlink.uses_several_queues(device) {
            if let Some(fq) = root {
                netlink.change(Message::DelQueueDiscipline(fq.address()), 0)?;
            }
            replace(netlink, tc_message(device.index, TcHandle::ROOT, self.handle, "mq"))?;
            let qdiscs = netlink.current_qdiscs()?.remove(&device.index).unwrap_or_default();
            self.fill_mq(netlink, &qdiscs, size, false)?;
        } else if !is_sized {
            set_fq(netlink, tc_message(device.index, TcHandle::ROOT, self.handle, "fq"), size)?;
        }
        self.sizes.insert(device.index, size);
        Ok(())
    }

    /// Beneath an `mq`, the kernel lists a qdisc of its own only for a queue that is in use.
    fn fill_mq(
        &self,
        netlink: &Netlink,
        qdiscs: &[TcObject],
        size: Size,
        is_sized: bool,
    ) -> Result<()> {
        let is_done =
            |it: &TcObject| is_sized && it.kind == "fq" && it.header.handle != TcHandle::UNSPEC;
        let children = qdiscs.iter().filter(|it| it.header.parent.major == self.handle.major);
        children.filter(|it| !is_done(it)).try_for_each(|TcObject { header, .. }| {
            let fq = tc_message(header.index as u32, header.parent, TcHandle::UNSPEC, "fq");
            set_fq(netlink, fq, size)
        })
    }

    fn make_way(
        &mut self,
        netlink: &Netlink,
        device: &Device,
        found: &[&TcObject],
        may_replace: bool,
    ) -> Result<()> {
        let Some(first @ TcObject { kind, header, .. }) = found.first() else {
            // Our qdisc may have been deleted, and then the record of an earlier one still holds.
            return match self.records.get(device.index) {
                Some(_) => Ok(()),
                None => self.records.insert(device.index, Vec::new()),
            };
        };
        if self.sizes.contains_key(&device.index) {
            bail!(
                "somebody has replaced its fq with `{kind}`, so packets are limited but not delayed; delete that qdisc"
            );
        }
        ensure!(
            may_replace,
            "somebody has configured its qdisc, `{kind}`; allow replacing it with `replace_qdisc`"
        );
        let is_plain = found.len() == 1
            && header.parent == TcHandle::ROOT
            && !["htb", "hfsc", "drr", "qfq", "cbq"].contains(&kind.as_str())
            && netlink.filters(device.index, header.handle)?.is_empty();
        ensure!(
            is_plain,
            "its `{kind}` qdisc has classes or filters that could not be put back; delete it first"
        );
        self.records.insert(device.index, first.to_bytes())
    }

    /// Gives every other device its earlier qdisc back.
    pub fn keep_only(&mut self, netlink: &Netlink, is_kept: impl Fn(u32) -> bool) -> Result<()> {
        let changed = self.records.devices().into_iter().chain(self.sizes.keys().copied());
        let unused = BTreeSet::from_iter(changed.filter(|device| !is_kept(*device)));
        if unused.is_empty() {
            return Ok(());
        }
        let ifb = netlink.device_named(&self.ifb_name)?.map(|ifb| ifb.index);
        for device in unused {
            let undone = if ifb == Some(device) {
                delete(netlink, device)
            } else {
                self.put_back(netlink, device)
            };
            undone.or_else(|error| if netlink.is_gone(device) { Ok(()) } else { Err(error) })?;
            self.sizes.remove(&device);
            self.records.remove(device)?;
        }
        Ok(())
    }

    pub fn remove_all(&mut self, netlink: &Netlink) -> Result<()> {
        self.keep_only(netlink, |_| false)?;
        // A crash may have come between the IFB and its record.
        let ifb = netlink.device_named(&self.ifb_name)?;
        Ok(ifb.into_iter().try_for_each(|ifb| delete(netlink, ifb.index))?)
    }

    fn put_back(&self, netlink: &Netlink, device: u32) -> io::Result<()> {
        let found = configured(netlink, device)?;
        let Some(ours) = found.iter().find(|it| it.header.handle == self.handle) else {
            return Ok(());
        };
        netlink.change(Message::DelQueueDiscipline(ours.address()), 0)?;
        let added = TcObject::from_bytes(self.records.get(device).unwrap_or_default())
            .and_then(|earlier| earlier.map_or(Ok(()), |it| replace(netlink, it.replica())));
        if let Err(error) = added
            && !netlink.is_gone(device)
        {
            tracing::error!("cannot give interface {device} its qdisc back: {error}");
        }
        Ok(())
    }
}

fn set_fq(netlink: &Netlink, mut fq: TcMessage, size: Size) -> Result<()> {
    fq.attributes.push(size.options());
    replace(netlink, fq).map_err(|error| match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::ENOENT) => anyhow!(host::NO_FQ),
        _ => error.into(),
    })
}

fn replace(netlink: &Netlink, qdisc: TcMessage) -> io::Result<()> {
    netlink.change(Message::NewQueueDiscipline(qdisc), NLM_F_CREATE | NLM_F_REPLACE)
}

fn delete(netlink: &Netlink, device: u32) -> io::Result<()> {
    netlink.change(Message::DelLink(LinkUnspec::new_with_index(device).build()), 0)
}
