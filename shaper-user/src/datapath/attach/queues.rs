//! The `fq` qdiscs that hold delayed packets, and the IFB that gives ingress one.
//!
//! Before a device's qdisc is replaced, a file in the run directory records what it was. Whoever
//! finds that file can put it back, also after a crash.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use nix::errno::Errno;
use rtnetlink::{
    LinkUnspec,
    packet_core::{
        DefaultNla, Emitable, NLM_F_CREATE, NLM_F_EXCL, NLM_F_REPLACE, NetlinkMessage,
        NetlinkPayload, Nla,
    },
    packet_route::{
        RouteNetlinkMessage as Message,
        link::{InfoKind, LinkAttribute, LinkInfo},
        tc::{TcAttribute, TcHandle, TcMessage, TcOption},
    },
};
use serde::{Deserialize, Serialize};
use shaper_common::abi::time::TICKS_PER_NS;

use super::clsact::{instance, kind_of, qdiscs, tc_message};
use crate::{
    host::{
        folder::names,
        netlink::{Device, Netlink},
    },
    policy::{
        Policy,
        syntax::{quantity::Unit, values::Direction},
    },
};

/// With the index of a device, the name of the file that holds its earlier qdisc.
pub const RECORD: &str = "qdisc-";

/// No policy applies to devices whose names start like this.
pub const IFB_PREFIX: &str = "shaper-ifb";
const TCA_OPTIONS: u16 = 2;

/// Where an interface's packets wait.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Queue {
    pub direction: Direction,
    pub device: String,
    pub index: u32,
}

/// What `fq` must allow so as to drop nothing that a bucket has admitted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Size {
    packets: u32,
    packets_per_flow: u32,
    horizon_us: u32,
}

impl Size {
    pub fn of(policy: &Policy) -> Self {
        const SMALLEST_PACKET: u64 = 40;
        const FULL_FLOWS_PER_RULE: u64 = 1000;
        // At a few kilobytes each, this is as much memory as a queue should ever hold.
        const MOST_PACKETS: u64 = 1 << 20;
        let (mut all, mut most, mut longest) = (10_000u64, 100, 0);
        for entry in policy.entries().filter(|entry| entry.config.delays()) {
            let pool = entry.config.extras.pool.as_ref().filter(|share| share.queues);
            let pool = pool.and_then(|share| policy.pools.get(policy.pool_index(&share.name)?));
            let own = entry.sides().flat_map(|side| entry.config.sizes(side));
            for (size, limits) in
                own.chain(pool.and_then(|pool| Some((pool.size().ok()?, pool.limits()))))
            {
                // Twice, since a change of rate can admit a second queueful behind the first.
                let packets = 2
                    * (1 + size.capacity
                        / if size.rate.unit == Unit::Bits { SMALLEST_PACKET } else { 1 });
                let flows =
                    if entry.config.scope.parts.is_empty() { 1 } else { FULL_FLOWS_PER_RULE };
                (all, most) =
                    (all.saturating_add(packets.saturating_mul(flows)), most.max(packets));
                longest = longest.max(limits.rate.capacity);
            }
        }
        let horizon_us =
            (10_000_000 + 2 * longest / TICKS_PER_NS / 1000).min(u32::MAX.into()) as u32;
        Self {
            packets: all.min(MOST_PACKETS) as u32,
            packets_per_flow: most.min(MOST_PACKETS) as u32,
            horizon_us,
        }
    }

    /// A smaller queue would drop packets that are waiting.
    fn at_least(self, other: Self) -> Self {
        Self {
            packets: self.packets.max(other.packets),
            packets_per_flow: self.packets_per_flow.max(other.packets_per_flow),
            horizon_us: self.horizon_us.max(other.horizon_us),
        }
    }

    fn options(self) -> TcAttribute {
        let (limit, flow_limit, buckets_log, orphan_mask, horizon) = (1, 2, 8, 10, 14);
        let options = [
            (limit, self.packets),
            (flow_limit, self.packets_per_flow),
            (horizon, self.horizon_us),
            // Forwarded flows are otherwise folded into 1024, and share those flows' limits.
            (orphan_mask, (1 << 20) - 1),
            (buckets_log, 12),
        ];
        TcAttribute::Options(
            options
                .map(|(kind, value)| {
                    TcOption::Other(DefaultNla::new(kind, value.to_ne_bytes().into()))
                })
                .into(),
        )
    }
}

pub struct Queues {
    run_dir: Option<PathBuf>,
    handle: TcHandle,
    ifb_name: String,
    sizes: BTreeMap<u32, Size>,
}

/// The qdiscs on a device's way out that somebody has set up. The kernel's own have no handle.
fn configured(netlink: &Netlink, device: u32) -> io::Result<Vec<TcMessage>> {
    let all = qdiscs(netlink, device)?.into_iter();
    Ok(all
        .filter(|it| it.header.parent != TcHandle::CLSACT && it.header.handle != TcHandle::UNSPEC)
        .collect())
}

/// The packets that a device's root qdisc has dropped, and those that it holds.
pub fn drops_and_backlog(netlink: &Netlink, device: u32) -> io::Result<(u64, u64)> {
    let root = qdiscs(netlink, device)?.into_iter().find(|it| it.header.parent == TcHandle::ROOT);
    let stats =
        root.into_iter().flat_map(|it| it.attributes).find_map(|attribute| match attribute {
            TcAttribute::Stats(stats) => Some((stats.drops.into(), stats.qlen.into())),
            _ => None,
        });
    Ok(stats.unwrap_or_default())
}

impl Queues {
    pub fn new(run_dir: Option<&Path>) -> Self {
        let instance = instance(run_dir);
        let handle = TcHandle { major: 0x5000 | instance >> 4, minor: 0 };
        Self {
            run_dir: run_dir.map(Into::into),
            handle,
            ifb_name: format!("{IFB_PREFIX}{instance:04x}"),
            sizes: BTreeMap::new(),
        }
    }

    /// Makes sure of the IFB, which serves all interfaces: it hands each packet back where it came in.
    pub fn ifb(&mut self, netlink: &Netlink, size: Size) -> Result<Device> {
        if self.find_ifb(netlink)?.is_none() {
            let mut link = LinkUnspec::new_with_name(&self.ifb_name).up().build();
            link.attributes.push(LinkAttribute::LinkInfo(vec![LinkInfo::Kind(InfoKind::Ifb)]));
            netlink
                .change(Message::NewLink(link), NLM_F_CREATE | NLM_F_EXCL)
                .context("cannot make an IFB (it needs the module ifb)")?;
        }
        let ifb = self.find_ifb(netlink)?.context("the IFB has gone")?;
        self.install(netlink, &ifb, size, true)?;
        Ok(ifb)
    }

    fn find_ifb(&self, netlink: &Netlink) -> io::Result<Option<Device>> {
        Ok(netlink.devices()?.into_iter().find(|device| device.name == self.ifb_name))
    }

    pub fn install(
        &mut self,
        netlink: &Netlink,
        device: &Device,
        size: Size,
        may_replace: bool,
    ) -> Result<()> {
        let found = configured(netlink, device.index)?;
        let size = self.sizes.get(&device.index).map_or(size, |old| size.at_least(*old));
        let is_ours = found.iter().any(|qdisc| qdisc.header.handle == self.handle);
        let wanted = if device.queues > 1 { device.queues } else { 1 };
        let is_whole =
            is_ours && found.iter().filter(|qdisc| kind_of(qdisc) == "fq").count() as u32 == wanted;
        if is_whole && self.sizes.get(&device.index) == Some(&size) {
            return Ok(());
        }
        if !is_ours {
            self.make_way(netlink, device, &found, may_replace)?;
        }
        let add = |qdisc: TcMessage| {
            netlink.change(Message::NewQueueDiscipline(qdisc), NLM_F_CREATE | NLM_F_REPLACE)
        };
        let add_fq = |parent, handle| {
            let mut fq = tc_message(device.index, parent, handle, "fq");
            fq.attributes.push(size.options());
            add(fq).map_err(|error| match error.raw_os_error().map(Errno::from_raw) {
                Some(Errno::ENOENT) => anyhow!(crate::host::NO_FQ),
                _ => error.into(),
            })
        };
        if device.queues <= 1 {
            add_fq(TcHandle::ROOT, self.handle)?;
        } else {
            if !is_ours {
                add(tc_message(device.index, TcHandle::ROOT, self.handle, "mq"))?;
            }
            (1..=device.queues as u16).try_for_each(|minor| {
                add_fq(TcHandle { minor, ..self.handle }, TcHandle::UNSPEC)
            })?;
        }
        self.sizes.insert(device.index, size);
        Ok(())
    }

    fn make_way(
        &self,
        netlink: &Netlink,
        device: &Device,
        found: &[TcMessage],
        may_replace: bool,
    ) -> Result<()> {
        let record = self.record(device.index);
        let Some(first) = found.first() else {
            // Our qdisc may have been deleted, and then the record of an earlier one still holds.
            let missing = record.filter(|record| !record.exists());
            return Ok(missing.into_iter().try_for_each(|record| fs::write(record, ""))?);
        };
        let kind = kind_of(first);
        if self.sizes.contains_key(&device.index) {
            bail!(
                "somebody has replaced its fq with `{kind}`, so packets are limited but not delayed; delete that qdisc"
            );
        }
        ensure!(
            may_replace,
            "somebody has configured its qdisc, `{kind}`; allow replacing it with `replace_qdisc`"
        );
        let mut filters = TcMessage::with_index(device.index as i32);
        filters.header.parent = first.header.handle;
        let is_plain = found.len() == 1
            && first.header.parent == TcHandle::ROOT
            && !["htb", "hfsc", "drr", "qfq", "cbq"].contains(&kind)
            && netlink.dump(Message::GetTrafficFilter(filters))?.is_empty();
        ensure!(
            is_plain,
            "its `{kind}` qdisc has classes or filters that could not be put back; delete it first"
        );

        let mut message =
            NetlinkMessage::from(Message::NewQueueDiscipline(replayable(first.clone())));
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.emit(&mut bytes);
        Ok(record.into_iter().try_for_each(|record| fs::write(record, &bytes))?)
    }

    fn record(&self, device: u32) -> Option<PathBuf> {
        Some(self.run_dir.as_ref()?.join(format!("{RECORD}{device}")))
    }

    /// Gives every other device its earlier qdisc back.
    pub fn keep_only(&mut self, netlink: &Netlink, is_kept: impl Fn(u32) -> bool) -> Result<()> {
        let recorded = self
            .run_dir
            .iter()
            .flat_map(|it| names(it))
            .filter_map(|it| it.strip_prefix(RECORD)?.parse().ok());
        for device in Vec::from_iter(
            recorded.chain(self.sizes.keys().copied()).filter(|device| !is_kept(*device)),
        ) {
            self.restore(netlink, device)?;
        }
        Ok(())
    }

    pub fn remove_all(&mut self, netlink: &Netlink) -> Result<()> {
        self.keep_only(netlink, |_| false)?;
        self.find_ifb(netlink)?.into_iter().try_for_each(|ifb| self.restore(netlink, ifb.index))
    }

    fn restore(&mut self, netlink: &Netlink, device: u32) -> Result<()> {
        let record = self.record(device).filter(|record| record.exists());
        let saved = record.as_ref().map(fs::read).transpose()?.filter(|bytes| !bytes.is_empty());
        if self.find_ifb(netlink)?.is_some_and(|ifb| ifb.index == device) {
            netlink.change(Message::DelLink(LinkUnspec::new_with_index(device).build()), 0)?;
        } else if let Some(ours) =
            configured(netlink, device)?.into_iter().find(|it| it.header.handle == self.handle)
        {
            netlink.change(
                Message::DelQueueDiscipline(TcMessage::from_parts(ours.header, Vec::new())),
                0,
            )?;
            let saved =
                saved.map(|bytes| NetlinkMessage::<Message>::deserialize(&bytes)).transpose()?;
            if let Some(NetlinkPayload::InnerMessage(Message::NewQueueDiscipline(qdisc))) =
                saved.map(|it| it.payload)
            {
                let added = netlink.change(
                    Message::NewQueueDiscipline(replayable(qdisc)),
                    NLM_F_CREATE | NLM_F_REPLACE,
                );
                added.unwrap_or_else(|error| {
                    tracing::error!("cannot give interface {device} its qdisc back: {error}")
                });
            }
        }
        self.sizes.remove(&device);
        Ok(record.into_iter().try_for_each(fs::remove_file)?)
    }
}

/// Turns what the kernel says of a qdisc into a request for the same.
fn replayable(mut qdisc: TcMessage) -> TcMessage {
    let is_opaque = kind_of(&qdisc) != "fq_codel";
    qdisc.header.info = 0;
    qdisc.attributes =
        Vec::from_iter(qdisc.attributes.into_iter().filter_map(|attribute| match attribute {
            // Options that the library cannot read come with their wrapping.
            TcAttribute::Options(mut options) if is_opaque => match options.pop()? {
                TcOption::Other(whole) if whole.kind() & 0xff == TCA_OPTIONS => {
                    Some(TcAttribute::Other(whole))
                }
                _ => None,
            },
            TcAttribute::Kind(_) | TcAttribute::Options(_) => Some(attribute),
            _ => None,
        }));
    qdisc
}
