//! The program as a chained CNI plugin, in place of the reference plugin `bandwidth`. It keeps
//! nothing itself: it finds the host's end of the container's veth, and tells the daemon.

mod config;
mod environment;
mod error;
mod veth;

use std::{
    env,
    io::{self, Write},
    process::ExitCode,
};

use hyper::Method;
use serde_json::{Value as Json, json};
use shaper_engine::report::containers::ContainerStatus;
use shaper_policy::model::container::Container;

use self::{
    config::{Config, VERSIONS},
    environment::Verb,
    error::{Code, Error, OrCode, warn},
};
use crate::{
    api::{
        client::{NoDaemon, Request},
        containers::KeepBody,
    },
    daemon::outcome::Outcome,
};

/// Whether a container runtime has started this process.
pub fn is_called() -> bool {
    env::var_os(environment::COMMAND).is_some_and(|verb| !verb.is_empty())
}

/// A runtime reads the result and the error alike from stdout.
pub fn main() -> ExitCode {
    let input = config::read(io::stdin().lock());
    let asked = input.as_ref().ok().and_then(|input| input.get("cniVersion")?.as_str());
    let version = asked.unwrap_or(config::LATEST_VERSION).to_owned();
    let (output, status) = match answer(input, &version) {
        Ok(result) => (result, ExitCode::SUCCESS),
        Err(Error { code, message }) => {
            let error = json!({"cniVersion": version, "code": code as u32, "msg": message});
            (Some(error), ExitCode::FAILURE)
        }
    };
    let written = output.iter().try_for_each(|json| writeln!(io::stdout(), "{json}"));
    written.map_or(ExitCode::FAILURE, |()| status)
}

fn answer(input: Result<config::Object, Error>, version: &str) -> Result<Option<Json>, Error> {
    let verb = Verb::read()?;
    let config = || Config::new(input?, verb);
    match verb {
        Verb::Version => Ok(Some(json!({"cniVersion": version, "supportedVersions": VERSIONS}))),
        Verb::Add => add(&config()?).map(Some),
        Verb::Del => del(&config()?).map(|()| None),
        Verb::Check => check(&config()?).map(|()| None),
        Verb::Gc => gc(&config()?).map(|()| None),
        Verb::Status => status(&config()?).map(|()| None),
    }
}

fn add(config: &Config) -> Result<Json, Error> {
    if let Some(container) = wanted(config)? {
        let request = Request::new(Method::POST, "containers").body(&container)?;
        let Outcome { warnings, .. } = config.client()?.ask(request)?;
        warnings.0.iter().for_each(|warning| warn(&warning.message));
    }
    config.previous_result().cloned()
}

fn del(config: &Config) -> Result<(), Error> {
    let endpoint = environment::endpoint(&config.network)?;
    let request = Request::new(Method::DELETE, "containers");
    let request = request.named(&endpoint.network).named(&endpoint.id).named(&endpoint.ifname);
    remove(config, request)
}

/// Succeeds with no daemon. A failure would keep the runtime from deleting devices, and the next
/// daemon forgets the limits of devices that have gone.
fn remove(config: &Config, request: Request) -> Result<(), Error> {
    match config.client()?.ask::<Outcome>(request) {
        Err(error) if error.is::<NoDaemon>() => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}

fn check(config: &Config) -> Result<(), Error> {
    let Some(wanted) = wanted(config)? else { return Ok(()) };
    let all: Vec<ContainerStatus> = config.client()?.ask(Request::get("containers"))?;
    let found = all.into_iter().find(|it| it.container.endpoint == wanted.endpoint);
    let fault = match found {
        None => "the daemon has no limits for it".into(),
        Some(it) if it.container.index != wanted.index => "its limits are on another device".into(),
        Some(it) if it.container.limits != wanted.limits => "it has other limits".into(),
        Some(ContainerStatus { error: Some(error), .. }) => error,
        Some(it) if it.pool != wanted.limits.pool => it.warnings.join("; "),
        Some(_) => return Ok(()),
    };
    Err(Code::NotAsConfigured.because(format!("container `{}`: {fault}", wanted.name)))
}

/// With no list it removes nothing, since no container is known to be stale.
fn gc(config: &Config) -> Result<(), Error> {
    let Some(endpoints) = config.valid_endpoints()? else { return Ok(()) };
    let body = KeepBody { network: config.network.clone(), endpoints };
    remove(config, Request::new(Method::POST, "containers/keep").body(&body)?)
}

/// A failure marks the whole node as not ready. So it needs the daemon only if the network itself has
/// limits, and no container could start without one.
fn status(config: &Config) -> Result<(), Error> {
    if config.limits().ok().is_none_or(|limits| limits.is_empty()) {
        return Ok(());
    }
    let answer = config.client()?.ask::<Vec<ContainerStatus>>(Request::get("containers"));
    answer.map(drop).or_code(Code::NotAvailable)
}

/// `None` if the container is to have no limit, and so needs neither a veth nor the daemon.
fn wanted(config: &Config) -> Result<Option<Container>, Error> {
    let (endpoint, namespace) =
        (environment::endpoint(&config.network)?, environment::namespace()?);
    let (limits, result) = (config.limits()?, config.previous_result()?);
    if limits.is_empty() {
        return Ok(None);
    }
    let name = environment::name(&endpoint)?;
    let device = veth::host_end(&namespace, &endpoint.ifname, result)?;
    let (index, device) = (device.index, device.name);
    Ok(Some(Container { endpoint, name, device, index, limits, policed_because: None }))
}
