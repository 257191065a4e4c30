//! A pool: a ceiling over rules, subscribers and other pools.

use serde::Serialize;
use shaper_common::abi::id::Id;

use super::{action::BucketSize, shedding::Ramp};
use crate::policy::syntax::{
    problems::Fault,
    quantity::{Capacity, Rate},
};

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Pool {
    pub name: String,
    #[serde(flatten)]
    pub fields: PoolFields,
    /// For ingress and egress, or download and upload: as written, or else those of its parent.
    #[serde(skip)]
    pub rates: [Rate; 2],
}

/// What was written, before defaults.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct PoolFields {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub egress_rate: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub download: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upload: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity: Option<Capacity>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shed_on_cpu: Option<Ramp<100>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shed_on_flows: Option<Ramp<{ u32::MAX }>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_rate: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_download: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_upload: Option<Rate>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fair: Option<bool>,
}

impl Pool {
    pub fn id(&self) -> Id {
        Id::of_pool(&self.name)
    }

    pub fn size(&self, side: usize) -> Result<BucketSize, Fault> {
        BucketSize::new(self.rates[side], self.fields.capacity, false)
    }

    pub fn is_fair(&self) -> bool {
        self.fields.fair != Some(false)
    }

    pub fn weight(&self) -> u32 {
        self.fields.weight.unwrap_or(1)
    }

    pub fn minimum(&self, side: usize) -> Option<Rate> {
        [self.fields.min_download, self.fields.min_upload][side].or(self.fields.min_rate)
    }

    /// Its sides are download and upload. A rule's ingress counts as download there.
    pub fn has_subscriber_sides(&self) -> bool {
        let PoolFields { download, upload, min_download, min_upload, .. } = self.fields;
        download.or(upload).or(min_download).or(min_upload).is_some()
    }

    /// The side that a packet is charged to, given the side of its rule or subscriber.
    pub fn side_for(&self, entry_side: usize, egress: bool) -> usize {
        if self.has_subscriber_sides() { entry_side } else { egress.into() }
    }

    pub fn side_name(&self, side: usize) -> &'static str {
        (if self.has_subscriber_sides() { ["download", "upload"] } else { ["ingress", "egress"] })
            [side]
    }
}
