//! What keys have used of their quotas.

use std::cmp::Reverse;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use shaper_common::abi::{key::Key, quota::Usage};
use shaper_policy::{model::calendar::Moment, syntax::problems::Problems};

use super::key::FlowKey;
use crate::view::{View, usage::Holder};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Quotas {
    /// The fullest first.
    pub quotas: Vec<QuotaUse>,
    /// How many there are, if fewer were asked for.
    pub keys: usize,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct QuotaUse {
    pub rule: String,
    pub key: FlowKey,
    /// `bytes` or `packets`.
    pub unit: String,
    /// For this period, with `granted` included.
    pub allowance: u64,
    pub granted: u64,
    pub used: u64,
    pub remaining: u64,
    /// There is none while a period of fixed length waits for its first packet.
    pub resets_at: Option<Timestamp>,
}

impl QuotaUse {
    pub fn new(
        view: &View,
        holder: Holder,
        label: &Key,
        usage: Option<&Usage>,
        now: Moment,
    ) -> Self {
        let allowance = holder.allowance();
        let running = usage.filter(|usage| usage.is_running(&allowance, now.ticks));
        let [used, granted] = running.map_or([0, 0], |usage| [usage.used(), usage.granted.get()]);
        let on_schedule = running.filter(|usage| usage.is_on_schedule(&allowance));
        let by_calendar = || {
            (allowance.ends[0] != 0 || running.is_some()).then(|| allowance.next_end(now.ticks, 0))
        };
        Self {
            rule: holder.entry.name.into(),
            key: FlowKey::new(view, holder.entry, label),
            unit: if allowance.per_byte == 0 { "packets" } else { "bytes" }.into(),
            allowance: allowance.amount + granted,
            granted,
            used,
            remaining: (allowance.amount + granted).saturating_sub(used),
            resets_at: on_schedule
                .map(|usage| usage.period().end())
                .or_else(by_calendar)
                .map(|end| now.wall_at(end)),
        }
    }

    /// As it would be after a grant.
    pub fn with_grant(self, units: u64) -> Self {
        let [allowance, granted] =
            [self.allowance, self.granted].map(|it| it.saturating_add(units));
        Self { allowance, granted, remaining: allowance.saturating_sub(self.used), ..self }
    }

    pub fn share_used(&self) -> f64 {
        self.used as f64 / self.allowance as f64
    }
}

pub fn holder_named<'a>(view: &'a View, name: &str) -> Result<Holder<'a>, Problems> {
    let holder = view
        .entry(view.policy.entry(name)?.id)
        .and_then(|(entry, compiled)| view.holder(entry, compiled));
    holder.ok_or_else(|| {
        Problems::of(format!("`{name}` has no quota: give it one with `shaper set`"))
    })
}

impl Quotas {
    pub fn read(
        view: &View,
        rule: Option<&str>,
        key: Option<&str>,
        top: usize,
        now: Moment,
    ) -> Result<Self, Problems> {
        let only = rule.map(|name| holder_named(view, name)).transpose()?;
        let label = match (only, key) {
            (None, Some(_)) => return Err(Problems::of("a key belongs to a rule: name that too")),
            (Some(holder), Some(key)) => Some(holder.label(&FlowKey::parse(key, holder.entry)?)),
            (Some(holder), None) if !holder.is_keyed() && top > 0 => Some(Key::default()),
            _ => None,
        };
        if let Some((holder, label)) = only.zip(label) {
            return Ok(Self {
                quotas: vec![QuotaUse::new(view, holder, &label, holder.usage(&label), now)],
                keys: 1,
            });
        }
        let keyed = view
            .usages(now.ticks)
            .filter(|(holder, ..)| holder.is_keyed())
            .map(|(holder, label, usage)| (holder, label, Some(usage)));
        let own = view
            .holders()
            .filter(|holder| !holder.is_keyed())
            .map(|it| (it, Key::default(), it.usage(&Key::default())));
        let mut all = Vec::from_iter(
            own.chain(keyed)
                .filter(|(holder, ..)| only.is_none_or(|only| only.entry.id == holder.entry.id)),
        );
        all.sort_by_cached_key(|(holder, _, usage)| {
            let running = usage.filter(|usage| usage.is_running(&holder.allowance(), now.ticks));
            Reverse(running.map_or(0.0, |usage| holder.share_used(usage)).to_bits())
        });
        let quotas = all
            .iter()
            .take(top)
            .map(|(holder, label, usage)| QuotaUse::new(view, *holder, label, *usage, now));
        Ok(Self { quotas: quotas.collect(), keys: all.len() })
    }
}
