//! Tells the log and the readers of events what the daemon has done.

use std::collections::BTreeMap;

use serde_json::json;
use shaper_datapath::attach::hook_selection;
use shaper_engine::report::{
    attachment::{Attachment, Bypass},
    changes::Record,
    events::Event,
};
use shaper_policy::syntax::problems::Problems;
use tracing::{error, info, warn};

use super::{author::Author, change_log::ChangeLog, events::Events};

pub const MOST_LINES: usize = 20;

pub fn lines(mut lines: impl ExactSizeIterator<Item = String>) {
    lines.by_ref().take(MOST_LINES).for_each(|line| info!("{line}"));
    if lines.len() > 0 {
        info!("and {} more", lines.len());
    }
}

pub fn problems(problems: &Problems) {
    problems.0.iter().take(MOST_LINES).for_each(|it| warn!("{it}"));
}

/// Logs the first of a run of failed saves, and `recovery` at the end of that run.
pub fn save(last_error: &Option<String>, error: &Option<String>, recovery: &str) {
    match (last_error, error) {
        (None, Some(error)) => error!("{error}"),
        (Some(_), None) => info!("{recovery}"),
        _ => {}
    }
}

pub(super) fn changes(events: &Events, log: &ChangeLog, changes: &[String], author: &Author) {
    lines(changes.iter().map(|change| format!("{change} ({author})")));
    let Record { changes, count, cause, user, operator, token, .. } = log.add(changes, author);
    let reason = matches!(author, Author::Signal | Author::Daemon(_)).then_some(&cause);
    let details = json!({
        "changes": changes, "count": count,
        "user": user, "operator": operator, "token": token, "reason": reason,
    });
    let message = format!("{} ({cause})", changes.join("; "));
    events.announce(Event::new("policy_changed", message, details));
}

pub(super) fn attachments(events: &Events, before: &[Attachment], after: &[Attachment]) {
    let [earlier, current] = [before, after]
        .map(|all| BTreeMap::from_iter(all.iter().map(|it| ((it.index, &it.name), it))));
    for (_, name) in earlier.keys().filter(|key| !current.contains_key(key)) {
        let message = format!("{name}: no longer limited");
        info!("{message}");
        events.announce(Event::new("interface_removed", message, json!({"interface": name})));
    }
    for (key, new) in current {
        let old = earlier.get(&key);
        if old.is_none_or(|old| !old.is_hooked_like(new)) {
            attachment(events, new, old.is_none());
        }
        if let Some(bypass) = &new.bypass
            && old.is_none_or(|old| old.bypass != new.bypass)
        {
            self::bypass(events, &new.name, bypass);
        }
        let is_news = |warning: &&String| old.is_none_or(|old| !old.warnings.contains(warning));
        new.warnings.iter().filter(is_news).for_each(|warning| warn!("{}: {warning}", new.name));
    }
}

fn bypass(events: &Events, name: &str, bypass @ Bypass { active, why, .. }: &Bypass) {
    let message = format!("{name}: {bypass}");
    if *active {
        info!("{message}")
    } else {
        warn!("{message}")
    }
    let details = json!({"interface": name, "active": active, "why": why});
    events.announce(Event::new("bypass_changed", message, details));
}

fn attachment(
    events: &Events,
    new @ Attachment { name, hook, why, error, .. }: &Attachment,
    is_new: bool,
) {
    let details = json!({"interface": name, "hook": hook, "error": error});
    if let Some(error) = error {
        let message = format!("{name}: {error}");
        error!("{message}");
        events.announce(Event::new("interface_failed", message, details));
    } else {
        let (points, hook) = (new.points(), hook_selection::name(*hook));
        let message = format!("{name}: attached at {points} ({hook}: {why})");
        info!("{message}");
        if is_new {
            events.announce(Event::new("interface_added", message, details));
        }
    }
}
