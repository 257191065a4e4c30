//! Finds the host's end of a container's veth.

use std::{fs::File, io, path::Path, thread};

use nix::sched::{CloneFlags, setns};
use serde_json::Value as Json;
use shaper_datapath::host::netlink::{Device, Netlink};

use super::error::{Code, Error, OrCode};

/// The result also lists bridges and the veths of other interfaces, so the kernel is asked which of
/// its devices is the peer.
pub fn host_end(namespace: &Path, ifname: &str, result: &Json) -> Result<Device, Error> {
    let (inner, host) = (inner_end(namespace, ifname)?, Netlink::open().or_code(Code::Io)?);
    let listed = result["interfaces"].as_array().into_iter().flatten();
    let on_the_host = listed.filter(|it| it["sandbox"].as_str().is_none_or(str::is_empty));
    let names = on_the_host.filter_map(|it| it["name"].as_str());
    for name in names.filter(|name| name.len() < nix::libc::IFNAMSIZ) {
        if let Some(device) = host.device_named(name).or_code(Code::Io)?
            && (device.peer, inner.peer) == (Some(inner.index), Some(device.index))
        {
            return Ok(device);
        }
    }
    Err(Code::InvalidConfig.because(match inner.peer {
        Some(_) => format!("`prevResult` does not list the host's end of the container's {ifname}"),
        None => {
            format!("the container's {ifname} is no veth, so the host has no end of it to limit")
        }
    }))
}

fn inner_end(namespace: &Path, ifname: &str) -> Result<Device, Error> {
    let unusable = |error: io::Error| {
        let is_gone = error.kind() == io::ErrorKind::NotFound;
        let code = if is_gone { Code::UnknownContainer } else { Code::InvalidEnvironment };
        code.because(format!("cannot enter CNI_NETNS, {}: {error}", namespace.display()))
    };
    let look = || {
        let file = File::open(namespace).map_err(unusable)?;
        setns(file, CloneFlags::CLONE_NEWNET).map_err(|errno| unusable(errno.into()))?;
        let device = Netlink::open().and_then(|it| it.device_named(ifname)).or_code(Code::Io)?;
        let missing = format!("the container has no {ifname}, which CNI_IFNAME names");
        device.ok_or(missing).or_code(Code::InvalidEnvironment)
    };
    // On a thread of its own, so that the process stays in the host's namespace.
    thread::scope(|scope| scope.spawn(look).join().expect("a lookup does not panic"))
}
