//! What `top` knows, and what keys do to that.

use std::collections::VecDeque;

use anyhow::Result;
use ratatui::crossterm::event::{KeyCode, KeyEvent, KeyModifiers};
use serde_json::{Value as Json, json};
use shaper_engine::report::{
    flows::Flow,
    live::{BitRates, Focus, LiveRule, Order, Screen},
};

pub const HISTORY: usize = 60;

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

/// What is being typed.
pub enum Prompt {
    Filter,
    Rate { rule: String, is_subscriber: bool, text: String },
}

#[derive(Default)]
pub struct State {
    pub screen: Option<Screen>,
    /// The rates of all rules together, the latest last.
    pub history: VecDeque<BitRates>,
    pub trouble: Option<String>,
    pub said: String,
    pub in_colour: bool,
    pub paused: bool,
    pub pane: Pane,
    /// It applies to the screen at hand at once, and to all rules with the next reading.
    pub focus: Focus,
    pub prompt: Option<Prompt>,
}

impl State {
    pub fn new(in_colour: bool) -> Self {
        Self { in_colour, ..Self::default() }
    }

    pub fn take(&mut self, reading: Result<Screen>) {
        self.trouble = reading.as_ref().err().map(|_| "no daemon answers; waiting for one".into());
        let Some(screen) = reading.ok().filter(|_| !self.paused) else { return };
        self.history.push_back(screen.bit_rates);
        self.history.drain(..self.history.len().saturating_sub(HISTORY));
        self.screen = Some(screen);
    }

    /// Those at hand, and the place of the selected one among them.
    pub fn rules(&self) -> (Vec<&LiveRule>, usize) {
        let Some(screen) = &self.screen else { return (Vec::new(), 0) };
        let shows = self.focus.shows_rule(&screen.flows);
        // Only the daemon can search addresses and devices.
        let is_shown = |it: &&LiveRule| screen.filter == self.focus.filter || shows(&it.stats.name);
        let mut rules = Vec::from_iter(screen.rules.iter().filter(is_shown));
        rules.sort_by_key(|rule| self.focus.order.rank(rule.bit_rates));
        let last = rules.len().saturating_sub(1);
        (rules, self.focus.selected.saturating_sub(screen.skipped).min(last))
    }

    pub fn flows(&self) -> Vec<&Flow> {
        let all = self.screen.iter().flat_map(|screen| &screen.flows);
        let mut flows = Vec::from_iter(all.filter(|flow| self.focus.shows_flow(flow)));
        flows.sort_by_key(|it| {
            self.focus.order.rank([it.passed, it.dropped].map(|it| it.bytes as f64))
        });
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
        let (rules, place) = self.rules();
        let last = rules.len().saturating_sub(1);
        let chosen = rules.get(place).map(|it| (it.stats.name.clone(), it.stats.subscriber));
        let (skipped, focus) = (self.screen.as_ref().map_or(0, |it| it.skipped), &mut self.focus);
        match key.code {
            KeyCode::Char('q') => return Some(UserAction::Quit),
            KeyCode::Up | KeyCode::Char('k') => focus.selected = skipped + place.saturating_sub(1),
            KeyCode::Down | KeyCode::Char('j') => focus.selected = skipped + last.min(place + 1),
            KeyCode::Enter => (focus.opened, self.pane) = (chosen.map(|it| it.0), Pane::Flows),
            KeyCode::Esc => (focus.opened, focus.filter) = (None, String::new()),
            KeyCode::Tab => {
                self.pane = [Pane::Pools, Pane::Quotas, Pane::Flows][self.pane as usize]
            }
            KeyCode::Char('s') => {
                focus.order = [Order::Passing, Order::Dropping, Order::Policy][focus.order as usize]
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
            Prompt::Filter => &mut self.focus.filter,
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
