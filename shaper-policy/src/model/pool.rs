//! A pool: a ceiling over rules, subscribers and other pools.

use serde::{Serialize, Serializer};
use shaper_common::abi::{
    id::Id,
    side::{Direction, Side},
};

use super::{action::BucketSize, adapt::Adaptation, shedding::Ramp};
use crate::syntax::{
    adapt::{Address, Floor},
    fields::is_on,
    keys::keys,
    problems::{Fault, fault},
    quantity::{Capacity, Rate, Unit},
    sides::{SidedRate, side_name, sided_rates},
    values::{List, Name, Number, Switch},
};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pool {
    pub name: String,
    #[serde(flatten)]
    pub fields: PoolFields,
    /// The rate of each side: as written, or else inherited from the parent. With none, it is one
    /// that no host reaches.
    #[serde(skip)]
    pub rates: [Rate; 2],
    #[serde(skip)]
    pub has_rate: bool,
    #[serde(skip)]
    has_subscriber_sides: bool,
    /// As written here, or in the nearest pool above that has the key.
    #[serde(skip)]
    pub clamp_window: Option<Switch>,
    /// It or a pool above it has a rate in bits.
    #[serde(skip)]
    pub limits_bits: bool,
    #[serde(skip)]
    pub adaptation: Option<Adaptation>,
}

keys! {
    /// What was written, before defaults.
    #[derive(Clone, Debug, PartialEq)]
    pub struct PoolFields {
        parent: Name,
        rate: Rate,
        egress_rate: Rate,
        download: Rate,
        upload: Rate,
        capacity: Capacity,
        shed_on_cpu: Ramp<100>,
        shed_on_flows: Ramp<{ u32::MAX }>,
        weight: Number<1, 10000>,
        min_rate: Rate,
        min_download: Rate,
        min_upload: Rate,
        fair: Switch,
        clamp_window: Switch,
        defend: Switch,
        challenge_rate: Rate,
        shared: Switch,
        adapt: Switch,
        adapt_floor: Floor,
        adapt_ping: List<Address>,
    }
}

sided_rates!(PoolFields);

impl Serialize for PoolFields {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.entries())
    }
}

impl PoolFields {
    /// The first of the keys that make its sides download and upload.
    fn subscriber_key(&self) -> Option<&'static str> {
        let mut keys = self.rates().own.into_iter().chain(self.minimums().own);
        keys.find_map(|(key, rate)| rate.and(Some(key)))
    }

    /// Lowers its minimums to the rates that it has written, and words a warning if it had to.
    pub fn fit_minimums(&mut self) -> Option<String> {
        let rates = [self.rates().get(Side::In), self.egress_rate.or(self.rates().get(Side::Out))];
        self.lower_minimums(rates, self.subscriber_key().is_some())
    }

    fn check_for_contradictions(&self) -> Result<(), Fault> {
        if let Some(key) = self.egress_rate.and(self.subscriber_key()) {
            let advice = "write `rate` and `egress_rate`, or else `download` and `upload`";
            fault!("egress_rate", "`egress_rate` does not go with `{key}`: {advice}");
        }
        for SidedRate { both: (both, value), own } in [self.rates(), self.minimums()] {
            if let (Some(_), [(first, Some(_)), (second, Some(_))]) = (value, own) {
                fault!(both, "`{first}` and `{second}` leave nothing for `{both}`: unset it");
            }
        }
        if let Some(rate) = self.challenge_rate.filter(|it| it.unit != Unit::Packets) {
            fault!(
                "challenge_rate",
                "challenge_rate {rate} counts no packets: write one like 50kpps"
            );
        }
        Ok(())
    }
}

impl Pool {
    /// Rates that the fields leave out are inherited from `parent`.
    pub fn new(name: String, fields: PoolFields, parent: Option<&Self>) -> Result<Self, Fault> {
        fields.check_for_contradictions()?;
        let has_subscriber_sides = fields.subscriber_key().is_some()
            || (fields.egress_rate.is_none() && parent.is_some_and(Self::has_subscriber_sides));
        // A parent's ingress and egress say nothing about download and upload, nor the reverse. So
        // a pool with other sides inherits only if both rates are equal.
        let rate_source = parent.filter(|it| {
            it.has_subscriber_sides == has_subscriber_sides
                || it.rates[Side::In] == it.rates[Side::Out]
        });
        let keys =
            if has_subscriber_sides { ["download", "upload"] } else { ["rate", "egress_rate"] };
        let written =
            [fields.rates().get(Side::In), fields.egress_rate.or(fields.rates().get(Side::Out))];
        let is_defended = is_on(fields.defend);
        let has_rate = written != [None; 2] || parent.map_or(!is_defended, |it| it.has_rate);
        if !has_rate {
            let needs = [("shared", is_on(fields.shared)), ("capacity", fields.capacity.is_some())];
            if let Some((key, _)) = needs.into_iter().find(|it| it.1) {
                fault!(key, "`{key}` needs a `rate`: give the pool one, or unset `{key}`");
            }
        }
        let [first, second] = Side::BOTH.map(|side| {
            let inherited = rate_source.filter(|it| it.has_rate).map(|it| it.rates[side]);
            let rate = if has_rate { written[side].or(inherited) } else { Some(Rate::HIGHEST) };
            let key = keys[side];
            rate.ok_or_else(|| match parent {
                Some(Self { name, .. }) => (
                    key,
                    format!("needs `{key}`, since the rates of `{name}` are for other directions"),
                ),
                None => (key, format!("needs `{key}`, or a `parent` to take it from")),
            })
        });
        let rates @ [first, second] = [first?, second?];
        if first.unit != second.unit {
            let cause = format!("{first} one way and {second} the other are in different units");
            return Err((keys[Side::Out], format!("{cause}: count bits or packets both ways")));
        }
        let clamp_window = fields.clamp_window.or(parent.and_then(|it| it.clamp_window));
        let limits_bits = first.unit == Unit::Bits || parent.is_some_and(|it| it.limits_bits);
        let adaptation = Adaptation::of_pool(&fields, has_rate.then_some(rates))?;
        let pool = Self {
            name,
            fields,
            rates,
            has_rate,
            has_subscriber_sides,
            clamp_window,
            limits_bits,
            adaptation,
        };
        pool.size(Side::In).and(pool.size(Side::Out))?;
        Ok(pool)
    }

    pub fn id(&self) -> Id {
        Id::of_pool(&self.name)
    }

    pub fn parent(&self) -> Option<&str> {
        self.fields.parent.as_ref().map(|Name(name)| name.as_str())
    }

    pub fn size(&self, side: Side) -> Result<BucketSize, Fault> {
        BucketSize::new(self.rates[side], self.fields.capacity, false)
    }

    /// The unit of both its rates.
    pub fn unit(&self) -> Unit {
        self.rates[Side::In].unit
    }

    pub fn is_fair(&self) -> bool {
        self.fields.fair != Some(Switch(false))
    }

    pub fn is_defended(&self) -> bool {
        self.fields.defend == Some(Switch(true))
    }

    /// Whether it is defended with limits that it learns. Any other pool with no rate lies below one.
    pub fn learns(&self) -> bool {
        !self.has_rate && self.parent().is_none()
    }

    /// The most challenges that it sends.
    pub fn challenge_rate(&self) -> f64 {
        self.fields.challenge_rate.map_or(250_000.0, Rate::per_second)
    }

    pub fn is_shared(&self) -> bool {
        self.fields.shared == Some(Switch(true))
    }

    pub fn weight(&self) -> u32 {
        self.fields.weight.map_or(1, |Number(weight)| weight)
    }

    pub fn minimum(&self, side: Side) -> Option<Rate> {
        self.fields.minimums().get(side)
    }

    /// Whether its sides are download and upload. A rule's ingress then counts as download.
    pub fn has_subscriber_sides(&self) -> bool {
        self.has_subscriber_sides
    }

    /// The side that a packet is charged to, given the side of its rule or subscriber.
    pub fn side_for(&self, entry_side: Side, direction: Direction) -> Side {
        if self.has_subscriber_sides { entry_side } else { direction.into() }
    }

    pub fn side_name(&self, side: Side) -> &'static str {
        side_name(self.has_subscriber_sides, side)
    }
}
