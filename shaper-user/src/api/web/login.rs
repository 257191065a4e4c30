//! The login page, and the cookie of a session. Each screen's URL shows that page to a stranger.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use axum::{
    Extension, Json, Router,
    body::{Body, to_bytes},
    extract::{Query, State},
    http::{
        HeaderMap, Method, StatusCode, Uri,
        header::{COOKIE, HOST, SET_COOKIE},
    },
    response::{IntoResponse, Redirect, Response},
    routing::get,
};
use cookie::{Cookie, SameSite};
use serde::Deserialize;
use tokio::{task::spawn_blocking, time::timeout};
use tracing::error;

use super::{Connection, Server, access::too_many, failures::TOO_MANY, origin, page};
use crate::{
    api::{peer::Peer, reply::Reply, server::READ_TIMEOUT},
    daemon::tokens::{Digest, SESSION_LASTS, Tokens},
};

const LARGEST_FORM: usize = 4096;
const WRONG_TOKEN: &str = "that token is wrong, or has been removed";
const SPENT_LINK: &str =
    "that link has been used, or is too old: run <code>shaper web</code> for a new one";

#[derive(Deserialize)]
struct Form {
    token: String,
}

#[derive(Deserialize)]
struct LinkQuery {
    link: Option<String>,
}

/// What a login needs of its request.
#[derive(axum::extract::FromRequestParts)]
#[from_request(state(Arc<Server>))]
struct Visitor {
    server: State<Arc<Server>>,
    connection: Extension<Arc<Connection>>,
    headers: HeaderMap,
}

type LogIn = fn(&Arc<Tokens>, &Digest) -> Result<Option<String>>;

pub fn routes() -> Router<Arc<Server>> {
    let login = Router::new().route("/login", get(by_link).post(by_form));
    page::SCREENS.iter().fold(login, |all, path| all.route(path, get(screen).post(by_form)))
}

async fn screen(visitor: Visitor) -> Response {
    if visitor.is_known() { page::app() } else { page::login(StatusCode::OK, "") }
}

async fn by_link(
    visitor: Visitor,
    method: Method,
    Query(LinkQuery { link }): Query<LinkQuery>,
) -> Response {
    // Those who only look at the headers must not use it up.
    match link.filter(|_| method == Method::GET) {
        Some(link) => visitor.log_in(&link, Tokens::log_in_by_link, "/", SPENT_LINK).await,
        None => page::login(StatusCode::OK, ""),
    }
}

async fn by_form(visitor: Visitor, uri: Uri, body: Body) -> Response {
    if !origin::is_trusted(&Method::POST, &visitor.headers) {
        return page::login(StatusCode::FORBIDDEN, origin::FOREIGN);
    }
    let body = timeout(READ_TIMEOUT, to_bytes(body, LARGEST_FORM)).await.ok().and_then(Result::ok);
    let Some(Form { token }) = body.and_then(|it| serde_urlencoded::from_bytes(&it).ok()) else {
        return page::login(StatusCode::BAD_REQUEST, WRONG_TOKEN);
    };
    let screen = uri.path_and_query().filter(|_| uri.path() != "/login");
    visitor.log_in(&token, Tokens::log_in, screen.map_or("/", |it| it.as_str()), WRONG_TOKEN).await
}

impl Visitor {
    fn is_known(&self) -> bool {
        cookie(&self.headers).is_some_and(|it| self.server.daemon.tokens.holder(&it).is_some())
    }

    async fn log_in(
        self,
        secret: &str,
        open: LogIn,
        next: &str,
        refusal: &'static str,
    ) -> Response {
        let (tokens, digest) = (self.server.daemon.tokens.clone(), Digest::of(secret.trim()));
        let tried = digest.clone();
        match spawn_blocking(move || open(&tokens, &tried)).await.map_err(Into::into).flatten() {
            Ok(Some(session)) => {
                let cookie = set_cookie(&self.server, &self.headers, session, SESSION_LASTS);
                (cookie, Redirect::to(next)).into_response()
            }
            // Such as a link from the browser's own history.
            Ok(None) if self.is_known() && refusal == SPENT_LINK => {
                Redirect::to(next).into_response()
            }
            Ok(None) if self.server.failures.admit(self.connection.from, digest) => {
                page::login(StatusCode::UNAUTHORIZED, refusal)
            }
            Ok(None) => too_many(page::login(StatusCode::TOO_MANY_REQUESTS, TOO_MANY)),
            Err(error) => {
                error!("web: nobody can log in: {error:#}");
                page::login(
                    StatusCode::INTERNAL_SERVER_ERROR,
                    "the daemon cannot log you in: its log says why",
                )
            }
        }
    }
}

pub async fn session(Extension(peer): Extension<Peer>) -> Response {
    Json(peer.author.holder()).into_response()
}

pub async fn log_out(
    State(server): State<Arc<Server>>,
    Extension(digest): Extension<Digest>,
    headers: HeaderMap,
) -> Reply {
    let tokens = server.daemon.tokens.clone();
    spawn_blocking(move || tokens.log_out(&digest)).await??;
    let cookie = set_cookie(&server, &headers, String::new(), Duration::ZERO);
    Ok((cookie, StatusCode::NO_CONTENT).into_response())
}

/// The digest of the session that a browser has sent.
pub fn cookie(headers: &HeaderMap) -> Option<Digest> {
    let lines = headers.get_all(COOKIE).into_iter().filter_map(|it| it.to_str().ok());
    let name = cookie_name(headers);
    let found = lines.flat_map(Cookie::split_parse).flatten().find(|it| it.name() == name)?;
    Some(Digest::of(found.value()))
}

/// Cookies know no ports, and two daemons may share a host name.
fn cookie_name(headers: &HeaderMap) -> String {
    let host = headers.get(HOST).and_then(|it| it.to_str().ok()?.parse::<Uri>().ok());
    host.and_then(|it| it.port_u16()).map_or("shaper".into(), |port| format!("shaper-{port}"))
}

fn set_cookie(
    server: &Server,
    headers: &HeaderMap,
    session: String,
    lasts: Duration,
) -> [(axum::http::HeaderName, String); 1] {
    // Not `Strict`, under which a link from a ticket would end at the login page.
    let cookie = Cookie::build((cookie_name(headers), session)).same_site(SameSite::Lax);
    let cookie = cookie.path("/").http_only(true).secure(server.is_secure);
    [(SET_COOKIE, cookie.max_age(lasts.try_into().unwrap_or_default()).to_string())]
}
