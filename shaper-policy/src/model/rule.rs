//! A checked rule.

use std::{path::Path, sync::Arc};

use shaper_common::abi::{compiled_policy::CompiledAction, id::Id, side::Direction};

use super::{action::ActionConfig, conditions::Conditions};
use crate::syntax::{
    addresses::Addresses,
    fields::{Fields, Role, is_on},
    files::{Files, Missing, Provenance},
    lists,
    lists::Lists,
    problems::{Place, Problems},
    values::{Directions, check_name},
};

#[derive(Debug)]
pub struct Rule {
    pub name: String,
    pub id: Id,
    pub fields: Fields,
    pub conditions: Arc<Conditions>,
    pub config: ActionConfig,
}

/// Where the lists that a rule names come from.
pub struct ListSource<'a> {
    pub files: &'a mut Files,
    pub lists: &'a mut Lists,
    pub missing: Missing,
    pub provenance: Provenance,
}

impl ListSource<'_> {
    /// Reads a list once. Its errors are reported only for the first rule that names it.
    fn get(
        &mut self,
        path: &Path,
        said: impl FnOnce(&str) -> (Place, String),
        problems: &mut Problems,
    ) -> Option<Addresses> {
        let read = || match self.files.fetch(path, self.missing) {
            Ok(file) => lists::read(path, &file.text, self.provenance, problems),
            Err(why) => {
                problems.error_with(|| said(&why));
                None
            }
        };
        self.lists.0.entry(path.into()).or_insert_with(read).clone()
    }
}

impl Rule {
    /// `place_of` tells where a field was written.
    pub fn check(
        name: &str,
        fields: Fields,
        mut source: ListSource,
        place_of: impl Fn(&str) -> Place,
        problems: &mut Problems,
    ) -> Option<Self> {
        let said = |message: &str| format!("rule `{name}`: {message}");
        let errors_before = problems.error_count();
        if let Err(why) = check_name(name) {
            problems.error(place_of("name"), why);
        }
        let by_side = [fields.download, fields.upload, fields.min_download, fields.min_upload];
        if by_side.iter().any(Option::is_some) {
            for field in fields.names_in(Role::Subscriber) {
                let instead = if field.starts_with("min_") {
                    "`min_rate`"
                } else {
                    "`rate` and `egress_rate`"
                };
                let advice =
                    format!("only subscribers and pools have `{field}`; a rule has {instead}");
                problems.error(place_of(field), said(&advice));
            }
        }
        for field in fields.names_in(Role::Plan) {
            problems.error(place_of(field), said(&format!("only subscribers have `{field}`")));
        }
        let [src_list, dst_list] = [("src_file", &fields.src_file), ("dst_file", &fields.dst_file)]
            .map(|(field, file)| {
                source.get(&file.as_ref()?.0, |why| (place_of(field), said(why)), problems)
            });
        let conditions = Conditions::new(&fields, src_list.as_ref(), dst_list.as_ref());
        if fields.egress_rate.is_some() && conditions.direction != Directions::Both {
            let advice =
                "`egress_rate` needs direction `both`; for one direction, `rate` is enough";
            problems.error(place_of("egress_rate"), said(advice));
        }
        let config = ActionConfig::of_rule(&fields)
            .map_err(|(field, why)| problems.error(place_of(field), said(&why)));
        let lacks_a_list = src_list.iter().chain(&dst_list).count() < fields.lists().count();
        if lacks_a_list || problems.error_count() > errors_before {
            return None;
        }
        let config = config.ok()?;

        // A list may be empty for now, but written conditions that exclude each other are a
        // mistake.
        if conditions.terms.is_empty() && fields.lists().next().is_none() {
            problems.warn(
                place_of("name"),
                said(&format!("matches nothing: {}", contradiction(&fields))),
            );
        }
        let (limits, action) =
            (config.action.limits(), format!("under action `{}`", config.action));
        for (field, is_idle, why) in [
            ("rate", fields.rate.is_some() && !limits, &*action),
            ("pool", fields.pool.is_some() && !limits, &action),
            ("quota", fields.quota.is_some() && !limits, &action),
            (
                "fair",
                is_on(fields.fair) && limits && config.scope.is_one_flow(),
                "while each flow has a bucket of its own: set `per`",
            ),
            (
                "ban_for",
                fields.ban_for.is_some() && fields.ban_after.is_none(),
                "with no `ban_after`",
            ),
            ("ban_after", fields.ban_after.is_some() && config.observe, "while the rule observes"),
            ("priority", fields.priority.is_some() && fields.pool.is_none(), "with no `pool`"),
            (
                "quota_then",
                fields.quota_then.is_some() && fields.quota.is_none(),
                "with no `quota`",
            ),
        ] {
            if is_idle {
                problems.warn(place_of(field), said(&format!("`{field}` has no effect {why}")));
            }
        }
        if fields.mark.is_some() && conditions.direction == Directions::Ingress {
            let risk = "nftables and iptables mark an incoming packet only after shaper has met it; \
                        for their marks, set direction `egress`";
            problems.warn(place_of("mark"), said(risk));
        }
        if super::ban::hits_bystanders(&fields, &config.scope) {
            let risk = "`ban_after` counts the drops of a limit that sources share, so a flood gets \
                        its victims banned: give the rule a `rate` with `per = \"src\"`";
            problems.warn(place_of("ban_after"), said(risk));
        }
        Some(Self {
            name: name.into(),
            id: Id::of_rule(name),
            fields,
            conditions: Arc::new(conditions),
            config,
        })
    }

    pub fn has_bucket_per_cgroup(&self) -> bool {
        self.config.compiled[0].has(CompiledAction::PER_CGROUP)
    }

    pub fn reads_cgroups(&self) -> bool {
        self.conditions.meta.asks_for_cgroup() || self.has_bucket_per_cgroup()
    }

    pub fn reads_vni(&self) -> bool {
        self.fields.vni.is_some() || self.config.compiled[0].has(CompiledAction::PER_VNI)
    }

    /// Programs have the axes of these only where a rule asks.
    pub fn reads_rare_fields(&self) -> bool {
        let Fields { tcp_flags, icmp_type, ttl, .. } = &self.fields;
        tcp_flags.is_some() || icmp_type.is_some() || ttl.is_some()
    }

    /// XDP comes before a packet has a mark, and cannot tell its socket's cgroup.
    pub fn needs_tc_ingress(&self) -> bool {
        self.conditions.direction.includes(Direction::Ingress)
            && (self.reads_cgroups() || self.conditions.meta.marks.is_some())
    }
}

fn contradiction(fields: &Fields) -> &'static str {
    if is_on(fields.fragment) && fields.has_ports() {
        "`fragment` does not go with ports; a rule for a port takes its later fragments too"
    } else if is_on(fields.fragment) && fields.reads_transport() {
        "only the first fragment has TCP flags or an ICMP type"
    } else if fields.proto.is_some() && (fields.reads_transport() || is_on(fields.tcp_syn)) {
        "only TCP and UDP have ports, only TCP has SYNs and flags, and only ICMP has types"
    } else {
        "its conditions exclude each other, or one is an empty list"
    }
}
