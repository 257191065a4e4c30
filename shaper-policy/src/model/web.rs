//! Where the daemon serves its page, and how that is kept private.

use std::{
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::Serialize;

use super::settings::Listen;
use crate::syntax::values::display_as_inner;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Web {
    #[serde(rename = "web", skip_serializing_if = "Option::is_none")]
    pub address: Option<Listen>,
    #[serde(rename = "web_certificate", skip_serializing_if = "Option::is_none")]
    pub certificate: Option<PathBuf>,
    #[serde(rename = "web_key", skip_serializing_if = "Option::is_none")]
    pub key: Option<PathBuf>,
    /// Where browsers find the page, if a proxy stands in front.
    #[serde(rename = "web_proxy", skip_serializing_if = "Option::is_none")]
    pub proxy: Option<Origin>,
}

impl Web {
    /// These settings, with those of `other` where they have none.
    pub fn or(self, other: Self) -> Self {
        Self {
            address: self.address.or(other.address),
            certificate: self.certificate.or(other.certificate),
            key: self.key.or(other.key),
            proxy: self.proxy.or(other.proxy),
        }
    }

    /// With its relative paths taken from `folder`.
    pub fn within(self, folder: &Path) -> Self {
        let [certificate, key] = [self.certificate, self.key].map(|it| Some(folder.join(it?)));
        Self { certificate, key, ..self }
    }

    pub fn check(&self) -> Result<(), String> {
        let is_private = self.certificate.is_some() || self.proxy.is_some();
        match self.address {
            _ if self.certificate.is_some() != self.key.is_some() => {
                Err("TLS needs both `web_certificate` and `web_key`".into())
            }
            None if is_private => Err("the page is off: give its address as `web`".into()),
            Some(Listen(address)) if !is_private && !address.ip().to_canonical().is_loopback() => {
                Err(format!(
                    "on {address}, tokens would cross the network as plain HTTP: use 127.0.0.1, \
                     give `web_certificate` and `web_key` for TLS, or name the proxy in front with `web_proxy`"
                ))
            }
            _ => Ok(()),
        }
    }
}

/// A scheme, a host and maybe a port.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Origin(pub String);

impl FromStr for Origin {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let origin = text.trim().trim_end_matches('/').to_lowercase();
        let host = origin.strip_prefix("https://").or(origin.strip_prefix("http://"));
        let is_allowed = |it: char| it.is_ascii_alphanumeric() || "-._:[]".contains(it);
        match host {
            Some(host) if host.chars().all(is_allowed) => Ok(Self(origin)),
            _ => Err(format!(
                "`{text}` is no URL of a whole site: write one like https://shaper.example.net"
            )),
        }
    }
}

display_as_inner!(Origin);

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn plain_http_stays_on_loopback_unless_a_proxy_is_named() {
        let on = |address: &str| Web { address: address.parse().ok(), ..Web::default() };
        for address in ["127.0.0.1:80", "127.1.2.3:80", "[::1]:80", "[::ffff:127.0.0.1]:80"] {
            assert_eq!(on(address).check(), Ok(()));
        }
        for address in ["0.0.0.0:80", "[::]:80", "192.0.2.1:80"] {
            assert!(on(address).check().unwrap_err().contains("plain HTTP"));
            assert_eq!(
                Web { proxy: "https://a.example/".parse().ok(), ..on(address) }.check(),
                Ok(())
            );
        }
        assert!(Web { key: Some("key".into()), ..on("[::1]:80") }.check().is_err());
        for url in ["a.example", "https://", "https://a.example/shaper", "ftp://a.example"] {
            assert!(url.parse::<Origin>().is_err(), "{url}");
        }
    }
}
