//! Reads pools, and joins them into a tree.

use std::sync::Arc;

use shaper_common::abi::compiled_policy::MAX_DEPTH;

use crate::{
    model::{
        policy::Policy,
        pool::{Pool, PoolFields},
        tree::top_down,
    },
    syntax::{
        fields::is_on,
        problems::{Fault, Place, Problems},
        section::Section,
    },
};

const MOST_HINTS: usize = 100;

/// A pool's name and fields, before it is joined to its parent.
type Draft = (String, PoolFields);

/// Adds the pools to the policy, and gives the section of each. If any pool has an error, the
/// policy gets only their names.
pub fn read<'a>(
    sections: &'a [Section],
    policy: &mut Policy,
    problems: &mut Problems,
) -> Vec<&'a Section> {
    let (mut drafts, mut named, mut all_read) = (Vec::new(), Vec::new(), Vec::new());
    let indices = Arc::make_mut(&mut policy.pool_indices);
    for section in sections {
        if problems.are_too_many() {
            break;
        }
        let name = section.name(problems);
        let mut fields = PoolFields::default();
        let is_read = section.read_named(|key, json| fields.set(key, json), problems);
        let Some(name) = name else { continue };
        if indices.contains_key(&name) {
            problems.error(section.place_of("name"), format!("pool `{name}`: the name is taken"));
            continue;
        }
        indices.insert(name.clone(), drafts.len());
        drafts.push((name, fields));
        named.push(section);
        all_read.push(is_read);
    }
    let pools = join(policy, &drafts, |index, (key, why)| {
        // A field that could not be read is not missing as well.
        if all_read[index] || !why.starts_with("needs `") {
            problems
                .error(named[index].place_of(key), format!("pool `{}`: {why}", drafts[index].0));
        }
    });
    policy.pools = pools.unwrap_or_default();
    named
}

/// The pools of `policy`, with other fields for some of them.
pub fn with_fields(
    policy: &Policy,
    changed: impl IntoIterator<Item = (usize, PoolFields)>,
) -> Result<Vec<Pool>, Problems> {
    let drafts = policy.pools.iter().map(|pool| (pool.name.clone(), pool.fields.clone()));
    let (mut drafts, mut problems) = (Vec::from_iter(drafts), Problems::default());
    changed.into_iter().for_each(|(index, fields)| drafts[index].1 = fields);
    let pools = join(policy, &drafts, |index, (_, why)| {
        problems.error(Place::NOWHERE, format!("pool `{}`: {why}", drafts[index].0));
    });
    pools.ok_or_else(|| problems.sorted())
}

/// Links each pool to its parent. `refuse` is called for the pool that has a fault, and not for
/// those below it.
fn join(
    policy: &Policy,
    drafts: &[Draft],
    mut refuse: impl FnMut(usize, Fault),
) -> Option<Vec<Pool>> {
    let parents = drafts.iter().map(|(_, fields)| policy.pool_index(&fields.parent.as_ref()?.0));
    let parents = Vec::from_iter(parents);
    for cycle in cycles(&parents) {
        let names = cycle.iter().chain(&cycle[..1]).map(|index| format!("`{}`", drafts[*index].0));
        let chain = Vec::from_iter(names).join(" → ");
        refuse(
            cycle[0],
            ("parent", format!("its parents make a cycle, {chain}: unset one `parent`")),
        );
    }
    // Each finished pool, with its depth.
    let mut pools: Vec<Option<(Pool, usize)>> = vec![None; drafts.len()];
    let mut unknown_parents = 0;
    for index in top_down(&parents) {
        let (name, fields) = drafts[index].clone();
        if is_on(fields.shared) && policy.fleet.is_none() {
            let advice =
                "`shared` needs a [fleet] section, which says how to reach the other nodes";
            refuse(index, ("shared", advice.into()));
            continue;
        }
        let pool = match (&fields.parent, parents[index].map(|parent| &pools[parent])) {
            (None, _) => Pool::new(name, fields, None).map(|pool| (pool, 1)),
            (Some(parent), None) => {
                // A hint compares the name with every pool's, so only the first errors get one.
                unknown_parents += 1;
                let hint = if unknown_parents <= MOST_HINTS {
                    policy.suggest_pool(&parent.0)
                } else {
                    "add one".into()
                };
                Err(("parent", format!("no [[pool]] is named `{}`; {hint}", parent.0)))
            }
            (_, Some(None)) => continue,
            (_, Some(Some((_, MAX_DEPTH)))) => Err((
                "parent",
                format!(
                    "it is nested deeper than the limit of {MAX_DEPTH} pools: give it a higher parent"
                ),
            )),
            (_, Some(Some((parent, depth)))) => {
                Pool::new(name, fields, Some(parent)).map(|pool| (pool, depth + 1))
            }
        };
        pools[index] = pool.map_err(|fault| refuse(index, fault)).ok();
    }
    pools.into_iter().map(|pool| Some(pool?.0)).collect()
}

fn cycles(parents: &[Option<usize>]) -> Vec<Vec<usize>> {
    let mut is_seen = vec![false; parents.len()];
    let cycle_above = |start: usize| {
        let lineage = std::iter::successors(Some(start), |pool| parents[*pool]);
        let mut path = Vec::from_iter(
            lineage.take_while(|pool| !std::mem::replace(&mut is_seen[*pool], true)),
        );
        let next = parents[*path.last()?]?;
        let entry = path.iter().position(|pool| *pool == next)?;
        Some(path.split_off(entry))
    };
    (0..parents.len()).filter_map(cycle_above).collect()
}
