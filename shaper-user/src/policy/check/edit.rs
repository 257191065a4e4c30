//! Changes to one rule or subscriber. Each gives a new policy and leaves the old one as it was.

use std::{collections::HashSet, sync::Arc};

use serde_json::Value as Json;

use super::{
    hidden, overrides, placement,
    references::{self, References, Standing},
};
use crate::policy::{
    model::{
        limits::MAX_RULES,
        policy::{Exception, Policy},
        rule::{ListSource, Rule},
        subscribers::{Service, misplaced},
    },
    syntax::{
        fields::{Fields, Patch},
        files::{Files, Missing},
        lists::Ambiguity,
        problems::{Fault, Place, Problems},
    },
};

/// A changed policy, with warnings about the change.
pub type Edited = Result<(Policy, Problems), Problems>;

impl Policy {
    /// `files` holds the lists that the patch names.
    pub fn set(&self, name: &str, patch: &Patch, files: &Files) -> Edited {
        self.entry(name)?;
        let (mut policy, mut problems) = self.with_files(files)?;
        if let Some(index) = self.roster.index_of(name) {
            let own = self.exceptions.get(&index).map(|it| it.own.clone()).unwrap_or_default();
            let mut own = patch.applied_to(&own).map_err(Problems::of)?;
            // For a subscriber `rate` only stands in for the two, which its row most likely has.
            if let Some(rate) = own.rate.take() {
                for (field, value) in [("download", &mut own.download), ("upload", &mut own.upload)]
                {
                    if !patch.0.contains_key(field) {
                        *value = Some(rate);
                    }
                }
            }
            policy
                .make_exception(index, own)
                .map_err(|(_, why)| Problems::of(format!("subscriber `{name}`: {why}")))?;
            let mut references = References::of(&policy, Standing::New);
            references.check_subscriber(index, || Place::NOWHERE, &mut problems);
            let row = &self.roster.services[self.roster.subscribers[index].service].fields;
            for (field, _) in
                row.entries().iter().filter(|it| patch.0.get(it.0).is_some_and(Json::is_null))
            {
                let cure = format!(
                    "`{name}` has its `{field}` from here: edit the file and apply the policy"
                );
                problems.warn(self.roster.place_of(index), cure);
            }
        } else if let Some(index) = self.rule_index(name) {
            let fields = patch.applied_to(&self.rules[index].fields).map_err(Problems::of)?;
            policy.rules[index] = policy.check_rule(name, fields, &mut problems)?;
            let role = |it: &Self| (it.rules[index].config.action, it.rules[index].config.observe);
            if self.rules[index].conditions != policy.rules[index].conditions
                || role(self) != role(&policy)
            {
                policy.warn_of_rule(index, &mut problems);
            }
        }
        policy.finish(self, problems)
    }

    /// With no `before`, [`placement::insert`] finds its place. Adding it again changes nothing.
    pub fn add(&self, name: &str, fields: Fields, before: Option<&str>, files: &Files) -> Edited {
        let (mut policy, mut problems) = self.with_files(files)?;
        let position = before.map(|before| self.existing_rule(before)).transpose()?;
        if let Some(index) = self.rule_index(name)
            && self.rules[index].fields == fields
            && position.is_none_or(|position| index < position)
        {
            return policy.finish(self, problems);
        }
        if self.rule_index(name).or(self.roster.index_of(name)).is_some() {
            return Err(Problems::of(format!(
                "`{name}` exists already: change it with `shaper set`"
            )));
        }
        if self.rules.len() >= MAX_RULES {
            return Err(Problems::of(format!("the policy is at the limit of {MAX_RULES} rules")));
        }
        let rule = policy.check_rule(name, fields, &mut problems)?;
        let index = match position {
            Some(index) => {
                policy.rules.insert(index, rule);
                index
            }
            None => placement::insert(&mut policy.rules, rule),
        };
        policy.warn_of_rule(index, &mut problems);
        policy.finish(self, problems)
    }

    pub fn remove(&self, name: &str) -> Edited {
        let mut policy = self.clone();
        policy.rules.remove(self.existing_rule(name)?);
        policy.forget_unused_files();
        Ok((policy, Problems::default()))
    }

    fn finish(mut self, before: &Self, mut problems: Problems) -> Edited {
        self.forget_unused_files();
        // A rate may be retuned many times a second, and adds next to nothing to the size.
        let [old, new] = [before, &self].map(|it| it.rules.iter().map(|rule| &rule.conditions));
        if !old.eq(new) {
            references::check_size(&self, Place::NOWHERE, &mut problems);
        }
        problems.finish(self)
    }

    fn existing_rule(&self, name: &str) -> Result<usize, Problems> {
        self.entry(name)?;
        let cure = || {
            Problems::of(format!(
                "`{name}` is a subscriber, not a rule: edit its file and apply the policy"
            ))
        };
        self.rule_index(name).ok_or_else(cure)
    }

    fn check_rule(
        &mut self,
        name: &str,
        fields: Fields,
        problems: &mut Problems,
    ) -> Result<Arc<Rule>, Problems> {
        let (files, lists) = (&mut self.files, &mut self.lists);
        let source =
            ListSource { files, lists, missing: Missing::Refuse, ambiguity: Ambiguity::Refuse };
        let rule = Rule::check(name, fields, source, |_| Place::NOWHERE, problems);
        let rule = rule.ok_or_else(|| problems.clone().sorted())?;
        References::of(self, Standing::New).check_rule(&rule, |_| Place::NOWHERE, problems);
        Ok(Arc::new(rule))
    }

    fn warn_of_rule(&self, index: usize, problems: &mut Problems) {
        hidden::warn_around(&self.rules, index, problems);
        placement::warn_of_rivals(&self.rules, index, problems);
        overrides::warn(&self.roster, &self.rules[index..=index], |_| Place::NOWHERE, problems);
        references::warn_of_unknown_interfaces(self, &self.rules[index], &Place::NOWHERE, problems);
    }

    /// A list has one text for all the rules that name it, so a new text reaches them all.
    fn with_files(&self, files: &Files) -> Edited {
        let (mut policy, mut problems) = (self.clone(), Problems::default());
        for (path, file) in
            files.0.iter().filter(|(path, file)| self.files.0.get(*path) != Some(file))
        {
            if self.roster.tables.iter().any(|table| table.path == *path) {
                return Err(Problems::of(format!(
                    "{} holds subscribers: apply the policy to read it again",
                    path.display()
                )));
            }
            policy.files.0.insert(path.clone(), file.clone());
            policy.lists.0.remove(path);
            for (index, rule) in self.rules.iter().enumerate() {
                if rule.fields.lists().any(|list| list == path) {
                    policy.rules[index] =
                        policy.check_rule(&rule.name, rule.fields.clone(), &mut problems)?;
                }
            }
        }
        Ok((policy, problems))
    }

    pub(super) fn make_exception(&mut self, index: usize, own: Fields) -> Result<(), Fault> {
        if let Some(fault) = misplaced(&own).next() {
            return Err(fault);
        }
        let row = &self.roster.services[self.roster.subscribers[index].service].fields;
        let service = Service::new(own.or(row))?;
        if service.fields == *row {
            self.exceptions.remove(&index);
        } else {
            self.exceptions.insert(index, Arc::new(Exception { own, service }));
        }
        Ok(())
    }

    pub(super) fn forget_unused_files(&mut self) {
        let lists = self.rules.iter().flat_map(|rule| rule.fields.lists());
        let used: HashSet<_> =
            lists.chain(self.roster.tables.iter().map(|table| &table.path)).collect();
        self.files.0.retain(|path, _| used.contains(path));
        self.lists.0.retain(|path, _| used.contains(path));
    }
}
