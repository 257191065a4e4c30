//! Keeps who has changed what. Only its own thread and its readers wait for the disk.

use std::{
    collections::VecDeque,
    path::Path,
    sync::{Condvar, Mutex},
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use jiff::Timestamp;
use shaper_engine::report::changes::{Changes, Record};

use super::{
    author::Author,
    journal::{self, MOST_LINES},
    mutex::lock,
};
use crate::state::change_store::{ChangeStore, MOST_RECORDS};

/// A series of changes shares its writes.
const REST: Duration = Duration::from_secs(1);

pub struct ChangeLog {
    /// Held while records move to the disk, so that a reader finds each just once.
    store: Mutex<ChangeStore>,
    unsaved: Mutex<VecDeque<Record>>,
    has_grown: Condvar,
    save_error: Mutex<Option<String>>,
}

impl ChangeLog {
    pub fn new(data_dir: &Path) -> Self {
        Self {
            store: ChangeStore::new(data_dir).into(),
            unsaved: Mutex::default(),
            has_grown: Condvar::new(),
            save_error: Mutex::default(),
        }
    }

    /// Gives the record.
    pub fn add(&self, changes: &[String], author: &Author) -> Record {
        self.push(changes, author, false)
    }

    pub fn add_bans(&self, changes: &[String], author: &Author) {
        self.push(changes, author, true);
    }

    fn push(&self, changes: &[String], author: &Author, of_bans: bool) -> Record {
        let record = Record {
            time: Timestamp::now(),
            changes: changes.iter().take(MOST_LINES).cloned().collect(),
            count: changes.len(),
            of_bans,
            cause: author.to_string(),
            user: if let Author::User(user) = author { Some(*user) } else { None },
            operator: author.remote().and_then(|it| it.operator.clone()),
            token: author.holder().map(|it| it.name.clone()),
        };
        if !changes.is_empty() {
            let mut unsaved = lock(&self.unsaved);
            if unsaved.len() >= MOST_RECORDS {
                unsaved.pop_front();
            }
            unsaved.push_back(record.clone());
            self.has_grown.notify_one();
        }
        record
    }

    /// Adds one change, and tells the daemon's log of it too.
    pub fn report(&self, change: String, author: &Author) {
        tracing::info!("{change} ({author})");
        self.add(&[change], author);
    }

    /// The latest `top` that have `text` in them or in their cause, in any letter case.
    pub fn find(&self, text: &str, top: usize) -> Result<Changes> {
        let text = text.trim().to_lowercase();
        let is_wanted = |it: &Record| {
            it.changes.iter().chain([&it.cause]).any(|line| line.to_lowercase().contains(&text))
        };
        let (store, count) = (lock(&self.store), top.saturating_add(1));
        let unsaved = lock(&self.unsaved).clone();
        let mut changes = Vec::from_iter(unsaved.into_iter().rev().filter(is_wanted).take(count));
        changes.extend(store.latest(count - changes.len(), is_wanted)?);
        let has_more = changes.len() > top;
        changes.truncate(top);
        Ok(Changes { changes, has_more })
    }

    pub fn save_error(&self) -> Option<String> {
        lock(&self.save_error).clone()
    }

    /// For as long as the process lives.
    pub(super) fn keep_saving(&self) {
        loop {
            drop(self.has_grown.wait_while(lock(&self.unsaved), |it| it.is_empty()));
            self.save();
            thread::sleep(REST);
        }
    }

    /// What cannot be saved waits for the next try.
    pub(super) fn save(&self) {
        let store = lock(&self.store);
        let mut records = std::mem::take(&mut *lock(&self.unsaved));
        if records.is_empty() {
            return;
        }
        let saved = store.append(records.make_contiguous());
        let error = saved.context("the log of changes is not saved").err();
        if error.is_some() {
            let mut unsaved = lock(&self.unsaved);
            records.append(&mut unsaved);
            *unsaved = records.split_off(records.len().saturating_sub(MOST_RECORDS));
        }
        let (mut last, error) = (lock(&self.save_error), error.map(|it| format!("{it:#}")));
        journal::save(&last, &error, "the log of changes is saved again");
        *last = error;
    }
}
