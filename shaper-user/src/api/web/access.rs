//! Lets a request in by its token, and by that token's role.

use std::sync::Arc;

use axum::{
    Extension,
    body::Body,
    extract::{MatchedPath, Request, State},
    http::{
        HeaderMap, HeaderName, Method, StatusCode,
        header::{AUTHORIZATION, CONNECTION, RETRY_AFTER, WWW_AUTHENTICATE},
    },
    middleware::Next,
    response::{IntoResponse, Response},
};
use futures_util::StreamExt;
use shaper_engine::report::tokens::Role;

use super::{Connection, Server, failures, login, origin};
use crate::{
    api::{
        peer::Peer,
        reply::{Reply, refuse},
        server::{LARGEST_BODY, answer, busy, read_body},
    },
    daemon::{author::Author, handle::Caller, tokens::Digest},
};

/// For all but an admin.
const LARGEST_SMALL_BODY: usize = 4_000_000;

const WRONG: &str = "the token is wrong, or has been removed";

/// A route that is not named here changes something, and is an admin's. Whether `support` means
/// one subscriber shows only when the change is made.
fn least_role(method: &Method, route: &str) -> Role {
    match (method.as_str(), route) {
        (_, "/v1/tokens") => Role::Admin,
        ("GET" | "HEAD", _) | (_, "/v1/session") => Role::View,
        ("PATCH", "/v1/rules/{name}")
        | ("PUT" | "DELETE", "/v1/subscribers/{name}")
        | ("POST", "/v1/quotas/grant" | "/v1/quotas/reset" | "/v1/bans" | "/v1/bans/lift") => {
            Role::Support
        }
        _ => Role::Admin,
    }
}

pub async fn admit(
    State(server): State<Arc<Server>>,
    Extension(connection): Extension<Arc<Connection>>,
    request: Request,
    next: Next,
) -> Reply {
    let (headers, tokens) = (request.headers(), server.daemon.tokens.clone());
    let (bearer, session) = (bearer(headers), login::cookie(headers));
    let is_by_cookie = bearer.is_none();
    let Some(digest) = bearer.or(session) else {
        return Ok(unknown("this needs a token, sent as `Authorization: Bearer TOKEN`"));
    };
    let Some(holder) = tokens.holder(&digest) else {
        return Ok(match server.failures.admit(connection.from, digest) {
            true => unknown(WRONG),
            false => too_many(refuse(StatusCode::TOO_MANY_REQUESTS, failures::TOO_MANY.into())),
        });
    };
    // A browser adds its cookie whichever site has asked.
    if is_by_cookie && !origin::is_trusted(request.method(), headers) {
        return Ok(refuse(StatusCode::FORBIDDEN, origin::FOREIGN.into()));
    }
    if !connection.take_seat(&server) {
        return Ok(busy().await);
    }
    let route = request.extensions().get::<MatchedPath>().map(|it| it.as_str().to_owned());
    if let Some(route) = &route {
        let method = request.method();
        holder.require(least_role(method, route), &format!("{method} {route}"))?;
    }

    let largest = if holder.role == Role::Admin { LARGEST_BODY } else { LARGEST_SMALL_BODY };
    let mut request = match read_body(largest, request).await {
        Ok(request) if tokens.holder(&digest).is_some() => request,
        Ok(_) => return Ok(unknown(WRONG)),
        Err(refusal) => return Ok(refusal),
    };
    let waiting = Arc::new(());
    let caller = Caller::Request(Arc::downgrade(&waiting));
    request.extensions_mut().insert(Peer { author: Author::Token(holder), caller });
    request.extensions_mut().insert(digest.clone());
    let response = answer(request, next).await;
    Ok(match route.as_deref() {
        // The one answer that never ends by itself.
        Some("/v1/events") => response.map(|body| {
            Body::from_stream(body.into_data_stream().take_until(tokens.revocation(digest)))
        }),
        _ => response,
    })
}

impl Connection {
    fn take_seat(&self, server: &Server) -> bool {
        let take = || server.seats.clone().try_acquire_owned().map(|seat| self.seat.set(seat));
        self.seat.get().is_some() || take().is_ok()
    }
}

fn bearer(headers: &HeaderMap) -> Option<Digest> {
    let (scheme, secret) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| Digest::of(secret.trim()))
}

/// A token that has been removed must not keep its seats.
const HANG_UP: [(HeaderName, &str); 1] = [(CONNECTION, "close")];

fn unknown(why: &str) -> Response {
    (HANG_UP, [(WWW_AUTHENTICATE, "Bearer")], refuse(StatusCode::UNAUTHORIZED, why.into()))
        .into_response()
}

pub fn too_many(response: Response) -> Response {
    (HANG_UP, [(RETRY_AFTER, failures::WINDOW.as_secs())], response).into_response()
}
