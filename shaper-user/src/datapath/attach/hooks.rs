//! Puts programs on hooks and takes them off, whichever daemon put them there.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use aya::programs::{
    LinkOrder, ProgramError, TcAttachType, XdpError, XdpMode,
    links::{FdLink, PinnedLink},
    tc::TcAttachOptions,
};
use nix::errno::Errno;
use serde::{Deserialize, Serialize};

use super::clsact::Clsact;
use crate::{
    datapath::bpf::{pins::Pins, programs::Programs, sys},
    host::{
        self,
        folder::names,
        netlink::{Device, Netlink},
    },
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Point {
    Xdp,
    XdpGeneric,
    TcIngress,
    TcEgress,
    /// The last filter on ingress, which hands delayed packets to the IFB.
    Divert,
}

impl Point {
    const ALL: [Self; 5] =
        [Self::Xdp, Self::XdpGeneric, Self::TcIngress, Self::TcEgress, Self::Divert];

    pub fn name(self) -> &'static str {
        match self {
            Self::Xdp => "xdp",
            Self::XdpGeneric => "xdp-generic",
            Self::TcIngress => "tc-ingress",
            Self::TcEgress => "tc-egress",
            Self::Divert => "divert",
        }
    }

    fn xdp_mode(self) -> Option<XdpMode> {
        match self {
            Self::Xdp => Some(XdpMode::Driver),
            Self::XdpGeneric => Some(XdpMode::Skb),
            Self::TcIngress | Self::TcEgress | Self::Divert => None,
        }
    }
}

/// A hook of one device, by the device's index.
pub type Site = (u32, Point);

pub struct Hooks {
    pub attached: BTreeSet<Site>,
    /// Links that have no pin, and so last only while they are held here.
    held: BTreeMap<Site, FdLink>,
    folder: Option<PathBuf>,
    clsact: Clsact,
    has_tcx: bool,
}

impl Hooks {
    /// Finds what earlier daemons have left attached.
    pub fn find(run_dir: Option<&Path>, pins: Option<&Pins>, netlink: &Netlink) -> Result<Self> {
        let (clsact, has_tcx) = (Clsact::new(run_dir), host::kernel_is_at_least(6, 6));
        let folder = pins.map(Pins::links);
        let sites = folder.iter().flat_map(|folder| names(folder)).filter_map(|name| {
            let (device, point) = name.split_once('-')?;
            Some((device.parse().ok()?, Point::ALL.into_iter().find(|it| it.name() == point)?))
        });
        let mut hooks =
            Self { attached: sites.collect(), held: BTreeMap::new(), folder, clsact, has_tcx };
        for site in netlink
            .devices()?
            .iter()
            .flat_map(|device| Point::ALL.map(|point| (device.index, point)))
        {
            if hooks.is_filter(site.1) && hooks.clsact.is_attached(netlink, site)? {
                hooks.attached.insert(site);
            }
        }
        Ok(hooks)
    }

    pub fn divert(
        &mut self,
        programs: &mut Programs,
        netlink: &Netlink,
        device: u32,
        ifb: u32,
    ) -> Result<()> {
        self.clsact.attach(
            netlink,
            (device, Point::Divert),
            programs.divert()?.fd()?.as_fd(),
            Some(ifb),
        )?;
        self.attached.insert((device, Point::Divert));
        Ok(())
    }

    /// Makes sure that this daemon's program runs at the hook, with no moment in between where an
    /// earlier one has gone or both run.
    pub fn attach(
        &mut self,
        programs: &mut Programs,
        netlink: &Netlink,
        device: &Device,
        point: Point,
    ) -> Result<()> {
        let site = (device.index, point);
        if self.is_filter(point) {
            let program = programs.tc(point == Point::TcEgress, device.bare)?.fd()?;
            self.clsact.attach(netlink, site, program.as_fd(), None)?;
        } else if !self.swap(programs, device, point)? {
            self.detach(netlink, site)?;
            let link = self.link(programs, netlink, device, point)?;
            match self.pin(site) {
                Some(pin) => drop(link.pin(pin)?),
                None => drop(self.held.insert(site, link)),
            }
        }
        self.attached.insert(site);
        Ok(())
    }

    pub fn detach(&mut self, netlink: &Netlink, site: Site) -> Result<()> {
        if self.is_filter(site.1) {
            self.clsact.detach(netlink, site)?;
        } else if let Some(pin) = self.pin(site).filter(|pin| pin.exists()) {
            sys::detach_pinned_link(&pin)
                .with_context(|| format!("cannot detach {}", pin.display()))?;
            fs::remove_file(pin)?;
        }
        self.held.remove(&site);
        self.attached.remove(&site);
        Ok(())
    }

    pub fn detach_all(&mut self, netlink: &Netlink) -> Result<()> {
        self.attached.clone().into_iter().try_for_each(|site| self.detach(netlink, site))?;
        for device in Vec::from_iter(self.clsact.marked()) {
            self.clsact.detach(netlink, (device, Point::Divert))?;
            self.clsact.disown(device);
        }
        Ok(())
    }

    fn is_filter(&self, point: Point) -> bool {
        point == Point::Divert || (point.xdp_mode().is_none() && !self.has_tcx)
    }

    fn pin(&self, (device, point): Site) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(format!("{device}-{}", point.name())))
    }

    /// Gives an existing link our program. `false` if there is none, or its device has gone.
    fn swap(&mut self, programs: &mut Programs, device: &Device, point: Point) -> Result<bool> {
        let site = (device.index, point);
        let pinned =
            self.pin(site).filter(|pin| pin.exists()).map(PinnedLink::from_pin).transpose()?;
        let Some(link) = pinned.map(FdLink::from).or_else(|| self.held.remove(&site)) else {
            return Ok(false);
        };
        let swapped = if point.xdp_mode().is_some() {
            let program = programs.xdp()?;
            program
                .attach_to_link(link.try_into()?)
                .and_then(|id| program.take_link(id))
                .map(FdLink::try_from)
        } else {
            let program = programs.tc(point == Point::TcEgress, device.bare)?;
            program
                .attach_to_link(link.try_into()?)
                .and_then(|id| program.take_link(id))
                .map(FdLink::try_from)
        };
        match swapped {
            Err(error) if errno(&error) == Some(Errno::ENOLINK) => return Ok(false),
            swapped if self.folder.is_some() => drop(swapped??),
            swapped => drop(self.held.insert(site, swapped??)),
        }
        Ok(true)
    }

    fn link(
        &mut self,
        programs: &mut Programs,
        netlink: &Netlink,
        device: &Device,
        point: Point,
    ) -> Result<FdLink> {
        let Some(mode) = point.xdp_mode() else {
            let egress = point == Point::TcEgress;
            let program = programs.tc(egress, device.bare)?;
            let direction = if egress { TcAttachType::Egress } else { TcAttachType::Ingress };
            let id = program.attach_with_options(
                &device.name,
                direction,
                TcAttachOptions::TcxOrder(LinkOrder::first()),
            )?;
            return Ok(program.take_link(id)?.try_into()?);
        };
        ensure!(!device.bare, "its frames have no Ethernet header");
        let program = programs.xdp()?;
        // A device has room for only one of the two kinds of XDP.
        let rival = if point == Point::Xdp { Point::XdpGeneric } else { Point::Xdp };
        self.detach(netlink, (device.index, rival))?;
        let id = program.attach_to_if_index(device.index, mode).map_err(|error| {
            match errno(&error) {
                Some(Errno::EBUSY | Errno::EEXIST) => anyhow!("another program holds its XDP hook"),
                Some(Errno::EOPNOTSUPP) => anyhow!("its driver has no XDP"),
                Some(errno) => anyhow!(
                    "its driver refuses XDP as it is set up, with MTU {}: {}",
                    device.mtu,
                    errno.desc()
                ),
                None => error.into(),
            }
        })?;
        Ok(program.take_link(id)?.try_into()?)
    }
}

fn errno(error: &ProgramError) -> Option<Errno> {
    let code = match error {
        ProgramError::SyscallError(error) => io::Error::raw_os_error(&error.io_error),
        ProgramError::XdpError(XdpError::NetlinkError(error)) => error.raw_os_error(),
        _ => None,
    };
    code.map(Errno::from_raw)
}
