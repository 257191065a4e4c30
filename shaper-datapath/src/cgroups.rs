//! Finds the cgroups that a policy tells apart.

use std::sync::Arc;

use anyhow::{Context, Result};
use foldhash::HashSet;
use shaper_common::classify::MAX_CGROUP_LEVELS;
use shaper_policy::{Policy, model::rule::Rule, syntax::meta::components};
use tokio::sync::Notify;

use crate::host::cgroups::{Hierarchy, Listing};

#[derive(Default)]
pub struct Cgroups {
    /// Hears when the policy has to be enforced again.
    pub changed: Arc<Notify>,
    /// Once a policy has needed it.
    hierarchy: Option<Hierarchy>,
    /// Conditions that a cgroup has met. A job that has run before is no slip of the pen.
    met: HashSet<String>,
}

#[derive(Default)]
pub struct Found {
    pub cgroups: Vec<(u32, String)>,
    pub warnings: Vec<String>,
}

impl Cgroups {
    /// Those below a named cgroup are left out, unless each gets a bucket.
    pub fn find(&mut self, policy: &Policy) -> Result<Found> {
        let rules = Vec::from_iter(policy.rules.iter().filter(|rule| rule.reads_cgroups()));
        let Some(first) = rules.first() else { return Ok(Found::default()) };
        let hierarchy =
            self.hierarchy.take().map_or_else(|| Hierarchy::open(self.changed.clone()), Ok);
        let hierarchy = hierarchy.with_context(|| format!("rule `{}` cannot work", first.name))?;
        let Listing { mut cgroups, lacks_watches } =
            self.hierarchy.insert(hierarchy).list(|path| {
                components(path).count() + 1 < MAX_CGROUP_LEVELS as usize
                    && rules.iter().any(|rule| looks_below(rule, path))
            });
        cgroups.retain(|(_, path)| rules.iter().any(|rule| rule.conditions.meta.includes(path)));

        let mut warnings = Vec::from_iter(lacks_watches.then(|| {
            "some new cgroups are not noticed: raise fs.inotify.max_user_watches".to_owned()
        }));
        for rule in rules.iter().filter(|rule| rule.conditions.meta.asks_for_cgroup()) {
            let (name, meta) = (&rule.name, &rule.conditions.meta);
            if cgroups.iter().any(|(_, path)| meta.includes(path)) {
                self.met.insert(meta.cgroup_names());
            } else if !self.met.contains(&meta.cgroup_names()) {
                let names = meta.cgroup_names();
                warnings.push(format!("rule `{name}` waits for {names}, which has not run so far"));
            }
        }
        Ok(Found { cgroups, warnings })
    }
}

fn looks_below(rule: &Rule, path: &str) -> bool {
    let meta = &rule.conditions.meta;
    meta.leads_below(path) || (rule.has_bucket_per_cgroup() && meta.includes(path))
}
