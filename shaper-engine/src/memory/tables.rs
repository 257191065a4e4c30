//! All of the tables together.

use std::{io, sync::Arc};

use bytemuck::Zeroable;
use shaper_common::{
    abi::{
        bucket::{Bucket, Revision},
        connection::{CONNECTION_SETS_PER_PAGE, ConnectionSet},
        counters::{Counter, CounterLine},
        cpu::CpuState,
        defence::{Defender, FloodTables, SOURCE_SETS_PER_PAGE, SourceSet},
        flows::{Label, Set, Tag},
        key::Secret,
        measurement::Ring,
        quota::QuotaSet,
        state::{
            FRAGMENT_SLOTS, FragmentSlot, HostState, NODE_SETS_PER_PAGE, NodeSet, POOLS_PER_PAGE,
            PoolState, RuleState, SLOTS_PER_PAGE,
        },
        tally::Tally,
        time::Ticks,
    },
    limiter::{flow_table::Vacancy, quota_table},
};
use shaper_policy::compile::Dimensions;

use super::{
    names::Names,
    region::{Paged, Region},
};
use crate::memory::bans::BanLookup;

#[derive(Clone)]
pub struct Memory {
    pub flows: Arc<Region<Set>>,
    pub rules: Paged<RuleState>,
    /// By plane.
    pub counters: Vec<Paged<CounterLine>>,
    pub pools: Paged<PoolState>,
    /// By the slots of pools. This and the next are empty until a pool is defended.
    pub defenders: Paged<Defender>,
    pub floods: Paged<FloodTables>,
    pub nodes: Paged<NodeSet>,
    pub connections: Paged<ConnectionSet>,
    /// Empty until something is measured.
    pub measurements: Paged<Ring>,
    pub sources: Paged<SourceSet>,
    pub strikes: Paged<SourceSet>,
    /// `None` offline, since only the kernel has ban tables.
    pub bans: Option<Arc<dyn BanLookup>>,
    /// `None` until a policy needs the quota table.
    pub quotas: Option<Arc<Region<QuotaSet>>>,
    pub cpus: Arc<Region<CpuState>>,
    pub host: Arc<Region<HostState>>,
    pub fragments: Arc<Region<FragmentSlot>>,
    pub names: Names,
}

/// What a policy needs of the tables that are made on demand.
#[derive(Clone, Copy, Default)]
pub struct Lengths {
    pub slots: u32,
    pub pool_slots: u32,
    pub defenders: u32,
    pub node_sets: u32,
    pub connection_sets: u32,
    pub rings: u32,
    pub source_sets: u32,
    pub strike_sets: u32,
    pub quota_order: Option<u32>,
}

/// For tables that hold no key yet.
pub fn random_secret() -> Result<Secret, getrandom::Error> {
    let mut secret = Secret::zeroed();
    getrandom::fill(bytemuck::bytes_of_mut(&mut secret))?;
    Ok(secret)
}

impl Memory {
    /// Fresh memory that no kernel program sees.
    pub fn anonymous(dimensions: Dimensions, lengths: Lengths) -> io::Result<Self> {
        let planes = (0..Counter::PLANES).map(|_| Paged::anonymous(SLOTS_PER_PAGE, lengths.slots));
        Ok(Self {
            flows: Region::anonymous(dimensions.sets as usize)?.into(),
            rules: Paged::anonymous(SLOTS_PER_PAGE, lengths.slots)?,
            counters: planes.collect::<Result<_, _>>()?,
            pools: Paged::anonymous(POOLS_PER_PAGE, lengths.pool_slots)?,
            defenders: Paged::anonymous(POOLS_PER_PAGE, lengths.defenders)?,
            floods: Paged::anonymous(1, lengths.defenders.min(1))?,
            nodes: Paged::anonymous(NODE_SETS_PER_PAGE, lengths.node_sets)?,
            connections: Paged::anonymous(CONNECTION_SETS_PER_PAGE, lengths.connection_sets)?,
            measurements: Paged::anonymous(1, lengths.rings)?,
            sources: Paged::anonymous(SOURCE_SETS_PER_PAGE, lengths.source_sets)?,
            strikes: Paged::anonymous(SOURCE_SETS_PER_PAGE, lengths.strike_sets)?,
            bans: None,
            quotas: lengths
                .quota_order
                .map(|order| Region::anonymous(1 << order).map(Arc::new))
                .transpose()?,
            cpus: Region::anonymous(dimensions.cpus as usize)?.into(),
            host: Region::anonymous(1)?.into(),
            fragments: Region::anonymous(FRAGMENT_SLOTS as usize)?.into(),
            names: Names::default(),
        })
    }

    pub fn flow_set(&self, tag: Tag) -> &Set {
        &self.flows[tag.set_among(self.flows.len() as u32) as usize]
    }

    /// Finds a flow's bucket, or gives it one that is free.
    pub fn flow_slot(
        &self,
        tag: Tag,
        revision: Revision,
        label: &Label,
        now: Ticks,
    ) -> Option<&Bucket> {
        let set = Some(self.flow_set(tag)).filter(|_| tag.0 != 0)?;
        set.find(tag).or_else(|| match set.vacancy(tag, now, || 0) {
            (Vacancy::Free, way) => set.claim(way, tag, revision, || label.get()),
            _ => None,
        })
    }

    pub fn quota_sets(&self, tag: Tag) -> Option<[&QuotaSet; 2]> {
        let table = self.quotas.as_ref()?;
        Some(quota_table::sets_of(tag, table.len().ilog2()).map(|index| &table[index as usize]))
    }

    pub fn tally(&self, slot: u32, counter: Counter) -> &Tally {
        let (plane, index) = counter.place();
        &self.counters[plane as usize][slot].0[index]
    }
}
