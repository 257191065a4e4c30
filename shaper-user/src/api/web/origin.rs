//! Tells the page's own requests from those that another site has made a browser send.

use axum::http::{
    HeaderMap, Method,
    header::{HOST, ORIGIN},
};

pub const FOREIGN: &str = "this request does not come from shaper's own page";

/// A change needs proof of its origin. A read needs only no proof against it, since another site
/// cannot see the answer.
pub fn is_trusted(method: &Method, headers: &HeaderMap) -> bool {
    let text = |name| headers.get(name).and_then(|it| it.to_str().ok());
    // Browsers send the first of these only over TLS and to loopback.
    match (text("sec-fetch-site"), text(ORIGIN.as_str())) {
        (Some("none"), _) | (None, None) => method.is_safe(),
        (Some(site), _) => site == "same-origin",
        (None, Some(origin)) => {
            origin.split_once("://").is_some_and(|(_, host)| Some(host) == text(HOST.as_str()))
        }
    }
}
