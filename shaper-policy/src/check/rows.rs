//! Makes subscribers of the rows of one file.

use std::{path::Path, sync::Arc};

use foldhash::{HashMap, HashSet};
use shaper_common::abi::id::Id;

use crate::{
    model::{
        limits::MAX_SUBSCRIBERS,
        policy::Policy,
        roster::Roster,
        service::Service,
        subscribers::{Origin, Subscriber, SubscriberFile},
    },
    syntax::{
        csv::{columns::is_about_shares, row::Row, rows},
        fields::Fields,
        files::Provenance,
        problems::{Place, Problems},
        quantity::Rate,
        values::Name,
    },
};

/// What makes up a row's service: its rates, its other cells and the pool of its parent node.
type PlanCells<'a> = ([Option<Rate>; 2], Vec<(&'static str, String)>, Option<&'a str>);

pub struct RowReader<'a> {
    /// The policy so far: it has its pools and files, but no roster yet.
    policy: &'a Policy,
    table: (usize, &'a SubscriberFile),
    path: &'a Path,
    roster: &'a mut Roster,
    services: &'a mut Vec<Arc<Service>>,
    /// For each distinct service: its index in `services`, and a warning if its minimums had to
    /// change.
    plans: HashMap<PlanCells<'a>, (usize, Option<String>)>,
    /// The subscribers whose rows have no id.
    nameless: HashSet<usize>,
    unknown_parents: Vec<(usize, String)>,
    has_known_parents: bool,
}

impl<'a> RowReader<'a> {
    pub fn new(
        policy: &'a Policy,
        table: (usize, &'a SubscriberFile),
        path: &'a Path,
        roster: &'a mut Roster,
        services: &'a mut Vec<Arc<Service>>,
    ) -> Self {
        let (plans, nameless, unknown_parents) = Default::default();
        let has_known_parents = false;
        Self {
            policy,
            table,
            path,
            roster,
            services,
            plans,
            nameless,
            unknown_parents,
            has_known_parents,
        }
    }

    /// Reads the file. It skips each row for whose name `is_displaced` is true.
    pub fn read(
        mut self,
        is_displaced: impl Fn(&str) -> bool,
        provenance: Provenance,
        problems: &mut Problems,
    ) {
        let (path, errors, mut has_rows) = (self.path, problems.error_count(), false);
        // The names that rows with no id have taken, also where they are displaced.
        let mut fallback_names = HashSet::default();
        let context = (provenance, !self.policy.plans.is_empty());
        rows::read(path, &self.policy.files.0[path], context, problems, |mut row, problems| {
            has_rows = true;
            // Each such row is a circuit of its own, though another may have its name.
            if row.has_no_id
                && (!fallback_names.insert(row.name.clone())
                    || self.roster.index_of(&row.name).is_some())
            {
                let own = row.addresses.first().map_or(row.line.to_string(), ToString::to_string);
                row.name = format!("{} ({own})", row.name);
            }
            let line = row.line;
            if is_displaced(&row.name) {
                self.roster.displaced.insert(row.name);
            } else if let Err(why) = self.admit(row, problems) {
                problems.error(self.at(line), why);
            }
            self.roster.subscribers.len() <= MAX_SUBSCRIBERS + self.table.0
        });
        if !has_rows && errors == problems.error_count() {
            problems.warn(Place::new(path, None), "it has no subscribers: did its export fail?");
        }
        self.warn_of_parents(problems);
    }

    fn at(&self, line: usize) -> Place {
        Place::new(self.path, Some(line))
    }

    fn admit(&mut self, row: Row, problems: &mut Problems) -> Result<(), String> {
        let pool = self.pool_of(&row);
        if let Some(index) = self.roster.index_of(&row.name) {
            return self.extend(index, row, pool, problems);
        }
        let Row { name, circuit, devices, addresses, rates, extras, line, .. } = row;
        let plan = (rates, extras, pool);
        if !self.plans.contains_key(&plan) {
            let (service, warning) = self
                .service(fields_of(&plan)?, row.has_soft_minimums)
                .map_err(|why| format!("subscriber `{name}`: {why}"))?;
            self.plans.insert(plan.clone(), (self.services.len(), warning));
            self.services.push(service.into());
        }
        let (service, warning) = &self.plans[&plan];
        if let Some(warning) = warning {
            problems.warn_with(|| (self.at(line), format!("subscriber `{name}`: {warning}")));
        }
        let (id, table, origin) = (Id::of_subscriber(&name), self.table.0, Origin::Row { line });
        let service = Some(*service);
        let devices = devices.into();
        let index = self.roster.push(Subscriber {
            name,
            id,
            circuit,
            devices,
            addresses,
            table,
            origin,
            service,
        });
        self.nameless.extend(row.has_no_id.then_some(index));
        Ok(())
    }

    /// With a warning if its minimums had to change.
    fn service(
        &self,
        mut cells: Fields,
        has_soft_minimums: bool,
    ) -> Result<(Service, Option<String>), String> {
        let of = |cells| Service::of_row(self.policy, self.table, cells).map_err(|it| it.1);
        let service = of(cells.clone())?;
        let mut fitted = service.fields.clone();
        let Some(warning) = has_soft_minimums.then(|| self.fit_minimums(&mut fitted)).flatten()
        else {
            let warning = service.warning.clone();
            return Ok((service, warning));
        };
        (cells.min_download, cells.min_upload) = (fitted.min_download, fitted.min_upload);
        Ok((of(cells)?, Some(warning)))
    }

    /// Gives more addresses to a subscriber that an earlier row named.
    fn extend(
        &mut self,
        index: usize,
        row: Row,
        pool: Option<&str>,
        problems: &mut Problems,
    ) -> Result<(), String> {
        let Row {
            name, circuit, devices, addresses, rates: [download, upload], extras, line, ..
        } = row;
        let (subscriber, first) = (&self.roster.subscribers[index], self.roster.place_of(index));
        let Some(service) = subscriber.service.filter(|_| first.file.is_some()) else {
            return Err(format!("the name `{name}` is that of unlisted addresses: choose another"));
        };
        let (shares, others): (Vec<_>, Vec<_>) =
            extras.into_iter().partition(|(field, _)| is_about_shares(field));
        let (shares, others) = (([None; 2], shares, pool), ([None; 2], others, None));
        let known = &self.services[service].fields;
        let agree = |new: Option<Rate>, old| new.is_none() || new == old;
        let refusal =
            |fault: &str| Err(format!("subscriber `{name}` {fault}, at {first}: keep one"));
        if subscriber.table != self.table.0 {
            return refusal("is in another file too");
        }
        if self.nameless.contains(&index) {
            return refusal("is also the name of a circuit with no id");
        }
        let other_plan = if !agree(download, known.download) || !agree(upload, known.upload) {
            Some("other rates")
        } else if !others.1.is_empty() && fields_of(&others)?.or(known) != *known {
            Some("another plan, pool, priority, quota or suspension")
        } else {
            None
        };
        let difference = match other_plan {
            // Without circuit ids, two customers may just have the same name.
            Some(what) if !row.is_libreqos => return refusal(&format!("has {what}")),
            None if !shares.1.is_empty() || pool.is_some() => {
                let mut fields = fields_of(&others)?.or(&fields_of(&shares)?).or(known);
                if row.has_soft_minimums {
                    self.fit_minimums(&mut fields);
                }
                let what =
                    if fields.pool == known.pool { "other shares" } else { "another parent" };
                (fields != *known).then_some(what)
            }
            other_plan => other_plan,
        };
        if let Some(what) = difference {
            let warning = format!("subscriber `{name}` has {what} at {first}, and that row counts");
            problems.warn(self.at(line), warning);
        }
        let subscriber = Arc::make_mut(&mut self.roster.subscribers[index]);
        subscriber.addresses.extend(addresses);
        subscriber.devices =
            std::mem::take(&mut subscriber.devices).into_iter().chain(devices).collect();
        subscriber.circuit = subscriber.circuit.take().or(circuit);
        Ok(())
    }

    /// The pool that stands for the row's parent node.
    fn pool_of(&mut self, Row { parent, parent_id, anchor_id, line, .. }: &Row) -> Option<&'a str> {
        let mut named =
            [parent, parent_id, anchor_id].into_iter().filter(|it| !it.is_empty()).peekable();
        named.peek()?;
        let find = |id: &str, name: &str| self.policy.pool_for_node(self.table.1, id, name);
        let found = find(parent_id, parent).or_else(|| find(anchor_id, ""));
        self.has_known_parents |= found.is_some();
        // LibreQoS writes `none` for a circuit with no parent.
        if let (None, Some(named)) = (found, named.find(|it| *it != "none")) {
            self.unknown_parents.push((*line, named.clone()));
        }
        found.flatten()
    }

    /// Lowers or removes a minimum that cannot be given, and gives a warning. It is no error, since
    /// the first release ignored LibreQoS's minimums and its policies must still open.
    fn fit_minimums(&self, fields: &mut Fields) -> Option<String> {
        let pool = fields.pool.as_ref().and_then(|pool| self.policy.pool_index(&pool.0));
        let pool = pool.and_then(|index| self.policy.pools.get(index));
        let mut warning = None;
        for minimum in [&mut fields.min_download, &mut fields.min_upload] {
            if let Some((asked, pool)) =
                minimum.zip(pool).filter(|(it, pool)| pool.unit() != it.unit)
            {
                let why = format!("is not in the unit of pool `{}`, and is not used", pool.name);
                (*minimum, warning) = (None, Some(format!("its minimum of {asked} {why}")));
            }
        }
        fields.lower_minimums(fields.rates().by_side(), true).or(warning)
    }

    fn warn_of_parents(&self, problems: &mut Problems) {
        let SubscriberFile { network, defaults, .. } = self.table.1;
        let Some((line, parent)) = self.unknown_parents.first() else { return };
        if !self.has_known_parents && network.as_ref().is_none_or(|it| it.nodes.is_empty()) {
            let advice = match network {
                Some(network) => format!("{} has none", network.path.display()),
                None => r#"add network = "network.json" to [[subscribers]]"#.into(),
            };
            let warning = format!("Parent Node has no effect, since `{parent}` is no pool or node");
            return problems.warn(self.at(*line), format!("{warning}: {advice}"));
        }
        let fate = defaults.pool.as_ref().map_or("no pool".into(), |it| format!("pool `{}`", it.0));
        for (line, parent) in &self.unknown_parents {
            problems.warn_with(|| {
                let cause = format!("parent node `{parent}` is unknown, so the row is in {fate}");
                (self.at(*line), format!("{cause}; {}", self.policy.suggest_pool(parent)))
            });
        }
    }
}

fn fields_of(([download, upload], cells, pool): &PlanCells) -> Result<Fields, String> {
    let pool = pool.map(|name| Name(name.into()));
    let mut fields = Fields { download: *download, upload: *upload, pool, ..Fields::default() };
    cells.iter().try_for_each(|(field, cell)| fields.set(field, &cell.as_str().into()))?;
    Ok(fields)
}
