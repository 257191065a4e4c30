//! HTTP to a port within a namespace.

use std::time::Duration;

use serde_json::Value as Json;
use ureq::{
    Agent,
    http::{HeaderMap, Request},
};

use crate::net::Namespace;

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Json {
        serde_json::from_str(&self.text).unwrap_or_else(|_| panic!("{self:?}"))
    }

    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |it| it.to_str().unwrap())
    }
}

/// It follows no redirect.
pub fn request(
    host: &Namespace,
    method: &str,
    url: &str,
    headers: &[(&str, &str)],
    body: &str,
) -> Result<Answer, ureq::Error> {
    let config = Agent::config_builder().proxy(None).max_redirects(0).http_status_as_error(false);
    let agent = config.timeout_global(Some(Duration::from_secs(300))).build().new_agent();
    let head = Request::builder().method(method).uri(url);
    let head = headers.iter().fold(head, |head, (name, value)| head.header(*name, *value));
    host.within(|| {
        let response = match body {
            "" if ["GET", "HEAD", "DELETE"].contains(&method) => agent.run(head.body(())?),
            body => agent.run(head.body(body)?),
        };
        let (head, mut body) = response?.into_parts();
        let text = String::from_utf8_lossy(&body.read_to_vec()?).into_owned();
        Ok(Answer { status: head.status.as_u16(), headers: head.headers, text })
    })
}
