//! `shaper events`.

use anyhow::{Result, bail};
use shaper_engine::report::events::Event;

use super::global::Global;
use crate::api::client::block_on;

pub fn run(global: &Global) -> Result<()> {
    block_on(async {
        let mut events = global.client()?.events().await?;
        while let Some(event) = events.next().await? {
            global.report(&event, Event::to_string)?;
        }
        bail!(
            "the daemon has stopped, or has given up on a reader that took nothing: `shaper status` tells which"
        )
    })
}
