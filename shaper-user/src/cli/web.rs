//! `shaper web`, `shaper token`, and the flags that turn the page on.

use std::path::PathBuf;

use anyhow::Result;
use hyper::Method;
use jiff::{Timestamp, tz::TimeZone};
use shaper_engine::report::tokens::{Link, NewToken, Role, Tokens};
use shaper_policy::model::{
    settings::Listen,
    web::{Origin, Web},
};

use super::{
    global::Global,
    output::{Table, lines, say, say_all},
};
use crate::{
    api::{client::Request, tokens::RoleQuery},
    daemon::outcome::Outcome,
};

const HEADING: &str = "The web page";
const ROLES: &str = "view|support|admin";

#[derive(clap::Args)]
pub struct WebFlags {
    /// Serve the page and the API here, such as on 127.0.0.1:8080
    #[arg(long, value_name = "ADDRESS:PORT", help_heading = HEADING)]
    web: Option<Listen>,
    /// Serve them over TLS, with this chain of certificates in PEM
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    web_certificate: Option<PathBuf>,
    /// The certificate's private key, in PEM
    #[arg(long, value_name = "FILE", help_heading = HEADING)]
    web_key: Option<PathBuf>,
    /// The URL of a proxy in front; this allows plain HTTP beyond loopback
    #[arg(long, value_name = "URL", help_heading = HEADING)]
    web_proxy: Option<Origin>,
}

impl From<WebFlags> for Web {
    fn from(WebFlags { web, web_certificate, web_key, web_proxy }: WebFlags) -> Self {
        Self { address: web, certificate: web_certificate, key: web_key, proxy: web_proxy }
    }
}

#[derive(clap::Args)]
pub struct LinkArguments {
    /// What its user may do
    #[arg(long, value_name = ROLES, default_value = "admin")]
    role: Role,
}

impl LinkArguments {
    pub fn run(self, global: &Global) -> Result<()> {
        let request = Request::new(Method::POST, "links").query(&RoleQuery { role: self.role })?;
        global.report(&global.ask(request)?, |Link { url, role, seconds_left }| {
            let minutes = seconds_left / 60.0;
            say(format!("This link logs one browser in as `{role}`, within {minutes} minutes:"));
            url.clone()
        })
    }
}

#[derive(clap::Subcommand)]
pub enum TokenCommand {
    /// Make a token, and print it this once
    Add {
        /// Whose it is; the log of changes shows this name
        name: String,
        /// view changes nothing, support changes single subscribers and bans, admin may do all
        #[arg(long, value_name = ROLES)]
        role: Role,
    },
    /// List the tokens, without their secrets
    List,
    /// Remove a token, and log its browsers out at once
    Remove {
        /// As `shaper token list` has it
        name: String,
    },
}

impl TokenCommand {
    pub fn run(self, global: &Global) -> Result<()> {
        match self {
            Self::Add { name, role } => {
                let request = Request::new(Method::PUT, "tokens").named(&name);
                global.report(&global.ask(request.query(&RoleQuery { role })?)?, |it: &NewToken| {
                    say(format!(
                        "This is the token `{name}`. Keep it: shaper cannot show it again."
                    ));
                    it.token.clone()
                })
            }
            Self::List => global.report(&global.ask(Request::get("tokens"))?, list),
            Self::Remove { name } => {
                let outcome: Outcome =
                    global.ask(Request::new(Method::DELETE, "tokens").named(&name))?;
                say_all(&outcome.warnings);
                global.report(&outcome, |it| lines(it.changes.clone()))
            }
        }
    }
}

fn list(Tokens { tokens }: &Tokens) -> String {
    let time = |it: Timestamp| it.to_zoned(TimeZone::system()).strftime("%F %R").to_string();
    let rows = tokens.iter().map(|it| {
        let until = it.until.map(time).unwrap_or_default();
        [it.name.clone(), it.role.to_string(), time(it.created), until, it.sessions.to_string()]
    });
    match tokens.is_empty() {
        true => "there are no tokens: make one with `shaper token add NAME --role view`".into(),
        false => Table::of(["NAME", "ROLE", "MADE", "?ENDS", ">BROWSERS"], rows),
    }
}
