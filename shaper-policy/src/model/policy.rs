//! A whole policy, and its rules and subscribers seen alike.

use std::{collections::BTreeMap, sync::Arc};

use foldhash::HashMap;
use shaper_common::abi::{
    compiled_policy::{CompiledAction, Header},
    id::Id,
    side::{Direction, Side},
};

use super::{
    action::ActionConfig,
    container::ContainerRule,
    fleet::Fleet,
    interface::Interface,
    nodes::NodeKeys,
    pool::Pool,
    roster::Roster,
    rule::Rule,
    schedule::Schedule,
    service::Service,
    settings::Settings,
    subscribers::{Origin, Subscriber, SubscriberFile},
};
use crate::syntax::{
    fields::Fields,
    files::Files,
    lists::Lists,
    problems::{Fault, suggest},
    sides::side_name,
    values::{Action, Directions, Net, Per, Switch},
};

/// A policy with no errors. Cloning it copies no rule and no subscriber.
#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub settings: Settings,
    pub fleet: Option<Fleet>,
    pub pools: Vec<Pool>,
    /// The index in `pools` of each name.
    pub pool_indices: Arc<HashMap<String, usize>>,
    /// The pools that come from networks, by name.
    pub nodes: Arc<HashMap<String, NodeKeys>>,
    pub interfaces: Vec<Interface>,
    pub rules: Vec<Arc<Rule>>,
    /// By name, with a key for each side's rate.
    pub plans: Arc<BTreeMap<String, Fields>>,
    pub schedules: Arc<Vec<Schedule>>,
    /// The remote addresses that a suspended subscriber may reach.
    pub while_suspended: Arc<Vec<Net>>,
    pub roster: Arc<Roster>,
    /// Those of the rows.
    pub services: Arc<Vec<Arc<Service>>>,
    /// By the subscriber's place in the roster.
    pub exceptions: BTreeMap<usize, Arc<Exception>>,
    /// The containers, by the name of their device. Only a policy that is in force has any, and their
    /// rules and interfaces are then among the others.
    pub container_rules: Arc<HashMap<String, ContainerRule>>,
    pub files: Files,
    pub lists: Lists,
}

/// Fields of one subscriber that differ from its row, or from the defaults if it has none.
#[derive(Debug)]
pub struct Exception {
    pub own: Fields,
    pub service: Service,
}

impl Exception {
    /// `suspended = false` is kept only where it lifts a suspension.
    pub fn new(
        mut own: Fields,
        service_of: impl Fn(&Fields) -> Result<Service, Fault>,
    ) -> Result<Self, Fault> {
        let lifted = own.suspended.take_if(|it| !it.0);
        let mut service = service_of(&own)?;
        if lifted.is_some() && service.config.is_suspended() {
            own.suspended = lifted;
            service = service_of(&own)?;
        }
        Ok(Self { own, service })
    }
}

/// A rule or a subscriber.
#[derive(Clone, Copy)]
pub struct PolicyEntry<'a> {
    pub name: &'a str,
    pub id: Id,
    pub fields: &'a Fields,
    pub config: &'a ActionConfig,
    pub direction: Directions,
    /// True for the entry of unlisted addresses. It has a subscriber's sides, and a bucket for each
    /// address as a rule would.
    pub is_unlisted: bool,
}

impl PolicyEntry<'_> {
    /// The sides that can see packets.
    pub fn sides(self) -> impl Iterator<Item = Side> {
        self.direction.each().map(Side::from)
    }

    /// Whether its sides are download and upload.
    pub fn has_subscriber_sides(self) -> bool {
        self.id.is_subscriber() || self.is_unlisted
    }

    pub fn side_name(self, side: Side) -> &'static str {
        side_name(self.has_subscriber_sides(), side)
    }
}

impl Rule {
    pub fn entry(&self) -> PolicyEntry<'_> {
        let Self { name, id, fields, config, conditions } = self;
        PolicyEntry {
            name,
            id: *id,
            fields,
            config,
            direction: conditions.direction,
            is_unlisted: false,
        }
    }
}

impl Policy {
    pub fn subscriber(&self, index: usize) -> PolicyEntry<'_> {
        self.entry_of(&self.roster.subscribers[index], self.exceptions.get(&index))
    }

    pub fn service(&self, index: usize) -> &Service {
        self.service_under(&self.roster.subscribers[index], self.exceptions.get(&index))
    }

    fn service_under<'a>(
        &'a self,
        subscriber: &Subscriber,
        exception: Option<&'a Arc<Exception>>,
    ) -> &'a Service {
        match exception {
            Some(exception) => &exception.service,
            None => &self.services[subscriber.service.expect("it has a row")],
        }
    }

    fn entry_of<'a>(
        &'a self,
        subscriber: &'a Subscriber,
        exception: Option<&'a Arc<Exception>>,
    ) -> PolicyEntry<'a> {
        let Service { fields, config, .. } = self.service_under(subscriber, exception);
        PolicyEntry {
            name: &subscriber.name,
            id: subscriber.id,
            fields,
            config,
            direction: Directions::Both,
            is_unlisted: subscriber.origin == Origin::Unlisted,
        }
    }

    /// The rules in order, then the subscribers.
    pub fn entries(&self) -> impl Iterator<Item = PolicyEntry<'_>> {
        // Each change takes several passes over them, so exceptions are not looked up one by one.
        let mut exceptions = self.exceptions.iter().peekable();
        let subscribers = self.roster.subscribers.iter().enumerate().map(move |(index, it)| {
            self.entry_of(it, exceptions.next_if(|next| *next.0 == index).map(|next| next.1))
        });
        self.rules.iter().map(|rule| rule.entry()).chain(subscribers)
    }

    /// The ids of [`Self::entries`], in the same order.
    pub fn ids(&self) -> impl Iterator<Item = Id> {
        let (rules, subscribers) =
            (self.rules.iter().map(|it| it.id), self.roster.summaries.iter().map(|it| it.id));
        rules.chain(subscribers)
    }

    pub fn pool_index(&self, name: &str) -> Option<usize> {
        self.pool_indices.get(name).copied()
    }

    /// The pool of a rule or a subscriber.
    pub fn pool_of(&self, config: &ActionConfig) -> Option<usize> {
        self.pool_index(&config.extras.pool.as_ref()?.name)
    }

    /// The pool for a subscriber of `table` with this parent node, if that is known. A pool will do
    /// for a node, and a virtual node may have no pool above it.
    pub fn pool_for_node<'a>(
        &'a self,
        table: &'a SubscriberFile,
        id: &str,
        name: &str,
    ) -> Option<Option<&'a str>> {
        let node = table.network.as_ref().and_then(|network| network.pool_for(id, name));
        node.or_else(|| Some(Some(self.pool_indices.get_key_value(name)?.0.as_str())))
    }

    /// A pool, its parent, and so on up to the root.
    pub fn lineage(&self, pool: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(pool), |pool| self.pool_index(self.pools[*pool].parent()?))
    }

    /// Offers the likeliest pool for a name that none has.
    pub fn suggest_pool(&self, name: &str) -> String {
        let mut known = Vec::from_iter(self.pool_indices.iter());
        known.sort_unstable_by_key(|(_, index)| **index);
        suggest(name, known.into_iter().map(|(name, _)| name.as_str()))
    }

    /// The actions of all rules and subscribers. Some may come more than once.
    pub fn action_configs(&self) -> impl Iterator<Item = &ActionConfig> {
        self.rules.iter().map(|rule| &rule.config).chain(self.all_services().map(|it| &it.config))
    }

    /// Those of the rows, and those of the exceptions.
    pub fn all_services(&self) -> impl Iterator<Item = &Service> {
        self.services.iter().map(|it| &**it).chain(self.exceptions.values().map(|it| &it.service))
    }

    /// Whether any entry has any of these flags of a [`CompiledAction`].
    pub fn has(&self, flags: u32) -> bool {
        self.action_configs().any(|it| it.compiled[0].has(flags))
    }

    /// Whether a rule or a subscriber slows TCP down by its windows, or would if it did not only observe.
    pub fn clamps(&self, config: &ActionConfig) -> bool {
        let pool = self.pool_of(config).and_then(|pool| self.pools.get(pool));
        config.action == Action::Police
            && config.clamp_window.or(pool.and_then(|it| it.clamp_window)) != Some(Switch(false))
            && self.limits_bits(config)
    }

    pub fn is_of_a_container(&self, entry: PolicyEntry) -> bool {
        let device = entry.fields.interface.as_ref().and_then(|it| it.0.first());
        let container = device.and_then(|it| self.container_rules.get(&it.0));
        container.and_then(|it| it.rule.as_ref()).is_some_and(|rule| rule.id == entry.id)
    }

    /// Whether any `adapt_ping` is in force.
    pub fn pings_any(&self) -> bool {
        let of_rules = self.rules.iter().filter_map(|it| it.config.adaptation.as_deref());
        let of_pools = self.pools.iter().filter_map(|it| it.adaptation.as_ref());
        of_rules.chain(of_pools).any(|it| !it.pinged.is_empty())
    }

    pub fn has_quotas(&self) -> bool {
        self.has(CompiledAction::QUOTA)
    }

    /// Whether any rule or subscriber can delay a packet that goes this way on the interface.
    pub fn delays_at(&self, interface: &str, direction: Direction) -> bool {
        if let Some(rule) = self.only_rule_at(interface) {
            return rule.config.delays() && rule.conditions.direction.includes(direction);
        }
        let mut rules =
            self.rules.iter().filter(|rule| rule.config.delays()).map(|rule| &rule.conditions);
        let delays_in =
            |file: usize| self.all_services().any(|it| it.table == file && it.config.delays());
        let mut files = self.roster.tables.iter().enumerate();
        rules.any(|it| it.direction.includes(direction) && it.interfaces.include(interface))
            || files.any(|(file, it)| it.interfaces().include(interface) && delays_in(file))
    }

    /// A setting in which `other` differs, and that a running daemon cannot change.
    pub fn fixed_difference(&self, other: &Self) -> Option<&'static str> {
        let (ours, theirs) = (&self.settings, &other.settings);
        let differences = [
            ("max_flows", ours.max_flows != theirs.max_flows),
            ("max_quota_keys", ours.max_quota_keys != theirs.max_quota_keys),
            ("metrics", ours.metrics != theirs.metrics),
            ("web", ours.web != theirs.web),
            ("[fleet]", self.fleet.is_some() != other.fleet.is_some()),
        ];
        differences.into_iter().find(|it| it.1).map(|it| it.0)
    }

    /// Whether the rule of this name is that of a container.
    pub fn is_container(&self, name: &str) -> bool {
        self.container_rules.values().flat_map(|it| &it.rule).any(|rule| rule.name == name)
    }

    pub fn rule_index(&self, name: &str) -> Option<usize> {
        self.rules.iter().position(|rule| rule.name == name)
    }

    pub fn find_entry(&self, name: &str) -> Option<PolicyEntry<'_>> {
        let subscriber = self.roster.index_of(name).map(|index| self.subscriber(index));
        subscriber.or_else(|| Some(self.rules[self.rule_index(name)?].entry()))
    }

    /// The first section that an interface's name matches.
    pub fn interface(&self, name: &str) -> Option<&Interface> {
        self.interfaces.iter().find(|interface| interface.name.matches(name))
    }

    /// Whether any rule or subscriber can match a packet that goes this way on the interface.
    pub fn looks_at(&self, interface: &str, direction: Direction) -> bool {
        if let Some(rule) = self.only_rule_at(interface) {
            return rule.conditions.direction.includes(direction);
        }
        self.roster.tables.iter().any(|table| table.interfaces().include(interface))
            || self.rules.iter().any(|rule| {
                rule.conditions.direction.includes(direction)
                    && rule.conditions.interfaces.include(interface)
            })
    }

    /// The container's rule, if no `[[interface]]` names this device. Such a device is hooked only
    /// in the directions of that rule, so the policy's other rules do not reach it.
    pub(super) fn only_rule_at(&self, interface: &str) -> Option<&Rule> {
        self.container_rules.get(interface).filter(|entry| entry.is_apart)?.rule.as_deref()
    }

    pub fn reads_vlans(&self) -> bool {
        self.rules
            .iter()
            .any(|rule| rule.fields.vlan.is_some() || rule.config.scope.parts.contains(&Per::Vlan))
    }

    /// The flags of a [`Header`] that say what the programs have to do for it.
    pub fn needs(&self) -> u32 {
        let flag = |is_set: bool, flag: u32| if is_set { flag } else { 0 };
        let of_rule = |rule: &Rule| {
            let cgroups =
                |direction| rule.reads_cgroups() && rule.conditions.direction.includes(direction);
            flag(cgroups(Direction::Ingress), Header::CGROUPS_IN)
                | flag(cgroups(Direction::Egress), Header::CGROUPS_OUT)
                | flag(rule.conditions.meta.marks.is_some(), Header::MARKS)
                | flag(rule.fields.vni.is_some(), Header::TESTS_VNI)
                | flag(rule.fields.length.is_some(), Header::TESTS_LENGTH)
                | flag(rule.reads_vni() || rule.reads_rare_fields(), Header::METADATA)
        };
        let tunnels = flag(self.has_tunnels(), Header::TUNNELS);
        let metadata = self.rules.iter().fold(tunnels, |flags, rule| flags | of_rule(rule));
        metadata
            | flag(metadata != 0, Header::METADATA)
            | flag(self.follows_connections(), Header::CONNECTIONS)
    }

    pub fn has_bypass(&self) -> bool {
        self.interfaces.iter().any(|interface| interface.bypass)
    }

    pub fn has_tunnels(&self) -> bool {
        self.interfaces.iter().any(|interface| !interface.tunnels.is_empty())
    }
}
