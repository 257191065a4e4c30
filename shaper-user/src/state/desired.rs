//! What the daemon has been asked to enforce, now and after its deadlines. Nothing here has effects,
//! but schedules go by the wall clock.
//!
//! Every deadline is on the clock of [`shaper_engine::clock::uptime`].

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use shaper_datapath::host::topology::Topology;
use shaper_policy::{
    Policy,
    check::live::LiveChanges,
    model::container::{Container, Containers},
    syntax::{
        fields::Patch,
        files::Files,
        problems::{Place, Problems},
    },
};
use tracing::error;

#[derive(Clone)]
pub struct DesiredState {
    pub layers: Layers,
    /// What comes back, and when, unless the changes since are confirmed.
    pub fallback: Option<(Layers, Duration)>,
    /// The id of the fleet's last change. It is saved with that change, so that no crash can come
    /// between making it and knowing of it.
    pub last_command: Option<String>,
    /// They lie beside the layers, so that no change of those and no rollback takes them away.
    pub containers: Arc<Containers>,
    /// The schedules that held when `policy` was made.
    schedules: Vec<usize>,
    /// The layers' effective policy with those, and with the containers.
    policy: Arc<Policy>,
}

/// A base policy under temporary changes.
#[derive(Clone)]
pub struct Layers {
    /// The digest of the flags or files that it has grown from. A daemon that is started with
    /// those takes it over.
    pub origin: String,
    pub base: Arc<Policy>,
    /// How the subscribers and plans of the base differ from their files.
    pub live: Arc<LiveChanges>,
    /// When each rule from `add --for` leaves the base. Until then it is a rule like any other.
    pub expiries: Expiries,
    pub temporary: Vec<Temporary>,
    pub effective: Arc<Policy>,
}

pub type Expiries = BTreeMap<String, Duration>;

/// A change from `set --for`.
#[derive(Clone)]
pub struct Temporary {
    pub name: String,
    pub patch: Patch,
    pub files: Files,
    pub until: Duration,
}

impl Layers {
    /// An expiry or a temporary change that no longer fits the base ends.
    pub fn new(
        origin: &str,
        (base, live): (Arc<Policy>, Arc<LiveChanges>),
        mut expiries: Expiries,
        mut temporary: Vec<Temporary>,
    ) -> Self {
        expiries.retain(|name, _| base.rule_index(name).is_some());
        let mut effective = base.clone();
        temporary.retain(|change| {
            let policy = effective.set(&change.name, &change.patch, &change.files);
            !change.patch.0.is_empty()
                && policy.map(|(policy, _)| effective = Arc::new(policy)).is_ok()
        });
        Self { origin: origin.into(), base, live, expiries, temporary, effective }
    }

    pub fn of(origin: &str, policy: Policy) -> Self {
        Self::new(origin, (policy.into(), Arc::default()), Expiries::new(), Vec::new())
    }

    /// A policy that has been read again, with the changes to subscribers and plans that it does not overrule.
    pub fn carried_to(&self, origin: &str, filed: &Policy, warnings: &mut Problems) -> Self {
        let (base, live) = self.live.carry(&self.base, filed, warnings);
        let temporary = self.temporary.iter().filter_map(|it| {
            let patch = self.live.carry_patch((&it.name, &it.patch), &self.base, filed)?;
            let is_there = base.is_subscriber_or_plan(&it.name);
            if !is_there || patch.0.is_empty() {
                let why = "the files have changed, which ends the temporary change to";
                warnings.warn_with(|| (Place::NOWHERE, format!("{why} `{}`", it.name)));
            }
            is_there.then(|| Temporary { patch, ..it.clone() })
        });
        let temporary = temporary.collect();
        Self::new(origin, (base.into(), live.into()), Expiries::new(), temporary)
    }

    pub fn deadlines(&self) -> impl Iterator<Item = Duration> {
        self.temporary.iter().map(|change| change.until).chain(self.expiries.values().copied())
    }

    pub fn at(&self, now: Duration) -> Self {
        let mut base = self.base.clone();
        for (name, _) in self.expiries.iter().filter(|(_, until)| **until <= now) {
            base = Arc::new(base.remove(name).expect("only a rule of the base has an expiry").0);
        }
        let temporary = self.temporary.iter().filter(|change| change.until > now).cloned();
        Self::new(
            &self.origin,
            (base, self.live.clone()),
            self.expiries.clone(),
            temporary.collect(),
        )
    }
}

impl From<Layers> for DesiredState {
    fn from(layers: Layers) -> Self {
        Self::of(layers, None, None, Arc::default())
    }
}

impl DesiredState {
    #[cfg(test)]
    pub fn new(origin: &str, policy: Policy) -> Self {
        Layers::of(origin, policy).into()
    }

    pub fn of(
        layers: Layers,
        fallback: Option<(Layers, Duration)>,
        last_command: Option<String>,
        containers: Arc<Containers>,
    ) -> Self {
        let mut policy = layers.effective.clone();
        let schedules = policy.schedules_at(Timestamp::now());
        if !schedules.is_empty() {
            match policy.on_schedule(&schedules) {
                Ok(scheduled) => policy = scheduled.into(),
                Err(why) => error!("no schedule can be followed: {why}"),
            }
        }
        if !containers.is_empty() {
            policy = policy.with_containers(&containers).into();
        }
        Self { layers, fallback, last_command, containers, schedules, policy }
    }

    /// The same with the schedules that hold now, if those are others.
    pub fn rescheduled(&self) -> Option<Self> {
        let is_due = self.layers.effective.schedules_at(Timestamp::now()) != self.schedules;
        is_due.then(|| self.with_containers(self.containers.clone()))
    }

    /// Without the changes that await a confirmation.
    pub fn confirmed(&self) -> &Layers {
        self.fallback.as_ref().map_or(&self.layers, |(layers, _)| layers)
    }

    pub fn with_layers(&self, layers: Layers, fallback: Option<(Layers, Duration)>) -> Self {
        Self::of(layers, fallback, self.last_command.clone(), self.containers.clone())
    }

    pub fn with_containers(&self, containers: Arc<Containers>) -> Self {
        Self::of(self.layers.clone(), self.fallback.clone(), self.last_command.clone(), containers)
    }

    /// Without the containers whose devices have gone.
    pub fn among(&self, devices: &Topology) -> Self {
        let is_there = |container: &Container| has_its_device(container, devices);
        if self.containers.values().all(is_there) {
            return self.clone();
        }
        let mut containers = Containers::clone(&self.containers);
        containers.retain(|_, container| is_there(container));
        self.with_containers(Arc::new(containers))
    }

    /// The same, with a policy that the datapath has not seen and so compiles afresh.
    pub fn renewed(&self) -> Self {
        Self { policy: Arc::new(Policy::clone(&self.policy)), ..self.clone() }
    }

    /// What the kernel is to enforce.
    pub fn policy(&self) -> &Arc<Policy> {
        &self.policy
    }

    pub fn seconds_to_confirm(&self, now: Duration) -> Option<f64> {
        self.fallback.as_ref().map(|(_, deadline)| seconds_until(*deadline, now))
    }

    pub fn next_deadline(&self) -> Option<Duration> {
        self.layers.deadlines().chain(self.fallback.as_ref().map(|(_, deadline)| *deadline)).min()
    }

    pub fn is_rolled_back_at(&self, now: Duration) -> bool {
        self.fallback.as_ref().is_some_and(|(_, deadline)| *deadline <= now)
    }

    /// What is left once all deadlines up to `now` have passed.
    pub fn at(&self, now: Duration) -> Self {
        let (layers, fallback) = match &self.fallback {
            Some((layers, deadline)) if *deadline <= now => (layers, None),
            pending => (&self.layers, pending.clone()),
        };
        self.with_layers(layers.at(now), fallback)
    }
}

pub fn has_its_device(container: &Container, devices: &Topology) -> bool {
    devices.get(container.index).is_some_and(|device| device.name == container.device)
}

pub fn seconds_until(deadline: Duration, now: Duration) -> f64 {
    deadline.saturating_sub(now).as_millis() as f64 / 1000.0
}
