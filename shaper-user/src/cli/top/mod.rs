//! `shaper top`. One channel brings keys and readings, so the screen never waits for the daemon.

mod draw;
mod state;

use std::{
    sync::{Arc, Mutex, mpsc},
    thread,
    time::Duration,
};

use anyhow::{Result, ensure};
use hyper::Method;
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, Event, KeyEvent},
};
use shaper_engine::report::live::{Focus, Screen};
use shaper_policy::syntax::quantity::Time;
use tokio::signal::unix::{SignalKind, signal};

use self::state::{State, UserAction};
use super::Global;
use crate::{
    api::client::{Client, Request, block_on},
    daemon::outcome::Outcome,
};

const PERIOD: Duration = Duration::from_secs(1);
/// Short, so that the first screen is there at once.
const FIRST_PERIOD: Duration = Duration::from_millis(200);

enum Message {
    Key(KeyEvent),
    Redraw,
    Reading(Box<Result<Screen>>),
    Said(String),
    Quit,
}

pub fn run(filter: String, global: &Global) -> Result<()> {
    ensure!(
        super::is_terminal() && !global.json,
        "`top` needs a terminal; `shaper stats --watch` does without"
    );
    let client = global.client()?;
    let mut state = State::new(std::env::var_os("NO_COLOR").is_none_or(|it| it.is_empty()));
    state.focus.filter = filter;
    state.take(Ok(read(&client, state.focus.clone(), FIRST_PERIOD)?));
    // This also restores the terminal on a panic.
    let mut terminal = ratatui::try_init()?;
    let outcome = show(&mut terminal, state, &client);
    ratatui::restore();
    outcome
}

/// Takes as long as the `period` over which the daemon measures the rates.
fn read(client: &Client, focus: Focus, period: Duration) -> Result<Screen> {
    client.ask(Request::get("top").query(&Focus { interval: Some(Time(period)), ..focus })?)
}

fn show(terminal: &mut DefaultTerminal, mut state: State, client: &Client) -> Result<()> {
    let (sender, messages) = mpsc::channel();
    let focus = Arc::new(Mutex::new(state.focus.clone()));
    listen(&sender);
    thread::spawn({
        let (sender, client, focus) = (sender.clone(), client.clone(), focus.clone());
        move || loop {
            let focus = focus.lock().map(|it| Focus::clone(&it)).unwrap_or_default();
            let reading = read(&client, focus, PERIOD);
            let pause = if reading.is_ok() { Duration::ZERO } else { PERIOD };
            sender.send(Message::Reading(Box::new(reading))).ok();
            thread::sleep(pause);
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
                None => focus.lock().iter_mut().for_each(|focus| focus.clone_from(&state.focus)),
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
