//! The channel on which the daemon's events reach their readers.

use std::sync::Arc;

use shaper_engine::report::events::Event;
use tokio::sync::broadcast;

/// A reader that falls behind by more than the backlog loses events, and holds nobody up.
#[derive(Clone)]
pub(super) struct Events(broadcast::Sender<Arc<Event>>);

pub type EventReceiver = broadcast::Receiver<Arc<Event>>;

impl Events {
    pub fn new() -> Self {
        const BACKLOG: usize = 1024;
        Self(broadcast::Sender::new(BACKLOG))
    }

    pub fn announce(&self, event: Event) {
        self.0.send(Arc::new(event)).ok();
    }

    pub fn subscribe(&self) -> EventReceiver {
        self.0.subscribe()
    }
}
