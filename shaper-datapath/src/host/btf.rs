//! Asks the running kernel's type information where its structs have their fields.

use std::fs;

use anyhow::{Context, Result, anyhow, bail};
use btfparse::{Error, ErrorKind, Offset, Readable, TypeInformation, TypeVariant};
use shaper_common::{bypass::DeviceOffsets, classify::KernelOffsets};

const VMLINUX: &str = "/sys/kernel/btf/vmlinux";

struct Btf(Vec<u8>);

impl Readable for Btf {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> btfparse::Result<()> {
        let bytes = self.0.get(offset as usize..).and_then(|rest| rest.get(..buffer.len()));
        buffer.copy_from_slice(bytes.ok_or_else(|| Error::new(ErrorKind::EOF, "it ends early"))?);
        Ok(())
    }
}

pub fn kernel_offsets() -> Result<KernelOffsets> {
    let offset = offsets()?;
    Ok(KernelOffsets {
        socket_cgroup: offset("sock", "sk_cgrp_data.cgroup")?,
        cgroup_level: offset("cgroup", "level")?,
        cgroup_ancestors: offset("cgroup", "ancestors")?,
        cgroup_node: offset("cgroup", "kn")?,
        node_id: offset("kernfs_node", "id")?,
    })
}

pub fn device_offsets() -> Result<DeviceOffsets> {
    let offset = offsets()?;
    Ok([
        offset("net_device", "ifindex")?,
        offset("net_device", "nd_net")?,
        offset("net", "net_cookie")?,
    ])
}

fn offsets() -> Result<impl Fn(&str, &str) -> Result<u32>> {
    let btf = Btf(fs::read(VMLINUX).with_context(|| format!("cannot read {VMLINUX}"))?);
    let types = TypeInformation::new(&btf).map_err(|it| anyhow!("{VMLINUX}: {}", it.message()))?;
    Ok(move |record: &str, field: &str| {
        // A function or a variable may have the same name.
        let mut ids = types.get().iter().filter_map(|(id, it)| match it {
            TypeVariant::Struct(it) if it.name().as_deref() == Some(record) => Some(*id),
            _ => None,
        });
        match ids.find_map(|id| types.offset_of(id, field).ok()) {
            Some((_, Offset::ByteOffset(offset))) => Ok(offset),
            _ => bail!("this kernel's `struct {record}` has no `{field}`"),
        }
    })
}
