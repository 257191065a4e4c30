//! `shaper demo --web`: a real daemon on the router of a small ISP.
//!
//! The router, the customers and the internet each have a network namespace with no name, and the
//! daemon's files lie in a mount of this process. So all of it goes with the process.

mod customers;
mod flood;
mod link;

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
};

use anyhow::{Context, Result};
use nix::{
    mount::{MsFlags, mount},
    sched::{CloneFlags, unshare},
    sys::signal::{Signal, raise},
};
use rtnetlink::RouteMessageBuilder;
use serde_json::json;
use shaper_datapath::{host, host::netlink::Netlink};
use shaper_engine::report::tokens::Role;
use shaper_policy::{
    Source,
    model::{settings::Listen, web::Web},
    syntax::files::Missing,
};
use tracing::error;

use self::{customers::CUSTOMERS, link::Link};
use super::{
    testbed::{FORGERS_NEIGHBOUR, in_new_namespace},
    tun,
};
use crate::{
    api::server::{self, Ports},
    cli::global::Global,
    daemon::{self, Start, author::Holder, handle::Handle},
    state::run_dir::RunDir,
};

/// All that the customers download comes from here.
const SERVER: Ipv4Addr = FORGERS_NEIGHBOUR;
/// The router's address towards the internet, which the floods are aimed at.
const PORTAL: Ipv4Addr = Ipv4Addr::new(198, 18, 0, 2);
const GATEWAY: Ipv4Addr = Ipv4Addr::new(100, 64, 0, 1);

pub fn run(global: &Global) -> Result<()> {
    host::requirements::check()?;
    // The one thing in the caller's namespace.
    let address = Some(Listen(SocketAddr::from((Ipv4Addr::LOCALHOST, 0))));
    let ports = Ports::bind(None, Web { address, ..Web::default() })?;
    let _router = host::enter_new_namespace()?;
    let folder = private_folder().context("cannot make a private folder")?;
    fs::write("/proc/sys/net/ipv4/ip_forward", "1").context("cannot turn forwarding on")?;

    let (internet, (server, flooder)) =
        host_with(&[SERVER], || Ok((customers::listen()?, flood::socket()?)))?;
    let addresses = Vec::from_iter(CUSTOMERS.iter().map(|it| it.address()));
    let (homes, namespace) =
        host_with(&addresses, || Ok(fs::File::open("/proc/thread-self/ns/net")?))?;
    let links = [
        Link::to_the_internet([tun::open("internet", &[PORTAL])?, internet]),
        Link::to_the_customers([tun::open("customers", &[GATEWAY])?, homes]),
    ];

    let sections = String::from_iter(CUSTOMERS.iter().map(|it| it.section()));
    let text = Arc::new((include_str!("policy.toml").to_owned() + &sections).into());
    let (policy, _) =
        Source { path: "demo".into(), text, files: Default::default() }.check(Missing::Refuse)?;
    let start = Start {
        run_dir: RunDir::new(Some(&folder.join("run")))?,
        data_dir: folder.join("data"),
        file: None,
        or_last_good: false,
        fleet: None,
        diagnose: false,
    };
    daemon::run(
        start,
        Ok(policy),
        |_| Ok(ports),
        |listeners, daemon, _| {
            server::serve(listeners, daemon.clone())?;
            keep_running(move || link::carry(links));
            keep_running(move || customers::serve(&server));
            keep_running(move || flood::now_and_then(&flooder));
            customers::start(&namespace)?;
            welcome(&daemon, global)
        },
    )
}

/// An empty folder that only this process sees.
fn private_folder() -> Result<PathBuf> {
    const NONE: Option<&Path> = None;
    let folder = std::env::temp_dir();
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount(NONE, "/", NONE, MsFlags::MS_REC | MsFlags::MS_SLAVE, NONE)?;
    mount(Some("demo"), &folder, Some("tmpfs"), MsFlags::empty(), Some("mode=0700"))?;
    Ok(folder)
}

/// Makes a host that sends everything into a tun device. Gives that device, and what `open` makes there.
fn host_with<T: Send>(
    addresses: &[Ipv4Addr],
    open: impl FnOnce() -> Result<T> + Send,
) -> Result<(fs::File, T)> {
    in_new_namespace(|| {
        let (device, netlink) = (tun::open("line", addresses)?, Netlink::open()?);
        let index = netlink
            .devices()?
            .iter()
            .find(|it| it.name == "line")
            .context("the device is gone")?
            .index;
        let route = RouteMessageBuilder::<Ipv4Addr>::new().output_interface(index).build();
        netlink.with(async |handle| handle.route().add(route).execute().await)?;
        Ok((device, open()?))
    })
}

/// A demo that has lost a part would mislead, so a failure stops it.
fn keep_running(work: impl FnOnce() -> Result<()> + Send + 'static) {
    thread::spawn(|| {
        if let Err(error) = work() {
            error!("the demo has failed: {error:#}");
            raise(Signal::SIGTERM).ok();
        }
    });
}

fn welcome(daemon: &Handle, global: &Global) -> Result<()> {
    let site = daemon.web.borrow().clone().context("the page is not served")?.url;
    let url = format!("{site}/login?link={}", daemon.tokens.add_link(Role::Admin)?.0);
    let token = daemon.tokens.add(Holder { name: "demo".into(), role: Role::Admin })?;
    global.report(&json!({"url": url, "token": token}), |_| {
        format!(
            "\nA small ISP runs until Ctrl-C. Open this link, which logs you in once:\n\n    {url}\n\n\
             Search for `mill`, which has bad Wi-Fi. The mast on the hill is full, and a flood comes now and then.\n\
             To log in again, or to use the API, the token is {token}\n"
        )
    })
}
