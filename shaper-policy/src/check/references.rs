//! Checks what rules and subscribers say about other parts of the policy.

use foldhash::HashMap;
use shaper_common::abi::{compiled_policy::axis::MARK_MASKS, side::Direction};

use super::shares::{IdleRequests, ShareRequest};
use crate::{
    compile::size,
    model::{
        conditions::Interfaces,
        meta,
        policy::{Policy, PolicyEntry},
        rule::Rule,
    },
    syntax::{
        files::Provenance,
        problems::{Place, Problems},
        values::{Glob, Hook, List, TunnelKind},
    },
};

/// Checks the references of one entry after another.
pub struct References<'a> {
    policy: &'a Policy,
    provenance: Provenance,
    /// The result of `forced_to_xdp` for each subscriber file, so that it is worked out once.
    xdp_of_files: HashMap<usize, Option<Glob>>,
    idle_requests: IdleRequests<'a>,
}

impl<'a> References<'a> {
    pub fn of(policy: &'a Policy, provenance: Provenance) -> Self {
        Self {
            policy,
            provenance,
            xdp_of_files: HashMap::default(),
            idle_requests: IdleRequests::default(),
        }
    }

    pub fn check_rule(
        &mut self,
        rule: &'a Rule,
        place_of: impl Fn(&str) -> Place,
        problems: &mut Problems,
    ) {
        let on_xdp = || self.forced_to_xdp(&rule.conditions.interfaces);
        check(self.policy, "rule", rule.entry(), on_xdp, &place_of, problems);
        let said = |cause: &str| format!("rule `{}`: {cause}", rule.name);
        if let Some(interface) = rule.needs_tc_ingress().then(on_xdp).flatten() {
            let cause = format!(
                "XDP knows no cgroup and no mark: give interface `{interface}` the hook `auto` or `tc`"
            );
            problems.error(place_of("direction"), said(&cause));
        }
        if rule.reads_vni() && !self.meets_tunnel_ids(&rule.conditions.interfaces) {
            let cause =
                "no packet has a `vni`, unless its [[interface]] has `tunnels` other than ipip";
            problems.warn(place_of("vni"), said(cause));
        }
        self.check_request(&ShareRequest::of_entry(rule.entry()), place_of, problems);
    }

    fn meets_tunnel_ids(&self, interfaces: &Interfaces) -> bool {
        self.policy.interfaces.iter().any(|section| {
            section.tunnels.iter().any(|tunnel| tunnel.kind != TunnelKind::Ipip)
                && interfaces.overlap(&Interfaces(Some(List(vec![section.name.clone()]))))
        })
    }

    pub fn check_request(
        &mut self,
        request: &ShareRequest<'a>,
        place_of: impl Fn(&str) -> Place,
        problems: &mut Problems,
    ) {
        if self.provenance == Provenance::New {
            request.check(self.policy, &place_of, problems);
            self.idle_requests.warn(self.policy, request, place_of, problems);
        }
    }

    /// `index` is the subscriber's index in the roster.
    pub fn check_subscriber(
        &mut self,
        index: usize,
        place: impl Fn() -> Place,
        problems: &mut Problems,
    ) {
        let policy = self.policy;
        let file = policy.roster.subscribers[index].table;
        let on_xdp = || {
            if !self.xdp_of_files.contains_key(&file) {
                let found = self.forced_to_xdp(&policy.roster.tables[file].interfaces());
                self.xdp_of_files.insert(file, found);
            }
            self.xdp_of_files[&file].clone()
        };
        let entry = policy.subscriber(index);
        check(policy, "subscriber", entry, on_xdp, |_| place(), problems);
        self.check_request(&ShareRequest::of_entry(entry), |_| place(), problems);
    }

    /// A pattern for some of `interfaces` whose first section gives them an XDP hook.
    fn forced_to_xdp(&self, interfaces: &Interfaces) -> Option<Glob> {
        let (sections, any) = (&self.policy.interfaces, List(vec![Glob("*".into())]));
        let globs = &interfaces.0.as_ref().unwrap_or(&any).0;
        let forced = sections.iter().enumerate().filter(|(_, section)| {
            self.provenance == Provenance::New
                && matches!(section.hook, Hook::Xdp | Hook::XdpGeneric)
        });
        forced.into_iter().find_map(|(index, section)| {
            let mut shared = globs.iter().filter_map(|glob| glob.shared_with(&section.name));
            shared.find(|names| !sections[..index].iter().any(|earlier| earlier.name.covers(names)))
        })
    }
}

fn check(
    policy: &Policy,
    kind: &str,
    PolicyEntry { name, config, direction, .. }: PolicyEntry,
    on_xdp: impl FnOnce() -> Option<Glob>,
    place_of: impl Fn(&str) -> Place,
    problems: &mut Problems,
) {
    if let Some(share) =
        config.extras.pool.as_ref().filter(|it| policy.pool_index(&it.name).is_none())
    {
        problems.error_with(|| {
            let hint = policy.suggest_pool(&share.name);
            let cause = format!("no [[pool]] is named `{}`; {hint}", share.name);
            (place_of("pool"), format!("{kind} `{name}`: {cause}"))
        });
    } else if config.delays()
        && direction.includes(Direction::Ingress)
        && let Some(interface) = on_xdp()
    {
        let cause =
            format!("XDP cannot delay: give interface `{interface}` the hook `auto` or `tc`");
        problems.error(place_of("action"), format!("{kind} `{name}`: {cause}"));
    }
}

pub fn check_size(policy: &Policy, place: Place, problems: &mut Problems) {
    let masks = meta::masks(policy.rules.iter().map(|rule| &rule.conditions.meta)).len();
    if masks > MARK_MASKS as usize {
        let cause =
            format!("the marks have {masks} different masks, over the limit of {MARK_MASKS}");
        problems.error(place, format!("{cause}; a mark with no mask counts as one of them"));
    } else if problems.error_count() == 0 && !size::fits(policy) {
        let cause =
            format!("the policy compiles to more than the limit of {} MiB", size::LIMIT_MIB);
        problems.error(place, format!("{cause}: {}", size::advice(policy)));
    }
}

pub fn warn_of_unknown_interfaces(
    policy: &Policy,
    rule: &Rule,
    place: &Place,
    problems: &mut Problems,
) {
    let named = rule.conditions.interfaces.0.iter().flat_map(|globs| &globs.0);
    for glob in named.filter(|glob| glob.is_literal() && policy.interface(&glob.0).is_none()) {
        let cause = format!("no [[interface]] section names `{glob}`; add one");
        problems.warn(place.clone(), format!("rule `{}`: {cause}", rule.name));
    }
}
