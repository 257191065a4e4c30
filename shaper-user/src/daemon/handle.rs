//! How the rest of the process talks to the one thread that owns the daemon's state.

use std::{
    collections::HashMap,
    io::Write,
    os::unix::net::UnixStream,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering},
        mpsc::Sender,
    },
    time::Duration,
};

use anyhow::{Context, Result, ensure};
use shaper_common::abi::counters::HostCounter;
use shaper_engine::{
    clock,
    report::{
        attachment::Attachment,
        attacks::Attack,
        clamping::ClampingStatus,
        containers::ContainerStatus,
        events::Event,
        status::{Bypassed, FleetStatus, Refusal, Status, TemporaryStatus, WebStatus, waiting_for},
    },
    view::View,
};
use shaper_policy::{
    Policy,
    model::pool::Pool,
    syntax::{fields::Patch, quantity::Time, values::OnExit},
};
use tokio::sync::{oneshot, watch};

use super::{
    author::{Author, Forbidden},
    bans::Bans,
    change_log::ChangeLog,
    defence::Defence,
    edit::{Edit, PolicyEdit},
    events::{EventReceiver, Events},
    history::History,
    outcome::Outcome,
    quota_sync::QuotaSync,
    tokens::Tokens,
    unrestored::Unrestored,
};
use crate::state::desired::{DesiredState, seconds_until};

pub struct Change {
    pub edit: Edit,
    pub dry_run: bool,
    pub confirm_within: Option<Time>,
    pub author: Author,
    /// `None` for a change that a signal has asked for.
    pub caller: Option<Caller>,
}

impl Change {
    /// The id of the fleet's command that asks for it.
    pub(super) fn command(&self) -> Option<&String> {
        self.author.remote().map(|it| &it.command)
    }

    /// Whether a name is a subscriber's shows only under the policy that is about to change.
    pub(super) fn require_rights(&self, policy: &Policy) -> Result<(), Forbidden> {
        if self.confirm_within.is_some() {
            self.author.require_admin("`confirm_within`, which undoes later changes too,")?;
        }
        match &self.edit {
            // The texts of files would replace the lists of rules too.
            Edit::Policy(PolicyEdit::Set { name, files, .. }) if files.0.is_empty() => {
                self.author.require_right_to(name, policy)
            }
            Edit::Policy(PolicyEdit::AddSubscriber { name, .. }) => {
                self.author.require_right_to_name(name, policy)
            }
            Edit::Policy(PolicyEdit::RemoveSubscriber { .. }) => Ok(()),
            _ => self.author.require_admin("this change"),
        }
    }
}

/// The client that waits for an answer.
#[derive(Clone)]
pub enum Caller {
    Socket(Weak<UnixStream>),
    /// What the task of its request holds. The server drops that task when the client hangs up.
    Request(Weak<()>),
}

impl Caller {
    /// A client that has hung up has told its user of a failure, so its request must not be met.
    pub fn ensure_waiting(&self) -> Result<()> {
        let is_waiting = match self {
            // A write of no bytes fails once the client has hung up, even before the server's task
            // has noticed.
            Self::Socket(socket) => socket.upgrade().is_some_and(|it| (&*it).write(&[]).is_ok()),
            Self::Request(task) => task.strong_count() > 0,
        };
        ensure!(is_waiting, "its client has stopped waiting");
        Ok(())
    }
}

pub(super) enum Task {
    Change(Box<Change>, oneshot::Sender<Result<Outcome>>),
    /// Changes what the kernel has counted, which only the policy in force tells how to find.
    Adjust(Box<dyn FnOnce(&View) + Send>),
    Rescan,
    /// Puts the policy in force again, for cgroups that have come or gone, and then answers.
    Reassert(oneshot::Sender<()>),
    Reload,
    /// Calendar periods have to be worked out again.
    RefreshCalendar,
    /// With `None`, the policy's `on_exit` decides.
    Stop(Option<OnExit>),
}

/// All that readers need, so that they never wait for a change nor hold one up.
pub struct Snapshot {
    pub view: Arc<View>,
    pub attachments: Vec<Attachment>,
    pub(super) desired: DesiredState,
    pub(super) started: Duration,
    pub(super) pinned: bool,
}

#[derive(Clone)]
pub struct Handle {
    pub(super) tasks: Sender<Task>,
    pub(super) snapshots: watch::Receiver<Arc<Snapshot>>,
    pub(super) events: Events,
    pub quotas: Arc<QuotaSync>,
    pub bans: Arc<Bans>,
    pub defence: Arc<Defence>,
    pub clamping: watch::Sender<ClampingStatus>,
    pub history: Arc<History>,
    pub change_log: Arc<ChangeLog>,
    pub tokens: Arc<Tokens>,
    pub unrestored: Unrestored,
    pub refused_reload: watch::Sender<Option<Refusal>>,
    pub policy_save_error: watch::Sender<Option<String>>,
    /// The daemon is stopping, and takes its limits along.
    #[cfg_attr(not(feature = "fleet"), expect(dead_code))]
    pub is_leaving: Arc<AtomicBool>,
    /// Kept up by the fleet, if there is one.
    pub fleet: watch::Sender<Option<FleetStatus>>,
    /// Kept up by the web server, if there is one.
    pub web: watch::Sender<Option<WebStatus>>,
}

impl Handle {
    pub fn snapshot(&self) -> Arc<Snapshot> {
        self.snapshots.borrow().clone()
    }

    pub async fn wait_for(&mut self, condition: impl Fn(&Snapshot) -> bool) {
        if self.snapshots.wait_for(|snapshot| condition(snapshot)).await.is_err() {
            std::future::pending().await
        }
    }

    pub async fn wait_for_pool(&mut self, is_wanted: impl Fn(&Pool) -> bool) {
        self.wait_for(|it| it.view.policy.pools.iter().any(&is_wanted)).await
    }

    pub fn status(&self) -> Status {
        let snapshot = self.snapshot();
        let (policy, now) = (&snapshot.view.policy, clock::uptime());
        let layers = &snapshot.desired.layers;
        let status = Status {
            state: "running".into(),
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            uptime_seconds: (now - snapshot.started).as_secs(),
            pinned: snapshot.pinned,
            max_flows: policy.settings.max_flows,
            interfaces: snapshot.attachments.clone(),
            bypassed: Bypassed::read(&snapshot.view),
            waiting_for: waiting_for(policy, &snapshot.attachments),
            rules: policy.rules.iter().map(|rule| rule.as_ref().into()).collect(),
            subscribers: policy.roster.count(),
            containers: snapshot.containers(),
            temporary: snapshot.temporary(),
            live_changes: layers.live.count(&layers.base),
            refused_reload: self.refused_reload.borrow().clone(),
            policy_save_error: self.policy_save_error.borrow().clone(),
            confirm_within_seconds: snapshot.desired.seconds_to_confirm(now),
            fleet: self.fleet.borrow().clone(),
            quotas: self.quotas.status(),
            history: self.history.status(),
            not_restored: self.unrestored.list(),
            bans: self.bans.status(),
            clamping: *self.clamping.borrow(),
            adaptive: self.adaptive_rates(),
            attacks: self.attacks(),
            defence: self.defence.status(&snapshot.view),
            changes_save_error: self.change_log.save_error(),
            tokens_save_error: self.tokens.save_error(),
            web: self.web.borrow().clone(),
            warnings: Vec::new(),
        };
        Status { warnings: status.find_warnings(), ..status }
    }

    /// A failure shows until a later reload succeeds.
    pub fn note_reload(&self, failure: Option<&anyhow::Error>) {
        self.count(HostCounter::FailedReload, failure.is_some().into());
        self.refused_reload.send_replace(failure.map(|error| Refusal::of(error, false)));
    }

    /// Those that go on.
    pub fn attacks(&self) -> Vec<Attack> {
        self.defence.tracker().active()
    }

    pub fn announce(&self, event: Event) {
        self.events.announce(event);
    }

    pub fn events(&self) -> EventReceiver {
        self.events.subscribe()
    }

    pub fn count(&self, counter: HostCounter, times: u64) {
        self.snapshot().view.count(counter, times);
    }

    pub(super) fn refresh_calendar(&self) {
        self.tasks.send(Task::RefreshCalendar).ok();
    }

    pub async fn adjust<T: Send + 'static>(
        &self,
        adjust: impl FnOnce(&View) -> T + Send + 'static,
    ) -> Result<T> {
        let (reply, outcome) = oneshot::channel();
        self.tasks.send(Task::Adjust(Box::new(|view| drop(reply.send(adjust(view)))))).ok();
        outcome.await.context("the daemon is stopping")
    }

    /// Returns once the change is in force.
    pub async fn change(&self, change: Change) -> Result<Outcome> {
        let (reply, outcome) = oneshot::channel();
        self.tasks.send(Task::Change(Box::new(change), reply)).ok();
        outcome.await.context("the daemon is stopping")?
    }
}

/// Turns a storm of device events into one task at a time.
#[derive(Clone, Default)]
pub(super) struct RescanFlag(Arc<AtomicBool>);

impl RescanFlag {
    pub fn raise(&self, tasks: &Sender<Task>) {
        if !self.0.swap(true, Ordering::AcqRel) {
            tasks.send(Task::Rescan).ok();
        }
    }

    pub fn lower(&self) {
        self.0.swap(false, Ordering::AcqRel);
    }
}

impl Snapshot {
    /// The policy as a file would have it, without the rules of containers.
    pub fn written_policy(&self) -> &Policy {
        &self.desired.layers.effective
    }

    pub fn temporary(&self) -> Vec<TemporaryStatus> {
        let now = clock::uptime();
        let layers = &self.desired.layers;
        let rules = layers.expiries.iter().map(|(name, until)| (name, Patch::default(), *until));
        let changes = layers.temporary.iter().map(|it| (&it.name, it.patch.clone(), it.until));
        let all = rules.chain(changes).map(|(name, fields, until)| TemporaryStatus {
            rule: name.clone(),
            outlasts_reload: layers.base.is_subscriber_or_plan(name),
            fields,
            seconds_left: seconds_until(until, now),
        });
        all.collect()
    }

    /// The seconds until the next temporary change of each name ends.
    pub fn seconds_left(&self) -> HashMap<String, f64> {
        let (mut all, now) = (HashMap::new(), clock::uptime());
        for change in &self.desired.layers.temporary {
            let left = all.entry(change.name.clone()).or_insert(f64::INFINITY);
            *left = seconds_until(change.until, now).min(*left);
        }
        all
    }

    pub fn containers(&self) -> Vec<ContainerStatus> {
        ContainerStatus::all(&self.desired.containers, self.desired.policy(), &self.attachments)
    }
}
