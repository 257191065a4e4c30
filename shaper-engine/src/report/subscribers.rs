//! Who the subscribers are, and which addresses in no row are busy.

use std::{cmp::Reverse, path::PathBuf};

use foldhash::HashMap;
use serde::{Deserialize, Serialize};
use shaper_common::abi::{
    key::{Address, Field},
    side::Side,
    time::Ticks,
};
use shaper_policy::{
    Policy, PolicyEntry,
    diff::plain,
    model::subscribers::Origin,
    refuse,
    syntax::{problems::Problems, quantity::Rate, values::Action},
};

use super::{
    Count,
    flows::{Owned, Owners, RECENT},
    key::{FlowKey, origin_at},
};
use crate::view::View;

#[derive(Serialize, Deserialize)]
pub struct Subscribers<T = Vec<Listed>> {
    pub subscribers: T,
}

#[derive(Serialize, Deserialize)]
pub struct Listed {
    pub name: String,
    pub circuit_name: Option<String>,
    /// The names and MACs of its devices.
    #[serde(default)]
    pub devices: Vec<Box<str>>,
    pub addresses: Vec<String>,
    #[serde(default)]
    pub plan: Option<String>,
    #[serde(default)]
    pub suspended: bool,
    /// Until its next temporary change ends. Only the daemon knows this.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seconds_left: Option<f64>,
    pub action: Action,
    pub download: Option<Rate>,
    pub upload: Option<Rate>,
    pub min_download: Option<Rate>,
    pub min_upload: Option<Rate>,
    pub pool: Option<String>,
    pub state: State,
    /// The file and the line of its row.
    pub file: Option<PathBuf>,
    pub line: Option<usize>,
}

/// Whether a subscriber is as its file has it, was changed live, or was added live.
#[derive(Clone, Copy, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    File,
    Changed,
    Added,
}

impl Listed {
    /// By its place in the roster. Unlisted addresses give `None`.
    pub fn read(policy: &Policy, index: usize) -> Option<Self> {
        let (subscriber, PolicyEntry { config, fields, .. }) =
            (&policy.roster.subscribers[index], policy.subscriber(index));
        let state = match subscriber.origin {
            Origin::Unlisted => return None,
            Origin::Added => State::Added,
            Origin::Row { .. } if policy.exceptions.contains_key(&index) => State::Changed,
            Origin::Row { .. } => State::File,
        };
        let [download, upload] =
            Side::BOTH.map(|side| config.buckets.map(|sizes| sizes[side].rate));
        let (member, place) = (config.extras.pool.as_ref(), policy.roster.place_of(index));
        let [min_download, min_upload] = member.map_or([None; 2], |member| member.minimums);
        Some(Self {
            name: subscriber.name.clone(),
            circuit_name: subscriber.circuit.clone(),
            addresses: subscriber.addresses.iter().map(ToString::to_string).collect(),
            devices: subscriber.devices.to_vec(),
            plan: fields.plan.clone().map(|it| it.0),
            suspended: config.is_suspended(),
            seconds_left: None,
            action: config.action,
            download,
            upload,
            min_download,
            min_upload,
            pool: member.map(|member| member.name.clone()),
            state,
            file: place.file,
            line: place.line,
        })
    }
}

#[derive(Serialize, Deserialize)]
pub struct Busiest {
    pub unlisted: Vec<UnlistedAddress>,
}

/// An unlisted address, with what it has sent and received since it got its buckets.
#[derive(Serialize, Deserialize)]
pub struct UnlistedAddress {
    pub address: String,
    /// The name that its plan has in `set` and `stats`.
    pub plan: String,
    /// It has used a bucket in the last seconds.
    pub active: bool,
    pub download: Traffic,
    pub upload: Traffic,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub passed: Count,
    pub dropped: Count,
}

impl Busiest {
    /// By bytes offered both ways, with addresses that have gone quiet last.
    pub fn read(view: &View, top: usize, now: Ticks) -> Result<Self, Problems> {
        if view.policy.roster.tables.iter().all(|table| table.unlisted.is_none()) {
            let advice = r#"add unlisted = "100.64.0.0/10" or the like to [[subscribers]]"#;
            refuse!("no unlisted addresses are limited: {advice}");
        }
        let (owners, mut found) = (Owners::new(view, |it| it.is_unlisted), HashMap::default());
        let slots = view.flow_slots();
        for (bucket, label) in slots {
            let Some(owned) = owners.identify(bucket, label) else {
                continue;
            };
            let Owned { entry, side, key, dropped, .. } = owned;
            let (family, address) = (key.get(Field::FAMILY), [key.dst, key.src][side]);
            // Its bucket stays for a while after it has got a row.
            if has_subscriber(view, family, address) {
                continue;
            }
            let (_, active, sides) = found.entry((entry.id, family, address)).or_insert((
                owned,
                false,
                [Traffic::default(); 2],
            ));
            *active |= bucket.drained_at() + RECENT > now;
            sides[side] = Traffic { passed: view.passed(bucket), dropped };
            if entry.config.observe {
                let would_drop = std::mem::take(&mut sides[side].dropped);
                sides[side].passed += would_drop;
            }
        }
        let mut found = Vec::from_iter(found);
        found.sort_unstable_by_key(|((_, family, address), (_, active, sides))| {
            let bytes = sides.iter().flat_map(|it| [it.passed.bytes, it.dropped.bytes]);
            (Reverse((*active, bytes.fold(0, u64::saturating_add))), *family, *address)
        });
        let unlisted =
            found.into_iter().take(top).map(|(_, (owned, active, [download, upload]))| {
                let address =
                    FlowKey::new(view, owned.entry, &owned.key).0.values().map(plain).collect();
                UnlistedAddress { address, plan: owned.entry.name.into(), active, download, upload }
            });
        Ok(Self { unlisted: unlisted.collect() })
    }
}

fn has_subscriber(view: &View, family: u64, address: Address) -> bool {
    origin_at(view, family, address).is_some_and(|origin| origin != Origin::Unlisted)
}
