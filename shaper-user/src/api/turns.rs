//! How many slow requests run at once. The socket and the web each have their own turns, so that
//! neither waits in line behind the other.

use std::{sync::Arc, thread};

use anyhow::Result;
use tokio::sync::{Semaphore, oneshot};

/// Readers of events never hang up, so they may have only half of the connections.
pub const MOST_READERS_OF_EVENTS: usize = 256;

#[derive(Clone)]
pub struct Turns {
    /// The history store serves one query at a time.
    pub history: Queue,
    /// Those who read all counters, or sample packets.
    pub watchers: Queue,
    /// Those who only sleep between a few counters.
    pub brief_watchers: Queue,
    /// One at a time, so that a stuck disk holds up only one thread.
    pub bans: Queue,
    pub scrapers: Queue,
    pub events: Arc<Semaphore>,
}

#[derive(Clone)]
pub struct Queue(Arc<Semaphore>);

impl Turns {
    pub fn new() -> Self {
        let queue = |count| Queue(Arc::new(Semaphore::new(count)));
        Self {
            history: queue(1),
            watchers: queue(8),
            brief_watchers: queue(64),
            bans: queue(1),
            scrapers: queue(1),
            events: Arc::new(Semaphore::new(MOST_READERS_OF_EVENTS)),
        }
    }
}

impl Queue {
    /// Runs slow work on a thread of its own, so that it takes none of those that other requests need.
    pub async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (turn, (sender, outcome)) = (self.0.clone().acquire_owned().await?, oneshot::channel());
        thread::Builder::new().spawn(move || {
            sender.send(work()).ok();
            drop(turn);
        })?;
        outcome.await?
    }
}
