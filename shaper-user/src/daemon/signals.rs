//! Turns signals and the events of devices and cgroups into tasks, and passes on what the programs log.

use std::sync::{Arc, mpsc::Sender};

use anyhow::Result;
use shaper_datapath::{Diagnostics, host::netlink, watch_readable};
use shaper_policy::syntax::values::OnExit;
use tokio::{
    signal::unix::{SignalKind, signal},
    sync::{Notify, oneshot},
};

use super::handle::{Handle, RescanFlag, Task};

/// Needs a tokio runtime to have been entered, like [`forward`].
pub fn watch(tasks: &Sender<Task>, rescan: RescanFlag) -> Result<()> {
    let signals: [(_, fn() -> Task); 4] = [
        (SignalKind::interrupt(), || Task::Stop(None)),
        (SignalKind::terminate(), || Task::Stop(None)),
        (SignalKind::user_defined2(), || Task::Stop(Some(OnExit::Keep))),
        (SignalKind::hangup(), || Task::Reload),
    ];
    for (kind, task) in signals {
        let (mut signal, tasks) = (signal(kind)?, tasks.clone());
        tokio::spawn(async move {
            while signal.recv().await.is_some() && tasks.send(task()).is_ok() {}
        });
    }
    let tasks = tasks.clone();
    Ok(netlink::watch(move || rescan.raise(&tasks))?)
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

/// One task at a time, however many cgroups change meanwhile.
pub async fn follow_cgroups(daemon: Handle, changed: Arc<Notify>) {
    loop {
        changed.notified().await;
        let (done, is_done) = oneshot::channel();
        daemon.tasks.send(Task::Reassert(done)).ok();
        is_done.await.ok();
    }
}
