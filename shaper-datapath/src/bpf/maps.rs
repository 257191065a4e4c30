//! The maps that hold what packets change, and what a take-over finds of them.

use std::sync::Arc;

use anyhow::{Context, Result};
use aya::maps::{Array, Map, MapData};
use shaper_common::abi::{
    ban::Origin,
    bucket::Revision,
    connection::{CONNECTION_SETS_PER_PAGE, ConnectionSet},
    counters::{Counter, CounterLine},
    defence::{Defender, FloodTables, MAX_SOURCE_PAGES, SOURCE_SETS_PER_PAGE, SourceSet},
    flows::{Set, Tag},
    key::Secret,
    measurement::Ring,
    quota::QuotaSet,
    state::{
        FRAGMENT_SLOTS, MAX_PAGES, NODE_SETS_PER_PAGE, NodeSet, POOLS_PER_PAGE, PoolState,
        RuleState, SLOTS_PER_PAGE,
    },
};
use shaper_engine::{
    clock::now,
    memory::{
        Lengths, Memory,
        names::Names,
        random_secret,
        region::{Region, Words},
    },
};
use shaper_policy::compile::Dimensions;

use super::{
    ban_tables::BanTables,
    pages::{Pages, side_by_side},
    pinned::{Pinned, Shape, duplicate},
    programs::Programs,
    quota_table::QuotaTables,
};

pub struct Maps {
    pub memory: Memory,
    pub bans: Arc<BanTables>,
    pub secret: Secret,
    /// A table of quotas of another size, which the policy that we have taken over uses.
    pub outgrown_quotas: Option<Arc<Region<QuotaSet>>>,
    rules: Pages<RuleState>,
    counters: Vec<Pages<CounterLine>>,
    pools: Pages<PoolState>,
    defenders: Pages<Defender>,
    floods: Pages<FloodTables>,
    measurements: Pages<Ring>,
    nodes: Pages<NodeSet>,
    connections: Pages<ConnectionSet>,
    sources: Pages<SourceSet>,
    strikes: Pages<SourceSet>,
    quotas: QuotaTables,
    pinned: Pinned,
    /// The pins of flow tables of other sizes, which an earlier daemon's programs may still be using.
    outgrown_flows: Vec<String>,
}

impl Maps {
    /// `quota_order` is that of the policy in force, if there is one.
    pub fn new(
        programs: &mut Programs,
        dimensions: Dimensions,
        pinned: &Pinned,
        quota_order: Option<u32>,
    ) -> Result<Self> {
        let mut map = |name| programs.share_map(name);
        let rules = Pages::open((map("RULES")?, 0), SLOTS_PER_PAGE, pinned, "rules")?;
        let pools = Pages::open((map("POOLS")?, 0), POOLS_PER_PAGE, pinned, "pools")?;
        let defenders = Pages::open((map("DEFENDERS")?, 0), POOLS_PER_PAGE, pinned, "defenders")?;
        let floods = Pages::open((map("FLOODS")?, 0), 1, pinned, "floods")?;
        let measurements = Pages::open((map("MEASUREMENTS")?, 0), 1, pinned, "measurements")?;
        let nodes = Pages::open((map("NODES")?, 0), NODE_SETS_PER_PAGE, pinned, "nodes")?;
        let connections =
            Pages::open((map("CONNECTIONS")?, 0), CONNECTION_SETS_PER_PAGE, pinned, "connections")?;
        let sources = Pages::open((map("SOURCES")?, 0), SOURCE_SETS_PER_PAGE, pinned, "sources")?;
        let strikes = Pages::open(
            (map("SOURCES")?, MAX_SOURCE_PAGES),
            SOURCE_SETS_PER_PAGE,
            pinned,
            "strikes",
        )?;
        let host = Arc::new(Region::of_map(map("HOST")?.fd(), 1)?);
        let plane = |plane| {
            Pages::open(
                (map("COUNTERS")?, plane * MAX_PAGES),
                SLOTS_PER_PAGE,
                pinned,
                &format!("counters-{plane}"),
            )
        };
        let counters: Vec<_> = (0..Counter::PLANES).map(plane).collect::<Result<_>>()?;
        let outer = [map("BANS")?, map("FILTERS")?];
        let bans = Arc::new(BanTables::open(outer, map("NEW_BANS")?, pinned, host.clone())?);
        let memory = Memory {
            flows: Region::of_map(map("FLOWS")?.fd(), dimensions.sets as usize)?.into(),
            rules: rules.mapped.clone(),
            counters: Vec::new(),
            pools: pools.mapped.clone(),
            defenders: defenders.mapped.clone(),
            floods: floods.mapped.clone(),
            measurements: measurements.mapped.clone(),
            nodes: nodes.mapped.clone(),
            connections: connections.mapped.clone(),
            sources: sources.mapped.clone(),
            strikes: strikes.mapped.clone(),
            bans: Some(bans.clone()),
            quotas: None,
            cpus: Region::of_map(map("CPUS")?.fd(), dimensions.cpus as usize)?.into(),
            host,
            fragments: Region::of_map(map("FRAGMENTS")?.fd(), FRAGMENT_SLOTS as usize)?.into(),
            names: Names::default(),
        };
        let outgrown_flows = inherit_flows(pinned, &memory)?;
        let quotas = QuotaTables::new(map("QUOTAS")?, pinned, quota_order)?;
        let (secret, pinned) = (secret(pinned)?, pinned.clone());
        Ok(Self {
            memory,
            bans,
            secret,
            outgrown_quotas: None,
            rules,
            counters,
            pools,
            defenders,
            floods,
            measurements,
            nodes,
            connections,
            sources,
            strikes,
            quotas,
            pinned,
            outgrown_flows,
        })
    }

    /// Makes what is missing.
    pub fn grow_to(&mut self, lengths: Lengths) -> Result<()> {
        let planes = self.counters.iter_mut().map(|plane| growth(plane, lengths.slots));
        let others = [
            growth(&mut self.rules, lengths.slots),
            growth(&mut self.pools, lengths.pool_slots),
            growth(&mut self.defenders, lengths.defenders),
            growth(&mut self.floods, lengths.defenders.min(1)),
            growth(&mut self.measurements, lengths.rings),
            growth(&mut self.nodes, lengths.node_sets),
            growth(&mut self.connections, lengths.connection_sets),
            growth(&mut self.sources, lengths.source_sets),
            growth(&mut self.strikes, lengths.strike_sets),
        ];
        side_by_side(planes.chain(others).flatten())
            .context("the kernel has no room for more rules")?;
        let memory = &mut self.memory;
        memory.counters = self.counters.iter().map(|plane| plane.mapped.clone()).collect();
        (memory.rules, memory.pools, memory.nodes) =
            (self.rules.mapped.clone(), self.pools.mapped.clone(), self.nodes.mapped.clone());
        (memory.defenders, memory.floods) =
            (self.defenders.mapped.clone(), self.floods.mapped.clone());
        (memory.connections, memory.measurements) =
            (self.connections.mapped.clone(), self.measurements.mapped.clone());
        (memory.sources, memory.strikes) =
            (self.sources.mapped.clone(), self.strikes.mapped.clone());
        if lengths.strike_sets > 0 {
            self.bans.provide(Origin::Automatic)?;
        }
        if let Some(order) = lengths.quota_order.filter(|_| memory.quotas.is_none()) {
            let (table, outgrown) = self.quotas.open(order)?;
            (memory.quotas, self.outgrown_quotas) = (Some(table), outgrown);
        }
        Ok(())
    }

    /// Call this once no program and no policy of an earlier daemon is left.
    pub fn drop_outgrown(&mut self, quota_order: u32) -> Result<()> {
        self.outgrown_flows.drain(..).try_for_each(|name| self.pinned.remove(&name))?;
        self.quotas.keep_only(quota_order)
    }
}

type Growth<'a> = Box<dyn FnOnce() -> Result<()> + Send + 'a>;

fn growth<T: Words + Send + Sync>(pages: &mut Pages<T>, len: u32) -> Option<Growth<'_>> {
    pages.is_shorter_than(len).then(|| Box::new(move || pages.grow_to(len)) as Growth)
}

/// Flows can be found again only under the secret that they were hashed with.
fn secret(pinned: &Pinned) -> Result<Secret> {
    let array = |map: &MapData| {
        anyhow::Ok(Array::<_, [[u64; 2]; 6]>::try_from(Map::Array(duplicate(map)?))?)
    };
    let fill = |map: &MapData| Ok(array(map)?.set(0, random_secret()?.0, 0)?);
    let map = pinned.open_or_create("secret", Shape::array::<Secret>(1), 0, fill)?;
    Ok(Secret(array(&map)?.get(&0, 0)?))
}

/// Copies the flows of tables of other sizes, as far as there is room, and gives those tables' pins.
fn inherit_flows(pinned: &Pinned, memory: &Memory) -> Result<Vec<String>> {
    let (mut outgrown, now) = (Vec::new(), now());
    for sets in
        pinned.numbered("flows-").into_iter().filter(|it| *it as usize != memory.flows.len())
    {
        let name = format!("flows-{sets}");
        let Some(map) = pinned.open(&name, Shape::array::<Set>(sets))? else { continue };
        let old = Region::<Set>::of_map(map.fd(), sets as usize)?;
        for (bucket, label) in old.iter().flat_map(|set| set.buckets.iter().zip(&set.labels)) {
            // Of two copies, one is left from a start that failed.
            let slot = memory.flow_slot(Tag(bucket.tag.get()), Revision::default(), label, now);
            slot.filter(|slot| slot.drained_at() < bucket.drained_at())
                .inspect(|slot| slot.copy_from(bucket));
        }
        outgrown.push(name);
    }
    Ok(outgrown)
}
