//! What `top` knows, and what keys do to that.

use std::{
    collections::{HashMap, VecDeque},
    time::Instant,
};

use anyhow::Result;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use serde_json::{Value as Json, json};
use shaper_engine::report::{
    flows::Flow,
    quotas::QuotaUse,
    stats::{RuleStats, Stats},
    status::Status,
};

pub const HISTORY: usize = 60;

pub struct Reading {
    pub at: Instant,
    pub status: Status,
    pub stats: Stats,
    pub flows: Vec<Flow>,
    pub quotas: Vec<QuotaUse>,
}

pub enum UserAction {
    Quit,
    Set { rule: String, fields: Json },
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum Pane {
    #[default]
    Flows,
    Pools,
    Quotas,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Order {
    #[default]
    Policy,
    Passing,
    Dropping,
}

/// What is being typed.
pub enum Prompt {
    Filter,
    Rate { rule: String, is_subscriber: bool, text: String },
}

#[derive(Default)]
pub struct State {
    pub reading: Option<Reading>,
    /// Bits a second, passed and dropped, by name.
    pub rates: HashMap<String, [f64; 2]>,
    /// The sums of those, the latest last.
    pub history: VecDeque<[f64; 2]>,
    pub trouble: Option<String>,
    pub said: String,
    pub in_colour: bool,
    pub paused: bool,
    pub pane: Pane,
    pub order: Order,
    pub filter: String,
    pub selected: usize,
    /// The rule whose flows are shown.
    pub opened: Option<String>,
    pub prompt: Option<Prompt>,
}

impl State {
    pub fn new(in_colour: bool) -> Self {
        Self { in_colour, ..Self::default() }
    }

    pub fn take(&mut self, reading: Result<Reading>) {
        self.trouble = reading.as_ref().err().map(|_| "no daemon answers; waiting for one".into());
        let Some(new) = reading.ok().filter(|_| !self.paused) else { return };
        if let Some(old) = &self.reading {
            let (before, seconds) = (old.stats.by_name(), (new.at - old.at).as_secs_f64());
            let rates = new.stats.rules.iter().filter_map(|RuleStats { name, total, .. }| {
                let growth = total.growth(Some(&before.get(name.as_str())?.total));
                Some((name.clone(), growth.map(|count| count.bits_per_second(seconds))))
            });
            self.rates = rates.collect();
            self.history.push_back(
                [0, 1].map(|verdict| self.rates.values().map(|rates| rates[verdict]).sum()),
            );
            self.history.drain(..self.history.len().saturating_sub(HISTORY));
        }
        self.reading = Some(new);
    }

    pub fn rates_of(&self, rule: &RuleStats) -> [f64; 2] {
        self.rates.get(&rule.name).copied().unwrap_or_default()
    }

    /// A rule also shows if the filter finds one of its flows.
    pub fn rules(&self) -> Vec<&RuleStats> {
        let with_flows = Vec::from_iter(self.flows().into_iter().map(|flow| &flow.rule));
        let all = self.reading.iter().flat_map(|reading| &reading.stats.rules);
        let mut rules =
            Vec::from_iter(all.filter(|rule| {
                rule.name.contains(&self.filter) || with_flows.contains(&&rule.name)
            }));
        if self.order != Order::Policy {
            rules.sort_by_key(|rule| {
                std::cmp::Reverse(
                    self.rates_of(rule)[usize::from(self.order == Order::Dropping)] as u64,
                )
            });
        }
        rules
    }

    pub fn flows(&self) -> Vec<&Flow> {
        let all = self.reading.iter().flat_map(|reading| &reading.flows);
        let opened = all.filter(|flow| self.opened.as_ref().is_none_or(|rule| *rule == flow.rule));
        let mut flows = Vec::from_iter(opened.filter(|it| {
            it.rule.contains(&self.filter) || it.key.to_string().contains(&self.filter)
        }));
        if self.order != Order::Policy {
            flows.sort_by_key(|it| {
                std::cmp::Reverse(if self.order == Order::Dropping {
                    it.dropped.bytes
                } else {
                    it.passed.bytes
                })
            });
        }
        flows
    }

    pub fn press(&mut self, key: KeyEvent) -> Option<UserAction> {
        if key.code == KeyCode::Char('c') && key.modifiers.contains(KeyModifiers::CONTROL) {
            return Some(UserAction::Quit);
        }
        self.said.clear();
        if let Some(prompt) = self.prompt.take() {
            return self.type_into(prompt, key.code);
        }
        let rules = self.rules();
        let last = rules.len().saturating_sub(1);
        let chosen =
            rules.get(self.selected.min(last)).map(|rule| (rule.name.clone(), rule.subscriber));
        match key.code {
            KeyCode::Char('q') => return Some(UserAction::Quit),
            KeyCode::Up | KeyCode::Char('k') => {
                self.selected = self.selected.min(last).saturating_sub(1)
            }
            KeyCode::Down | KeyCode::Char('j') => self.selected = last.min(self.selected + 1),
            KeyCode::Enter => (self.opened, self.pane) = (chosen.map(|it| it.0), Pane::Flows),
            KeyCode::Esc => (self.opened, self.filter) = (None, String::new()),
            KeyCode::Tab => {
                self.pane = [Pane::Pools, Pane::Quotas, Pane::Flows][self.pane as usize]
            }
            KeyCode::Char('s') => {
                self.order = [Order::Passing, Order::Dropping, Order::Policy][self.order as usize]
            }
            KeyCode::Char('p' | ' ') => self.paused = !self.paused,
            KeyCode::Char('/') => self.prompt = Some(Prompt::Filter),
            KeyCode::Char('r') => {
                self.prompt = chosen.map(|(rule, is_subscriber)| Prompt::Rate {
                    rule,
                    is_subscriber,
                    text: String::new(),
                })
            }
            _ => {}
        }
        None
    }

    fn type_into(&mut self, mut prompt: Prompt, key: KeyCode) -> Option<UserAction> {
        let text = match &mut prompt {
            Prompt::Filter => &mut self.filter,
            Prompt::Rate { text, .. } => text,
        };
        match key {
            KeyCode::Char(c) => text.push(c),
            KeyCode::Backspace => drop(text.pop()),
            KeyCode::Esc => text.clear(),
            _ => {}
        }
        match (key, prompt) {
            (KeyCode::Enter, Prompt::Rate { rule, is_subscriber, text }) if !text.is_empty() => {
                return Some(UserAction::Set {
                    rule,
                    fields: json!({if is_subscriber { "download" } else { "rate" }: text}),
                });
            }
            (KeyCode::Enter | KeyCode::Esc, _) => {}
            (_, prompt) => self.prompt = Some(prompt),
        }
        None
    }
}
