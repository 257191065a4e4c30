//! Looks after defended pools. With no daemon they still serve known sources first.

use std::time::Duration;

use shaper_common::abi::time::TICKS_PER_NS;
use shaper_engine::{attacks::PERIOD, clock::moment};
use tracing::warn;

use super::handle::Handle;

pub async fn watch(mut daemon: Handle) {
    loop {
        if daemon.attacks().is_idle() {
            daemon.wait_for_pool(|pool| pool.is_defended()).await;
        }
        let events = daemon.attacks().look(&daemon.snapshot().view, moment());
        for event in events {
            warn!("{}", event.message);
            daemon.announce(event);
        }
        tokio::time::sleep(Duration::from_nanos(PERIOD / TICKS_PER_NS)).await;
    }
}
