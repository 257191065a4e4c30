//! `shaper top`. One channel brings keys and readings, so the screen never waits for the daemon.

mod draw;
mod state;

use std::{
    sync::{Arc, Mutex, mpsc},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use hyper::Method;
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyEvent},
};
use shaper_engine::report::{flows::Flows, quotas::Quotas};
use tokio::signal::unix::{SignalKind, signal};

use self::state::{Reading, State, UserAction};
use super::Global;
use crate::{
    api::{
        QuotaQuery, ReportQuery,
        client::{Client, Request, block_on},
    },
    daemon::outcome::Outcome,
};

const PERIOD: Duration = Duration::from_secs(1);
const ROWS: usize = 100;

enum Message {
    Key(KeyEvent),
    Redraw,
    Reading(Box<Result<Reading>>),
    Said(String),
    Quit,
}

pub fn run(global: &Global) -> Result<()> {
    ensure!(
        super::is_terminal() && !global.json,
        "`top` needs a terminal; `shaper stats --watch` does without"
    );
    let client = global.client()?;
    let mut state = State::new(std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty()));
    state.take(Ok(read(&client, None)?));
    // This also restores the terminal on a panic.
    let mut terminal = ratatui::try_init()?;
    let outcome = show(&mut terminal, state, &client);
    ratatui::restore();
    outcome
}

fn read(client: &Client, rule: Option<String>) -> Result<Reading> {
    let flows =
        client.ask::<Flows>(Request::get("flows").query(&ReportQuery { rule, top: Some(ROWS) })?);
    let quotas: Quotas = client.ask(
        Request::get("quotas").query(&QuotaQuery { top: Some(ROWS), ..QuotaQuery::default() })?,
    )?;
    let (status, stats) = (client.ask(Request::get("status"))?, client.ask(Request::get("stats"))?);
    // The rule that was opened may have been removed.
    Ok(Reading {
        at: Instant::now(),
        status,
        stats,
        flows: flows.unwrap_or_default().flows,
        quotas: quotas.quotas,
    })
}

fn show(terminal: &mut DefaultTerminal, mut state: State, client: &Client) -> Result<()> {
    let (sender, messages) = mpsc::channel();
    let opened = Arc::new(Mutex::new(None));
    listen(&sender);
    thread::spawn({
        let (sender, client, opened) = (sender.clone(), client.clone(), opened.clone());
        move || loop {
            thread::sleep(PERIOD);
            let rule = opened.lock().map(|it| Option::clone(&it)).unwrap_or_default();
            sender.send(Message::Reading(Box::new(read(&client, rule)))).ok();
        }
    });
    loop {
        terminal.draw(|frame| draw::all(frame, &state))?;
        match messages.recv()? {
            Message::Quit => return Ok(()),
            Message::Redraw => {}
            Message::Reading(reading) => state.take(*reading),
            Message::Said(text) => state.said = text,
            Message::Key(key) => match state.press(key) {
                Some(UserAction::Quit) => return Ok(()),
                Some(UserAction::Set { rule, fields }) => {
                    let (sender, client) = (sender.clone(), client.clone());
                    thread::spawn(move || {
                        let request =
                            Request::new(Method::PATCH, "rules").named(&rule).body(&fields);
                        let said = match request.and_then(|request| client.ask::<Outcome>(request))
                        {
                            Ok(outcome) => {
                                outcome.changes.into_iter().next().unwrap_or("no change".into())
                            }
                            Err(error) => format!("error: {error:#}"),
                        };
                        sender.send(Message::Said(said)).ok();
                    });
                }
                None => {
                    opened.lock().iter_mut().for_each(|opened| opened.clone_from(&state.opened))
                }
            },
        }
    }
}

/// A signal must end the loop and not the process, or the terminal would stay raw.
fn listen(sender: &mpsc::Sender<Message>) {
    let (keys, signals) = (sender.clone(), sender.clone());
    thread::spawn(move || {
        while let Ok(event) = event::read() {
            keys.send(if let Event::Key(key) = event {
                Message::Key(key)
            } else {
                Message::Redraw
            })
            .ok();
        }
        keys.send(Message::Quit).ok();
    });
    thread::spawn(move || {
        block_on(async {
            let [mut a, mut b, mut c] = [
                signal(SignalKind::terminate())?,
                signal(SignalKind::interrupt())?,
                signal(SignalKind::hangup())?,
            ];
            tokio::select! { _ = a.recv() => {}, _ = b.recv() => {}, _ = c.recv() => {} }
            signals.send(Message::Quit).ok();
            Ok(())
        })
    });
}
