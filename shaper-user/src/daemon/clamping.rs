//! Watches for what keeps TCP from being clamped.

use std::time::Duration;

use shaper_engine::report::clamping::{Reading, Recent};
use tracing::warn;

use super::handle::Handle;

const PERIOD: Duration = Duration::from_secs(1);

pub async fn watch(daemon: Handle) {
    let mut recent = Recent::default();
    loop {
        let status = recent.add(Reading::of(&daemon.snapshot().view));
        let before = daemon.clamping.send_replace(status);
        let is_news = |warning: &&str| before.warnings().all(|it| it != *warning);
        status.warnings().filter(is_news).for_each(|warning| warn!("{warning}"));
        tokio::time::sleep(PERIOD).await;
    }
}
