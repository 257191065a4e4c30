//! The files of the page, which are part of the program.

use std::{
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::LazyLock,
};

use axum::{
    Router,
    http::{
        HeaderValue, StatusCode,
        header::{
            CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, REFERRER_POLICY,
            X_CONTENT_TYPE_OPTIONS, X_FRAME_OPTIONS,
        },
    },
    response::{Html, IntoResponse, Response},
    routing::get,
};

macro_rules! text {
    ($name:literal) => {
        include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/web/", $name))
    };
}

macro_rules! files {
    ($($name:literal),* $(,)?) => { &[$(($name, text!($name))),*] };
}

/// The paths that `app.js` draws.
pub const SCREENS: [&str; 7] =
    ["/", "/show", "/network", "/worst", "/attacks", "/attacks/{id}", "/changes"];

const FILES: &[(&str, &str)] = files![
    "api.js",
    "app.js",
    "chart.js",
    "dialog.js",
    "dom.js",
    "edits.js",
    "format.js",
    "page.js",
    "search.js",
    "widgets.js",
    "screens/attacks.js",
    "screens/bans.js",
    "screens/changes.js",
    "screens/history.js",
    "screens/network.js",
    "screens/overview.js",
    "screens/subject.js",
    "screens/worst.js",
    "style.css",
    "theme.css",
    "icon.svg",
];

/// It changes with the files, so a browser can keep them for good.
static FOLDER: LazyLock<String> = LazyLock::new(|| {
    format!("/static/{:x}/", BuildHasherDefault::<DefaultHasher>::new().hash_one(FILES))
});

/// Nothing runs or loads but these files, and no text can become markup.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
    connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'; \
    require-trusted-types-for 'script'";
/// The login page has no script, and has its style within it.
const LOGIN_POLICY: &str = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; \
    form-action 'self'; base-uri 'none'; frame-ancestors 'none'";

pub fn files() -> Router {
    FILES.iter().fold(Router::new(), |all, &(name, text)| {
        let kind = match name.rsplit('.').next() {
            Some("js") => "text/javascript; charset=utf-8",
            Some("css") => "text/css; charset=utf-8",
            _ => "image/svg+xml",
        };
        let headers =
            [(CONTENT_TYPE, kind), (CACHE_CONTROL, "private, max-age=31536000, immutable")];
        all.route(&format!("{}{name}", *FOLDER), get(move || async move { (headers, text) }))
    })
}

pub fn app() -> Response {
    // Or the browser would find each module only after the one that imports it.
    let modules = FILES.iter().filter(|it| it.0.ends_with(".js"));
    let links =
        modules.map(|(name, _)| format!(r#"<link rel="modulepreload" href="/static/{name}">"#));
    let page = text!("index.html").replace("<!-- modules -->", &String::from_iter(links));
    Html(page.replace("/static/", &FOLDER)).into_response()
}

/// `trouble` is HTML, and so never a visitor's text.
pub fn login(status: StatusCode, trouble: &'static str) -> Response {
    let page = text!("login.html").replace("/* theme */", text!("theme.css"));
    let page = page.replace("<!-- trouble -->", trouble);
    (status, [(CONTENT_SECURITY_POLICY, LOGIN_POLICY)], Html(page)).into_response()
}

/// Adds the headers that every response needs.
pub async fn protect(mut response: Response) -> Response {
    for (name, value) in [
        (CONTENT_SECURITY_POLICY, POLICY),
        (CACHE_CONTROL, "no-store"),
        (REFERRER_POLICY, "same-origin"),
        (X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (X_FRAME_OPTIONS, "DENY"),
    ] {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}
