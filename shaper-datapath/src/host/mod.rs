//! What the datapath needs of the process and the kernel that it runs in.

pub mod btf;
pub mod cgroups;
pub mod driver;
pub mod folder;
pub mod interrupts;
pub mod netlink;
pub mod requirements;
pub mod topology;

use std::{
    fs::{self, File},
    io,
    os::{
        fd::AsRawFd,
        unix::{fs::MetadataExt, net::UnixDatagram},
    },
    path::Path,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use caps::{CapSet, Capability};
use nix::{
    errno::Errno,
    libc,
    sched::{CloneFlags, setns, unshare},
    sys::resource::{Resource, getrlimit, setrlimit},
};

const NAMESPACES: &str = "/run/netns";
pub const NO_FQ: &str = "this kernel has no fq qdisc (module sch_fq), which `delay` needs";

pub const CAPABILITIES: [Capability; 3] =
    [Capability::CAP_BPF, Capability::CAP_NET_ADMIN, Capability::CAP_PERFMON];

pub fn boot_id() -> io::Result<String> {
    Ok(fs::read_to_string("/proc/sys/kernel/random/boot_id")?.trim().into())
}

/// What `ip netns` calls the namespace of this thread, if anything.
pub fn namespace_name() -> Option<String> {
    let inode = |path: &Path| fs::metadata(path).ok().map(|it| (it.dev(), it.ino()));
    let ours = inode(Path::new("/proc/thread-self/ns/net"))?;
    folder::names(Path::new(NAMESPACES))
        .filter(|name| inode(&Path::new(NAMESPACES).join(name)) == Some(ours))
        .min()
}

pub fn has_namespace(name: &str) -> bool {
    Path::new(NAMESPACES).join(name).exists()
}

pub fn cpus() -> Result<u32> {
    let count =
        aya::util::nr_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))?;
    Ok(count as u32)
}

/// Without those that could only be plugged in.
pub fn online_cpus() -> Result<u32> {
    let cpus =
        aya::util::online_cpus().map_err(|(path, error)| anyhow!("cannot read {path}: {error}"))?;
    Ok(cpus.len() as u32)
}

pub fn check_capabilities() -> Result<()> {
    let held = caps::read(None, CapSet::Effective)?;
    // CAP_BPF and CAP_PERFMON were carved out of CAP_SYS_ADMIN, which still includes them.
    let is_admin = held.contains(&Capability::CAP_SYS_ADMIN);
    let lacks =
        |it: &&Capability| !(held.contains(it) || (is_admin && **it != Capability::CAP_NET_ADMIN));
    let missing = Vec::from_iter(CAPABILITIES.iter().filter(lacks).map(Capability::to_string));
    ensure!(
        missing.is_empty(),
        "missing privileges: run this with sudo, or grant it {}",
        missing.join(" and ")
    );
    Ok(())
}

/// Moves this thread, and those that it starts later, into a namespace of `ip netns`.
pub fn enter_namespace(name: &str) -> Result<()> {
    let namespace = match File::open(Path::new(NAMESPACES).join(name)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            bail!("no network namespace is named `{name}`; `ip netns` lists them")
        }
        opened => opened.with_context(|| format!("cannot open namespace `{name}`"))?,
    };
    setns(namespace, CloneFlags::CLONE_NEWNET).with_context(|| {
        format!("cannot enter namespace `{name}`: run this with sudo, or grant it CAP_SYS_ADMIN")
    })
}

/// Moves this thread into a new network namespace, which goes when nothing refers to it any more.
pub fn enter_new_namespace() -> Result<File> {
    unshare(CloneFlags::CLONE_NEWNET).context(
        "cannot make a network namespace: run this with sudo, or grant it CAP_SYS_ADMIN",
    )?;
    Ok(File::open("/proc/thread-self/ns/net")?)
}

/// Says so if the kernel plainly has no `fq` qdisc. This needs no privileges and loads no module.
pub fn lack_of_fq() -> Option<&'static str> {
    let mentions =
        |path: String, word: &str| fs::read_to_string(path).map(|text| text.contains(word)).ok();
    let release = nix::sys::utsname::uname().ok()?.release().to_string_lossy().into_owned();
    let is_module =
        mentions(format!("/lib/modules/{release}/modules.dep"), "/sch_fq.ko") == Some(true);
    let is_lacking = !is_module && !mentions("/proc/kallsyms".into(), " fq_enqueue")?;
    is_lacking.then_some(NO_FQ)
}

/// A number that no other network namespace has had since boot.
pub fn namespace_cookie() -> Result<u64> {
    // Most commands start with this, so on an old kernel it is the first thing to fail.
    read_cookie().or_else(|error| {
        requirements::check().and(Err(error).context("cannot identify the network namespace"))
    })
}

fn read_cookie() -> io::Result<u64> {
    let socket = UnixDatagram::unbound()?;
    let (mut cookie, mut len) = (0u64, size_of::<u64>() as libc::socklen_t);
    let (level, option) = (libc::SOL_SOCKET, libc::SO_NETNS_COOKIE);
    // SAFETY: the option's value has the size that `len` gives.
    Errno::result(unsafe {
        libc::getsockopt(socket.as_raw_fd(), level, option, (&raw mut cookie).cast(), &mut len)
    })?;
    Ok(cookie)
}

/// Whether this namespace routes IPv4 packets between its devices.
pub fn is_router() -> bool {
    fs::read_to_string("/proc/sys/net/ipv4/ip_forward").is_ok_and(|it| it.trim() != "0")
}

/// Raises the limit on open files as far as this process may.
pub fn allow_many_files() -> io::Result<()> {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    Ok(setrlimit(Resource::RLIMIT_NOFILE, most, most)?)
}

/// Hands freed memory back: reading a large policy takes many times what keeping it does.
pub fn trim_heap() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it may be called at any time.
    unsafe {
        libc::malloc_trim(0);
    }
}
