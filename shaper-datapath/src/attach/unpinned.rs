//! Pins what a running daemon of the first release holds, under the names that it would have used.
//! That release's systemd unit left it with no BPF file system, and so with no way to hand over.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::maps::{Array, ArrayOfMaps, Map, MapData, MapError};
use shaper_engine::report::attachment::{Attachment, Point};

use super::link::Link;
use crate::host::folder::names;

/// Where the secret lies in the header of a compiled policy of layout 1, in words.
const SECRET: std::ops::Range<usize> = 38..50;

/// The lines of one descriptor in `/proc/PID/fdinfo`.
type Descriptor = HashMap<String, String>;

/// Pins maps and links below `root`. Gives all that lies in their folders, and the folders.
pub fn pin_all(pid: u32, attachments: &[Attachment], root: &Path) -> Result<Vec<PathBuf>> {
    let descriptors = descriptors(pid);
    let [unfinished, maps, links] = ["unfinished", "v1", "links"].map(|name| root.join(name));
    // The next daemon must find all the maps or none, and no link without them.
    if !maps.exists() {
        fs::remove_dir_all(&unfinished).ok();
        fs::create_dir(&unfinished)?;
        pin_maps(&descriptors, &unfinished)
            .inspect_err(|_| drop(fs::remove_dir_all(&unfinished)))?;
        fs::rename(&unfinished, &maps)?;
    }
    fs::create_dir_all(&links)?;
    pin_links(&descriptors, attachments, &links)?;
    let with_contents = |folder: PathBuf| {
        Vec::from_iter(names(&folder).map(|name| folder.join(name)).chain([folder.clone()]))
    };
    Ok([maps, links].map(with_contents).concat())
}

fn descriptors(pid: u32) -> Vec<Descriptor> {
    let folder = PathBuf::from(format!("/proc/{pid}/fdinfo"));
    // The socket of a client may close meanwhile.
    let texts = names(&folder).filter_map(|name| fs::read_to_string(folder.join(name)).ok());
    let parse = |text: String| {
        let pairs = text.lines().filter_map(|line| line.split_once(':'));
        pairs.map(|(key, value)| (key.into(), value.trim().into())).collect()
    };
    texts.map(parse).collect()
}

fn pin_maps(descriptors: &[Descriptor], folder: &Path) -> Result<()> {
    let mut ids = HashMap::new();
    for id in descriptors.iter().filter_map(|it| it.get("map_id")?.parse().ok()) {
        ids.insert(MapData::from_id(id)?.info()?.name().to_vec(), id);
    }
    let map = |name: &str| {
        let id = ids.get(name.as_bytes()).with_context(|| format!("it has no map {name}"))?;
        anyhow::Ok(MapData::from_id(*id)?)
    };
    for name in ["GENERATION", "IMAGES", "ACCOUNTS", "QUOTAS", "INTERFACES"] {
        map(name)?.pin(folder.join(name.to_lowercase()))?;
    }
    let flows = map("FLOWS")?;
    flows.pin(folder.join(format!("flows-{}", flows.info()?.max_entries())))?;
    for (name, prefix) in [("IMAGES", "images"), ("ACCOUNTS", "accounts"), ("QUOTAS", "shelves")] {
        let outer = ArrayOfMaps::<_, MapData>::try_from(Map::ArrayOfMaps(map(name)?))?;
        for index in 0..outer.len() {
            match outer.get(&index, 0) {
                Err(MapError::KeyNotFound) => {}
                inner => inner?.pin(folder.join(format!("{prefix}-{index}")))?,
            }
        }
    }

    // Only a daemon with pins keeps the secret in a map. The policy in force has it too.
    let generation: u64 = Array::try_from(Map::Array(map("GENERATION")?))?.get(&0, 0)?;
    let page = MapData::from_pin(folder.join(format!("images-{}", generation % 2)))?;
    let header: [u64; 64] = Array::try_from(Map::Array(page))?.get(&0, 0)?;
    let mut secret = Array::<_, [u64; 12]>::create(1, 0)?;
    secret.set(0, <[u64; 12]>::try_from(&header[SECRET])?, 0)?;
    Ok(secret.pin(folder.join("secret"))?)
}

fn pin_links(descriptors: &[Descriptor], attachments: &[Attachment], folder: &Path) -> Result<()> {
    for link in descriptors.iter().filter(|it| it.contains_key("link_id")) {
        let device: u32 = link.get("ifindex").context("it has a link to no device")?.parse()?;
        // The kernel shows 0 once the device has gone.
        let Some(attachment) = attachments.iter().find(|it| it.index == device) else { continue };
        let is_ours = |point: &&Point| match (point, link.get("attach_type")) {
            (Point::TcIngress, Some(kind)) => kind.contains("ingress"),
            (Point::TcEgress, Some(kind)) => kind.contains("egress"),
            _ => point.is_xdp() && link["link_type"] == "xdp",
        };
        let point = attachment.attached.iter().find(is_ours).context("it has an unknown link")?;
        let pin = folder.join(format!("{device}-{}", point.name()));
        if !pin.exists() {
            Link::from_id(link["link_id"].parse()?)?.pin(&pin)?;
        }
    }
    Ok(())
}
