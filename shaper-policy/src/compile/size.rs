//! Tells whether a compiled policy would fit into the kernel's maps, without building it.
//!
//! The size of a trie is known only once it is built. So each step of an axis counts as an address and
//! a value, and the maps have room for four times the limit.

use std::sync::Arc;

use foldhash::HashSet;
use shaper_common::abi::{
    compiled_policy::{
        Axes, Block, Chunk, CompiledAction, CompiledEntry, Level, MAX_BLOCKS, Stages,
    },
    defence::Rank,
    key::Address,
    side::Side,
};

use super::classifier::Lengths;
use crate::model::{conditions::Conditions, policy::Policy, pool::Pool, tree::Tree};

const LIMIT: usize = MAX_BLOCKS as usize / 4;
pub const LIMIT_MIB: usize = (LIMIT * size_of::<Block>()) >> 20;

pub fn fits(policy: &Policy) -> bool {
    let (rules, configs) = (conditions(policy), policy.action_configs().count());
    classifier_blocks(&Lengths::at_most(&rules)) + other_blocks(policy, 2 * configs, configs)
        <= LIMIT
        || blocks_up_to(policy, LIMIT) <= LIMIT
}

/// What would make a policy that does not fit smaller.
pub fn advice(policy: &Policy) -> &'static str {
    match blocks::<Level>(levels(policy, &Tree::of(policy))) > LIMIT / 2 {
        true => "use fewer priorities in each pool, or fewer pools, or defend fewer of them",
        false => "shorten its address lists",
    }
}

/// The length of the compiled policy on a host with no interfaces, or else some length over `limit`.
fn blocks_up_to(policy: &Policy, limit: usize) -> usize {
    let actions = policy.action_configs().map(|it| (&it.alternative, &it.compiled, &it.extras));
    let actions = HashSet::from_iter(actions).into_iter().map(|it| 1 + usize::from(it.0.is_some()));
    let stages = HashSet::from_iter(policy.action_configs().map(|it| &it.extras));
    let others = other_blocks(policy, actions.sum(), stages.len());
    let total = |lengths: &Lengths| others + classifier_blocks(lengths);
    total(&Lengths::count(&conditions(policy), |lengths| total(lengths) <= limit))
}

fn conditions(policy: &Policy) -> Vec<Arc<Conditions>> {
    policy.rules.iter().map(|rule| rule.conditions.clone()).collect()
}

fn classifier_blocks(Lengths { axes, rows, chunks, terms }: &Lengths) -> usize {
    let axes: usize = axes.iter().copied().map(axis_blocks).sum();
    axes + blocks::<u32>(*rows) + blocks::<Chunk>(*chunks) + blocks::<u32>(*terms)
}

fn other_blocks(policy: &Policy, actions: usize, stages: usize) -> usize {
    const HEADER: usize = 1;
    let roster = &policy.roster;
    let owners: usize = roster.owners.iter().map(|steps| axis_blocks(steps.starts.len())).sum();
    let names_interfaces = roster.tables.iter().any(|table| table.defaults.interface.is_some());
    HEADER
        + blocks::<Axes>(1)
        + owners
        + axis_blocks(2 * policy.while_suspended.len())
        + axis_blocks(names_interfaces.into())
        + blocks::<CompiledEntry>(policy.rules.len() + roster.subscribers.len())
        + blocks::<[CompiledAction; 2]>(actions)
        + blocks::<Stages>(stages)
        + blocks::<Level>(levels(policy, &Tree::of(policy)))
}

/// How many [`Level`]s the paths through the pools have. Each priority in a pool has paths of its own.
pub(super) fn levels(policy: &Policy, tree: &Tree) -> usize {
    let members = policy.action_configs().filter_map(|it| it.extras.pool.as_ref());
    let classes =
        HashSet::from_iter(members.filter_map(|it| Some((policy.pool_index(&it.name)?, it.score))));
    let of_class = |(pool, _)| {
        let lineage = || tree.lineage(pool).map(|it| &policy.pools[it]);
        let directions = if lineage().all(Pool::has_subscriber_sides) { 1 } else { 2 };
        let ranks = if lineage().any(Pool::is_defended) { Rank::ALL.len() } else { 0 };
        lineage().count() * Side::BOTH.len() * directions * (1 + ranks)
    };
    classes.into_iter().map(of_class).sum()
}

fn axis_blocks(steps: usize) -> usize {
    blocks::<Address>(steps) + blocks::<u32>(steps)
}

fn blocks<T>(items: usize) -> usize {
    (items * size_of::<T>()).div_ceil(size_of::<Block>())
}

#[cfg(test)]
mod tests {
    use bytemuck::Zeroable;
    use shaper_common::abi::{compiled_policy::CompiledPolicy, trie::TrieNode};

    use super::*;
    use crate::{
        compile::{Compiler, Dimensions, Slots},
        fixtures::policy_with,
        model::calendar::Moment,
    };

    #[test]
    fn the_count_is_the_length_of_the_compiled_policy() {
        let rule = |n: u32| {
            let (host, rate) = (n % 250, n % 90 + 1);
            let (pool, priority) = (["p", "defended", "below", "sided"][n as usize % 4], n % 5);
            format!(
                "[[rule]]\nname = '{n}'\nport = {n}\nsrc = '10.0.{host}.1'\nrate = '{rate}mbit'\nquota = '{}GB/day'\npool = '{pool}'\npriority = {priority}\n",
                n % 7 + 1
            )
        };
        let rows = (0..300).map(|n| format!("s{n},2001:db8:{n}::/56,{}mbit\n", n % 20 + 1));
        let rows = format!("name,ip,download\n{}", String::from_iter(rows));
        let file = "[[subscribers]]\nfile = 'rows'\ninterface = 'eth0'\nrate = '1mbit'\npool = 'p'\n[[pool]]\nname = 'p'\nrate = '1gbit'
            [[pool]]\nname = 'defended'\nparent = 'p'\nrate = '1gbit'\ndefend = true
            [[pool]]\nname = 'below'\nparent = 'defended'\nrate = '1gbit'
            [[pool]]\nname = 'sided'\ndownload = '1gbit'\nupload = '1gbit'";
        for rules in [0, 1, 700] {
            let sections = String::from_iter((0..rules).map(rule)) + file;
            let policy = policy_with(&sections, &[("rows", &rows)]);
            let (entries, now) =
                (vec![0; policy.ids().count()], Moment { ticks: 0, wall: Default::default() });
            let mut compiler = Compiler::new(Dimensions::new(64, 1), Zeroable::zeroed());
            let slots = Slots { entries, pools: vec![0; 4] };
            let compiled = compiler.compile(&policy, &Default::default(), &slots, now);
            let image = &compiled.blocks[..];
            let axes = image.header().unwrap().axes.get(&image, 0).unwrap();
            let tries: usize = axes.iter().map(|it| blocks::<TrieNode>(it.len as usize)).sum();
            let steps = compiler.classifier.axes.iter().chain(&policy.roster.owners);
            let steps = steps.map(|it| it.starts.len()).chain([1]).map(axis_blocks).sum::<usize>();
            assert_eq!(blocks_up_to(&policy, usize::MAX) - steps, image.len() - tries);
            assert!(tries <= 4 * steps);
        }
    }
}
