//! Puts programs on hooks and takes them off, whichever daemon put them there.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use shaper_common::abi::side::Direction;
use shaper_engine::report::attachment::Point;

use super::{clsact::Clsact, link, link::Link, site::Site};
use crate::{
    bpf::{pins::Pins, programs::Programs},
    host,
    host::{
        folder::{names, restore},
        netlink::{Device, Netlink},
    },
};

/// To add or remove a TCX link, the kernel waits for an RCU grace period of some 20 ms. It holds the
/// RTNL lock meanwhile, so threads cannot share the wait. A filter needs no wait, and hooks beyond
/// this many get one where it would run first all the same.
const MOST_LINKS: usize = 32;

pub struct Hooks {
    /// Held as well as pinned, so that they outlast their pins.
    links: BTreeMap<Site, Link>,
    filters: BTreeSet<Site>,
    folder: Option<PathBuf>,
    clsact: Clsact,
    has_tcx: bool,
}

impl Hooks {
    /// Finds what earlier daemons have left attached.
    pub fn find(run_dir: Option<&Path>, pins: Option<&Pins>, netlink: &Netlink) -> Result<Self> {
        host::allow_many_files()?;
        let (clsact, folder) = (Clsact::open(run_dir)?, pins.map(Pins::links));
        let mut filters = BTreeSet::new();
        for device in netlink.devices()? {
            filters.extend(clsact.find(netlink, device.index)?);
        }
        let links = folder.as_deref().map(pinned_links).transpose()?.unwrap_or_default();
        Ok(Self { links, filters, folder, clsact, has_tcx: link::has_tcx() })
    }

    pub fn sites(&self) -> BTreeSet<Site> {
        self.links.keys().chain(&self.filters).copied().collect()
    }

    pub fn has(&self, site: Site) -> bool {
        self.links.contains_key(&site) || self.filters.contains(&site)
    }

    pub fn divert(
        &mut self,
        programs: &mut Programs,
        netlink: &Netlink,
        device: u32,
        ifb: u32,
    ) -> Result<()> {
        let site = (device, Point::Divert);
        self.clsact.attach(netlink, site, programs.divert()?.fd()?.as_fd(), Some(ifb))?;
        self.filters.insert(site);
        Ok(())
    }

    /// Makes sure that this daemon's program runs at the hook, with no moment in between where an
    /// earlier one has gone.
    pub fn attach(
        &mut self,
        programs: &mut Programs,
        netlink: &Netlink,
        device: &Device,
        point: Point,
    ) -> Result<()> {
        let site = (device.index, point);
        let program = if point.is_xdp() {
            ensure!(device.is_ethernet(), "its frames have no Ethernet header");
            programs.xdp()?.fd()?.as_fd()
        } else {
            let direction =
                if point == Point::TcEgress { Direction::Egress } else { Direction::Ingress };
            programs.tc(direction, !device.is_ethernet())?.fd()?.as_fd()
        };
        if !self.links.get(&site).map_or(Ok(false), |link| link.update(program))? {
            self.remove_link(site)?;
            if self.prefers_filter(netlink, site)? {
                match self.clsact.attach(netlink, site, program, None) {
                    Ok(()) => {
                        self.filters.insert(site);
                        return Ok(());
                    }
                    // A link needs no modules.
                    Err(_) if self.has_tcx => {}
                    Err(error) => return Err(error),
                }
            }
            self.add_link(program, device, point)?;
        }
        self.remove_filter(netlink, site)
    }

    pub fn detach(&mut self, netlink: &Netlink, site: Site) -> Result<()> {
        self.remove_link(site)?;
        self.remove_filter(netlink, site)
    }

    pub fn detach_all(&mut self, netlink: &Netlink) -> Result<()> {
        self.sites().into_iter().try_for_each(|site| self.detach(netlink, site))?;
        self.clsact.release_qdiscs(netlink)
    }

    /// Puts back the pins and records that have vanished, and tells whether any had.
    pub fn restore_files(&self) -> Result<bool> {
        let links = self.links.iter().map(|(site, link)| (pin_name(*site), link));
        Ok(self.clsact.records.restore()? | restore(self.folder.as_deref(), links, pin)?)
    }

    fn prefers_filter(&self, netlink: &Netlink, site @ (device, point): Site) -> io::Result<bool> {
        if point.is_xdp() || !self.has_tcx {
            return Ok(!point.is_xdp());
        }
        let is_one_of_many =
            self.links.len() >= MOST_LINKS && self.clsact.is_free(netlink, device)?;
        // Every TCX program runs ahead of the filters, and may keep packets from them.
        Ok((is_one_of_many || self.filters.contains(&site)) && !link::is_occupied(site)?)
    }

    fn add_link(&mut self, program: BorrowedFd, device: &Device, point: Point) -> Result<()> {
        let site = (device.index, point);
        let link = if point.is_xdp() {
            // A device has room for only one of the two kinds of XDP.
            let rival = if point == Point::Xdp { Point::XdpGeneric } else { Point::Xdp };
            self.remove_link((device.index, rival))?;
            Link::create(program, site).map_err(|error| xdp_refusal(error, device))?
        } else {
            Link::create(program, site)?
        };
        // With its folder gone, the link is pinned when the files are restored.
        let has_folder = self.folder.as_ref().is_some_and(|folder| folder.exists());
        self.pin_path(site).filter(|_| has_folder).map(|path| pin(&path, &link)).transpose()?;
        self.links.insert(site, link);
        Ok(())
    }

    fn remove_link(&mut self, site: Site) -> Result<()> {
        if let Some(path) = self.pin_path(site).filter(|path| path.exists()) {
            Link::from_pin(&path)
                .and_then(Link::detach)
                .with_context(|| format!("cannot detach {}", path.display()))?;
            fs::remove_file(path)?;
        }
        self.links.remove(&site);
        Ok(())
    }

    fn remove_filter(&mut self, netlink: &Netlink, site: Site) -> Result<()> {
        if self.filters.contains(&site) {
            self.clsact.detach(netlink, site)?;
            self.filters.remove(&site);
        }
        Ok(())
    }

    fn pin_path(&self, site: Site) -> Option<PathBuf> {
        Some(self.folder.as_ref()?.join(pin_name(site)))
    }
}

fn pin_name((device, point): Site) -> String {
    format!("{device}-{}", point.name())
}

fn pinned_links(folder: &Path) -> Result<BTreeMap<Site, Link>> {
    let site = |name: &str| {
        let (device, point) = name.split_once('-')?;
        Some((device.parse().ok()?, Point::ALL.into_iter().find(|it| it.name() == point)?))
    };
    let pins = names(folder).filter_map(|name| Some((site(&name)?, folder.join(name))));
    pins.map(|(site, path)| {
        Ok((
            site,
            Link::from_pin(&path).with_context(|| format!("cannot open {}", path.display()))?,
        ))
    })
    .collect()
}

fn pin(path: &Path, link: &Link) -> Result<()> {
    link.pin(path).with_context(|| format!("cannot pin {}", path.display()))
}

fn xdp_refusal(error: io::Error, device: &Device) -> anyhow::Error {
    match error.raw_os_error().map(Errno::from_raw) {
        Some(Errno::EBUSY | Errno::EEXIST) => anyhow!("another program holds its XDP hook"),
        Some(Errno::EOPNOTSUPP) => anyhow!("its driver has no XDP"),
        Some(errno) => anyhow!(
            "its driver refuses XDP as it is set up, with MTU {}: {}",
            device.mtu,
            errno.desc()
        ),
        None => error.into(),
    }
}
