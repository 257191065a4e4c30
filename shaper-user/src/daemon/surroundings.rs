//! Turns signals and device events into orders, and passes on what the programs log.

use std::{sync::mpsc::Sender, time::Duration};

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::handle::{Handle, Order, RescanFlag};
use crate::{
    datapath::{Diagnostics, netlink, watch_readable},
    policy::values::OnExit,
};

/// Needs a tokio runtime to have been entered, like [`forward`].
pub fn watch(orders: &Sender<Order>, rescan: RescanFlag) -> Result<()> {
    let signals: [(_, fn() -> Order); 4] = [
        (SignalKind::interrupt(), || Order::Stop(None)),
        (SignalKind::terminate(), || Order::Stop(None)),
        (SignalKind::user_defined2(), || Order::Stop(Some(OnExit::Keep))),
        (SignalKind::hangup(), || Order::Reload),
    ];
    for (kind, order) in signals {
        let (mut signal, orders) = (signal(kind)?, orders.clone());
        tokio::spawn(async move {
            while signal.recv().await.is_some() && orders.send(order()).is_ok() {}
        });
    }
    let orders = orders.clone();
    Ok(netlink::watch(move || rescan.raise(&orders))?)
}

pub fn forward(diagnostics: Diagnostics) -> Result<()> {
    let mut diagnostics = watch_readable(diagnostics)?;
    tokio::spawn(async move {
        while let Ok(mut ready) = diagnostics.readable_mut().await {
            ready.get_inner_mut().flush();
            ready.clear_ready();
        }
    });
    Ok(())
}

/// The image knows the ends of only so many periods, by a wall clock that may since have been set.
pub async fn follow_calendar(daemon: Handle) {
    loop {
        tokio::time::sleep(Duration::from_mins(10)).await;
        daemon.refresh_calendar();
    }
}
