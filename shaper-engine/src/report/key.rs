//! The keys of buckets and quotas, as people read and write them.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value as Json};
use shaper_common::abi::key::{Address, Field, Key};
use shaper_policy::{
    PolicyEntry,
    compile::name_id,
    diff::plain,
    model::subscribers::Origin,
    syntax::{
        meta::CgroupPath,
        problems::Problems,
        ranges::{halves, locate, net_at, point_of},
        values::{Net, Per, Proto, items},
    },
};

use crate::view::View;

/// What the packets of a bucket have in common. It is empty for a rule's only bucket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FlowKey(pub Map<String, Json>);

impl FlowKey {
    pub fn new(view: &View, entry: PolicyEntry, key: &Key) -> Self {
        let (scope, id) = (&entry.config.scope, key.get(Field::INTERFACE) as u32);
        let net = |address: Address| {
            let len = if key.is_v6() { scope.prefix6 } else { scope.prefix4 };
            Some(Net(net_at(key.get(Field::FAMILY), address, len)?).to_string().into())
        };
        let value = |part| match part {
            _ if is_far_end(view, entry, key, part) => None,
            Per::Src => net(key.src),
            Per::Dst => net(key.dst),
            Per::Sport => key.optional(Field::SPORT).map(Json::from),
            Per::Dport => key.optional(Field::DPORT).map(Json::from),
            Per::Vlan => key.optional(Field::VLAN).map(Json::from),
            Per::Proto => {
                key.optional(Field::PROTO).map(|number| Proto(number as u8).to_string().into())
            }
            Per::Vni => (key.get(Field::HAS_VNI) != 0).then(|| id.into()),
            Per::Cgroup if id == 0 => None,
            Per::Interface | Per::Cgroup => {
                Some(view.memory.names.of(id).unwrap_or_else(|| format!("#{id:08x}")).into())
            }
            Per::Flow | Per::All => None,
        };
        Self(
            scope.parts.iter().filter_map(|part| Some((part.to_string(), value(*part)?))).collect(),
        )
    }

    /// Reads a value for each part of the entry's scope, in order or each after its part's name.
    pub fn parse(text: &str, entry: PolicyEntry) -> Result<Key, Problems> {
        let parts = &entry.config.scope.parts;
        let example = Vec::from_iter(parts.iter().map(|part| format!("{part}=…"))).join(",");
        let unfit = || {
            Problems::of(match parts.len() {
                0 => format!("`{}` has one quota for all, and takes no key", entry.name),
                _ => format!("`{text}` is no key of `{}`: write {example}", entry.name),
            })
        };
        let (mut key, mut missing) = (Key::default(), parts.clone());
        let mut words = items(text).flat_map(|item| item.split('='));
        while let Some(word) = words.next() {
            let (part, value) = match word.parse::<Per>() {
                Ok(part) => (part, words.next().ok_or_else(unfit)?),
                Err(_) => (*missing.first().ok_or_else(unfit)?, word),
            };
            missing.remove(missing.iter().position(|it| *it == part).ok_or_else(unfit)?);
            let number = |field: Field| {
                value
                    .parse()
                    .ok()
                    .filter(|it| *it < field.present(0))
                    .map(|it| (field, it))
                    .ok_or_else(unfit)
            };
            let (field, value) = match part {
                Per::Src | Per::Dst => {
                    let (family, point) =
                        locate(value.parse::<Net>().map_err(Problems::of)?.0.addr());
                    *(if part == Per::Src { &mut key.src } else { &mut key.dst }) = halves(point);
                    key.replace(Field::FAMILY, family as u64);
                    continue;
                }
                Per::Interface => {
                    key.mark(Field::INTERFACE, name_id(value).into());
                    continue;
                }
                Per::Cgroup => {
                    let CgroupPath(path) = value.parse().map_err(Problems::of)?;
                    key.mark(Field::INTERFACE, name_id(&path).into());
                    continue;
                }
                Per::Vni => {
                    key.mark(Field::INTERFACE, value.parse::<u32>().map_err(|_| unfit())?.into());
                    key.mark(Field::HAS_VNI, 1);
                    continue;
                }
                Per::Proto => {
                    (Field::PROTO, value.parse::<Proto>().map_err(Problems::of)?.0.into())
                }
                Per::Sport => number(Field::SPORT)?,
                Per::Dport => number(Field::DPORT)?,
                Per::Vlan | Per::Flow | Per::All => number(Field::VLAN)?,
            };
            key.fill(field, value);
        }
        // Packets may lack these, and then so do their keys.
        let optional = [Per::Sport, Per::Dport, Per::Vlan, Per::Vni, Per::Cgroup];
        if missing.iter().all(|part| optional.contains(part)) { Ok(key) } else { Err(unfit()) }
    }
}

impl fmt::Display for FlowKey {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let endpoint = |address: &str, port: &str| {
            let address = self.0.get(address)?.as_str()?;
            Some(match self.0.get(port) {
                Some(port) if address.contains(':') => format!("[{address}]:{port}"),
                Some(port) => format!("{address}:{port}"),
                None => address.into(),
            })
        };
        let ends = endpoint("src", "sport").zip(endpoint("dst", "dport"));
        let is_shown =
            |part: &str| ends.is_some() && ["src", "dst", "sport", "dport"].contains(&part);
        let rest =
            self.0.iter().filter(|(part, _)| !is_shown(part)).map(|(part, value)| {
                match part.as_str() {
                    "proto" => plain(value),
                    _ => format!("{part} {}", plain(value)),
                }
            });
        let words =
            Vec::from_iter(ends.iter().map(|(src, dst)| format!("{src} → {dst}")).chain(rest));
        f.pad(&if words.is_empty() { "all".into() } else { words.join(" ") })
    }
}

/// Where the subscriber that owns an address comes from.
pub(super) fn origin_at(view: &View, family: u64, address: Address) -> Option<Origin> {
    let (roster, point) = (&view.policy.roster, point_of(address));
    let owner = roster.owners_within(family as usize, (point, point)).next()?;
    Some(roster.subscribers[owner].origin)
}

/// Whether `part` is the remote end of an unlisted address's packet. Its bucket is keyed on the
/// local end only, so reports leave the other out.
fn is_far_end(view: &View, entry: PolicyEntry, key: &Key, part: Per) -> bool {
    let [this, other] = if part == Per::Src { [key.src, key.dst] } else { [key.dst, key.src] };
    let is_own = || origin_at(view, key.get(Field::FAMILY), this) == Some(Origin::Unlisted);
    entry.is_unlisted && other != [0; 2] && (this == [0; 2] || !is_own())
}
