//! Puts programs on hooks and takes them off, whichever daemon put them there.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    os::fd::{AsFd, BorrowedFd},
    path::{Path, PathBuf},
    time::Instant,
};

use anyhow::{Context, Result, anyhow, ensure};
use nix::errno::Errno;
use shaper_engine::report::attachment::Point;

use super::{
    clsact::{Clsact, Place},
    link,
    link::Link,
    neighbours,
    neighbours::Neighbours,
    offloads::LostOffloads,
    records,
    site::Site,
};
use crate::{
    bpf::{pins::Pins, programs::Programs, sys},
    host,
    host::{
        driver,
        folder::{names, restore},
        netlink::{Device, Netlink},
    },
};

/// To add or remove a TCX link, the kernel waits for an RCU grace period of some 20 ms. It holds the
/// RTNL lock meanwhile, so threads cannot share the wait. A filter needs no wait, and hooks beyond
/// this many get one where it would run first all the same.
const MOST_LINKS: usize = 32;

const STANDARD_MTU: u32 = 1500;

/// Which of our programs a hook runs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Limiter,
    /// It only follows TCP connections and lowers their windows. There is none for XDP.
    Follower,
    /// It forwards to the other port of a bridge. There is none for TC.
    Bypass,
}

pub struct Hooks {
    pub neighbours: Neighbours,
    /// Held as well as pinned, so that they outlast their pins.
    links: BTreeMap<Site, Link>,
    filters: BTreeSet<Site>,
    /// Those that this daemon has given.
    roles: BTreeMap<Site, Role>,
    folder: Option<PathBuf>,
    clsact: Clsact,
    lost_offloads: LostOffloads,
    has_tcx: bool,
}

impl Hooks {
    /// Finds what earlier daemons have left attached.
    pub fn find(run_dir: Option<&Path>, pins: Option<&Pins>, netlink: &Netlink) -> Result<Self> {
        host::allow_many_files()?;
        let (clsact, folder) = (Clsact::open(run_dir), pins.map(Pins::links));
        let mut filters = BTreeSet::new();
        for device in netlink.devices()? {
            filters.extend(clsact.find(netlink, device.index)?);
        }
        let links = folder.as_deref().map(pinned_links).transpose()?.unwrap_or_default();
        Ok(Self {
            neighbours: Neighbours::default(),
            links,
            filters,
            roles: BTreeMap::new(),
            folder,
            clsact,
            lost_offloads: LostOffloads::open(run_dir),
            has_tcx: link::has_tcx(),
        })
    }

    pub fn sites(&self) -> BTreeSet<Site> {
        self.links.keys().chain(&self.filters).copied().collect()
    }

    pub fn has(&self, site: Site) -> bool {
        self.links.contains_key(&site) || self.filters.contains(&site)
    }

    /// What an earlier daemon has left counts as a limiter.
    pub fn role(&self, site: Site) -> Role {
        self.roles.get(&site).copied().unwrap_or(Role::Limiter)
    }

    /// `None` unless the site has a link.
    pub fn program_id(&self, site: Site) -> io::Result<Option<u32>> {
        self.links.get(&site).map(Link::program_id).transpose()
    }

    pub fn divert(
        &mut self,
        programs: &mut Programs,
        netlink: &Netlink,
        device: u32,
        ifb: u32,
    ) -> Result<()> {
        let site = (device, Point::Divert);
        self.clsact.attach(netlink, site, programs.divert()?.fd()?.as_fd(), Place::Last { ifb })?;
        self.filters.insert(site);
        Ok(())
    }

    /// Makes sure that this daemon's program runs at the hook, with no moment in between where an
    /// earlier one has gone. At TC it goes ahead of all others that it can.
    pub fn attach(
        &mut self,
        programs: &mut Programs,
        netlink: &Netlink,
        device: &Device,
        point: Point,
        role: Role,
    ) -> Result<()> {
        let site = (device.index, point);
        if point.is_xdp() {
            self.attach_xdp(programs, netlink, device, point, role)?;
        } else {
            self.roles.remove(&site);
            self.attach_tc(programs, netlink, device, point, role)?;
        }
        self.roles.insert(site, role);
        Ok(())
    }

    fn attach_tc(
        &mut self,
        programs: &mut Programs,
        netlink: &Netlink,
        device: &Device,
        point: Point,
        role: Role,
    ) -> Result<()> {
        let site = (device.index, point);
        let overtakes = self.has(site)
            && self.stranger_ahead(netlink, site)?.is_some()
            && self.neighbours.may_overtake(site, Instant::now());
        let program = tc_program(programs, device, point, role)?;
        if !overtakes && self.update_link(site, program)? {
            return self.remove_filter(netlink, site);
        }
        if self.prefers_filter(netlink, site)? {
            let place = if overtakes { Place::First } else { Place::Same };
            match self.clsact.attach(netlink, site, program, place) {
                Ok(()) => {
                    self.filters.insert(site);
                    return self.remove_link(netlink, site);
                }
                // A link needs no modules.
                Err(_) if self.has_tcx => {}
                Err(error) => return Err(error),
            }
        }
        let link = match Link::create(program, site) {
            // A hook takes each program once, and the link that has to move holds this one.
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                programs.unload()?;
                Link::create(tc_program(programs, device, point, role)?, site)?
            }
            link => link?,
        };
        self.keep_link(site, link)?;
        self.remove_filter(netlink, site)
    }

    /// Gives native XDP a program that does nothing, at those of `sites` whose drivers take it, and
    /// lists those. Many cards lose what is redirected to them once their own program has gone, so
    /// this comes before any is detached.
    pub fn make_idle(&mut self, sites: &BTreeSet<Site>) -> Result<BTreeSet<Site>> {
        let mut idle = BTreeSet::from_iter(sites.iter().copied().filter(|it| it.1 == Point::Xdp));
        if !idle.is_empty() {
            let program = sys::load_idle_xdp()?;
            idle.retain(|site| self.update_link(*site, program.as_fd()).unwrap_or(false));
        }
        Ok(idle)
    }

    /// Names another's program that runs ahead of ours at a TC hook, and may keep packets from it.
    pub fn stranger_ahead(&mut self, netlink: &Netlink, site: Site) -> io::Result<Option<String>> {
        let (device, point) = site;
        let hook = if point == Point::Divert { (device, Point::TcIngress) } else { site };
        let ours = self.program_id(hook)?;
        let programs = if self.has_tcx { self.neighbours.look(site)? } else { Vec::new() };
        for id in programs {
            if Some(id) != ours {
                if let stranger @ Some(_) = neighbours::stranger(id) {
                    return Ok(stranger);
                }
            } else if hook == site {
                return Ok(None);
            }
        }
        self.clsact.stranger_ahead(netlink, site)
    }

    pub fn detach(&mut self, netlink: &Netlink, site: Site) -> Result<()> {
        self.neighbours.forget(site);
        self.roles.remove(&site);
        self.remove_link(netlink, site)?;
        self.remove_filter(netlink, site)
    }

    pub fn detach_all(&mut self, netlink: &Netlink) -> Result<()> {
        let sites = self.sites();
        self.make_idle(&sites)?;
        sites.into_iter().try_for_each(|site| self.detach(netlink, site))?;
        self.clsact.release_qdiscs(netlink)
    }

    /// Puts back the pins and records that have vanished, and tells whether any had.
    pub fn restore_files(&self) -> Result<bool> {
        let links = self.links.iter().map(|(site, link)| (pin_name(*site), link));
        let records = self.clsact.records.restore()? | self.lost_offloads.records.restore()?;
        Ok(records | restore(self.folder.as_deref(), links, pin)?)
    }

    fn prefers_filter(&self, netlink: &Netlink, site @ (device, _): Site) -> io::Result<bool> {
        if !self.has_tcx {
            return Ok(true);
        }
        let is_one_of_many =
            self.links.len() >= MOST_LINKS && self.clsact.is_free(netlink, device)?;
        // Only a link gets ahead of a TCX program, and of any filter.
        Ok((is_one_of_many || self.filters.contains(&site))
            && link::tcx_programs(site)?.is_empty()
            && self.clsact.stranger_ahead(netlink, site)?.is_none())
    }

    fn attach_xdp(
        &mut self,
        programs: &mut Programs,
        netlink: &Netlink,
        device: &Device,
        point: Point,
        role: Role,
    ) -> Result<()> {
        ensure!(device.is_ethernet(), "its frames have no Ethernet header");
        let program = if role == Role::Bypass { programs.bypass()? } else { programs.xdp()? };
        let (site, program) = ((device.index, point), program.fd()?.as_fd());
        let refusal = |error| xdp_refusal(error, device);
        if self.update_link(site, program).map_err(refusal)? {
            return Ok(());
        }
        // A device has room for only one of the two kinds of XDP.
        let rival = if point == Point::Xdp { Point::XdpGeneric } else { Point::Xdp };
        self.remove_link(netlink, (device.index, rival))?;
        let wanted = driver::requested_offloads(device.index).unwrap_or_default();
        self.keep_link(site, Link::create(program, site).map_err(refusal)?)?;
        self.lost_offloads.note(device.index, wanted)
    }

    /// `false` if there is no link, or if it has lost its device.
    fn update_link(&self, site: Site, program: BorrowedFd) -> io::Result<bool> {
        self.links.get(&site).map_or(Ok(false), |link| link.update(program))
    }

    /// It takes the place of any that the site has.
    fn keep_link(&mut self, site: Site, link: Link) -> Result<()> {
        // With its folder gone, the link is pinned when the files are restored.
        let has_folder = self.folder.as_ref().is_some_and(|folder| folder.exists());
        if let Some(path) = self.pin_path(site).filter(|_| has_folder) {
            records::remove(&path)?;
            pin(&path, &link)?;
        }
        Ok(self.links.insert(site, link).map_or(Ok(()), Link::detach)?)
    }

    fn remove_link(&mut self, netlink: &Netlink, site @ (device, point): Site) -> Result<()> {
        let Some(link) = self.links.remove(&site) else { return Ok(()) };
        link.detach().with_context(|| format!("cannot detach {}", pin_name(site)))?;
        if point.is_xdp() {
            self.lost_offloads.give_back(netlink, device)?;
        }
        self.pin_path(site).map_or(Ok(()), |path| records::remove(&path))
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

fn tc_program<'a>(
    programs: &'a mut Programs,
    device: &Device,
    point: Point,
    role: Role,
) -> Result<BorrowedFd<'a>> {
    let is_bare = !device.is_ethernet();
    let program = match role {
        Role::Limiter | Role::Bypass => programs.tc(point.direction(), is_bare)?,
        Role::Follower => programs.follower(point.direction(), is_bare)?,
    };
    Ok(program.fd()?.as_fd())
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
        Some(Errno::EOPNOTSUPP) if device.mtu > STANDARD_MTU => {
            anyhow!("its driver has no XDP, or none with MTU {}", device.mtu)
        }
        Some(Errno::EOPNOTSUPP) => anyhow!("its driver has no XDP"),
        Some(errno) => anyhow!(
            "its driver refuses XDP as it is set up, with MTU {}: {}",
            device.mtu,
            errno.desc()
        ),
        None => error.into(),
    }
}
