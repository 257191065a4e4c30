//! How a runtime's requests change the containers. Nothing here has side effects.

use std::sync::Arc;

use foldhash::HashSet;
use shaper_engine::report::attachment::Attachment;
use shaper_policy::{
    Policy,
    model::{
        container::{Container, Containers, Endpoint},
        limits::MAX_CONTAINERS,
    },
    refuse,
    syntax::problems::{Place, Problems},
};

use super::outcome::{Edited, Effect};
use crate::state::desired::DesiredState;

pub enum ContainerEdit {
    /// It replaces any that has its endpoint or its device.
    Add(Box<Container>),
    Remove(Endpoint),
    /// Removes all others of the network.
    Keep {
        network: String,
        endpoints: HashSet<Endpoint>,
    },
}

impl ContainerEdit {
    pub fn applied_to(&self, before: &DesiredState) -> Result<Edited, Problems> {
        let mut containers = Containers::clone(&before.containers);
        containers.retain(|_, container| !self.removes(container));
        if let Self::Add(new) = self {
            before.layers.effective.check_container(new)?;
            if containers.len() >= MAX_CONTAINERS {
                let why = format!("there are {MAX_CONTAINERS} containers, which is the limit");
                return Err(Problems::of(why));
            }
            // Chosen once, so that it does not take over the counters of a namesake that leaves.
            let name = new.free_name(|name| containers.values().any(|it| it.name == name));
            containers.insert(new.index, Container { name, ..Container::clone(new) });
        }
        let effects = effects(&before.containers, &containers);
        let desired = before.with_containers(Arc::new(containers));
        let mut warnings = Problems::default();
        pass_on_new_warnings(before.policy(), &desired, &mut warnings);
        Ok(Edited { desired, effects, warnings })
    }

    fn removes(&self, Container { endpoint, device, index, .. }: &Container) -> bool {
        match self {
            Self::Add(new) => {
                new.endpoint == *endpoint || new.device == *device || new.index == *index
            }
            Self::Remove(gone) => gone == endpoint,
            Self::Keep { network, endpoints } => {
                endpoint.network == *network && !endpoints.contains(endpoint)
            }
        }
    }
}

pub fn effects(old: &Containers, new: &Containers) -> Vec<Effect> {
    let only_in = |these: &Containers, those: &Containers, effect: fn(String) -> Effect| {
        let only = these.values().filter(|it| those.get(&it.index) != Some(it));
        Vec::from_iter(only.map(|it| effect(it.name.clone())))
    };
    let mut effects = only_in(old, new, Effect::ContainerRemoved);
    effects.extend(only_in(new, old, Effect::ContainerAdded));
    effects
}

/// Polices the containers that delay on a device that has failed, as their `ADD` would have. `None`
/// if there are none.
pub fn with_failed_ones_policed(
    containers: &Containers,
    attachments: &[Attachment],
) -> Option<Containers> {
    let mut changed = None;
    for Attachment { index, error, .. } in attachments.iter().filter(|it| it.error.is_some()) {
        if let Some(old) = containers.get(index).filter(|it| it.policed_because.is_none()) {
            let policed = Container { policed_because: error.clone(), ..old.clone() };
            changed.get_or_insert_with(|| containers.clone()).insert(*index, policed);
        }
    }
    changed
}

/// Passes on the warnings about containers that the policy `before` did not have.
pub fn pass_on_new_warnings(before: &Policy, after: &DesiredState, problems: &mut Problems) {
    for Container { name, device, .. } in after.containers.values() {
        let [old, new] = [before, after.policy()].map(|policy| {
            policy.container_rules.get(device).map_or(&[][..], |entry| &entry.warnings)
        });
        for warning in new.iter().filter(|warning| !old.contains(warning)) {
            problems.warn(Place::NOWHERE, format!("container `{name}`: {warning}"));
        }
    }
}

/// A container's rule is in every report, but in no policy that could be edited.
pub fn refuse_to_edit(policy: &Policy, name: &str) -> Result<(), Problems> {
    if policy.container_rules.values().flat_map(|entry| &entry.rule).any(|rule| rule.name == name) {
        let advice = "its limits come from its runtime, and change when that starts it again";
        refuse!("`{name}` is a container: {advice}");
    }
    Ok(())
}
