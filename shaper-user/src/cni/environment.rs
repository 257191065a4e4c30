//! What the runtime says in variables: what to do, and for which container.

use std::{env, path::PathBuf};

use shaper_policy::model::container::Endpoint;

use super::error::{Code, Error};

pub const COMMAND: &str = "CNI_COMMAND";

#[derive(Clone, Copy)]
pub enum Verb {
    Add,
    Del,
    Check,
    Gc,
    Status,
    Version,
}

impl Verb {
    pub fn read() -> Result<Self, Error> {
        Ok(match variable(COMMAND, |_| true)?.as_str() {
            "ADD" => Self::Add,
            "DEL" => Self::Del,
            "CHECK" => Self::Check,
            "GC" => Self::Gc,
            "STATUS" => Self::Status,
            "VERSION" => Self::Version,
            other => return Err(invalid(COMMAND, other)),
        })
    }

    /// The first version of the specification that has it.
    pub fn since(self) -> &'static str {
        match self {
            Self::Add | Self::Del | Self::Version => "0.1.0",
            Self::Check => "0.4.0",
            Self::Gc | Self::Status => "1.1.0",
        }
    }
}

pub fn endpoint(network: &str) -> Result<Endpoint, Error> {
    let is_device_name = |name: &str| {
        name.len() < nix::libc::IFNAMSIZ
            && !matches!(name, "." | "..")
            && !name.contains(|c: char| c.is_whitespace() || c == '/' || c == ':')
    };
    Ok(Endpoint {
        network: network.into(),
        id: variable("CNI_CONTAINERID", is_identifier)?,
        ifname: variable("CNI_IFNAME", is_device_name)?,
    })
}

pub fn namespace() -> Result<PathBuf, Error> {
    variable("CNI_NETNS", |_| true).map(Into::into)
}

pub fn name(endpoint: &Endpoint) -> Result<String, Error> {
    let arguments = env::var_os("CNI_ARGS").unwrap_or_default();
    name_from(&arguments.to_string_lossy(), &endpoint.id)
}

/// The pod's namespace and name, or else the container's id as runtimes print it.
fn name_from(arguments: &str, id: &str) -> Result<String, Error> {
    /// Leaves room for the device's name after it.
    const LONGEST_NAME: usize = 220;
    const SHORT_ID: usize = 12;
    let pairs = arguments.split(';').filter(|pair| !pair.is_empty());
    let pairs = pairs.map(|pair| pair.split_once('=').ok_or_else(|| invalid("CNI_ARGS", pair)));
    let pairs = pairs.collect::<Result<Vec<_>, _>>()?;
    let get = |key| pairs.iter().find(|it| it.0 == key && !it.1.trim().is_empty()).map(|it| it.1);
    let is_digest = id.len() == 64 && id.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mut name = match (get("K8S_POD_NAMESPACE"), get("K8S_POD_NAME")) {
        (Some(namespace), Some(pod)) => format!("{namespace}/{pod}"),
        (None, Some(pod)) => pod.into(),
        (_, None) if is_digest => id[..SHORT_ID].into(),
        (_, None) => id.into(),
    };
    name.truncate(name.floor_char_boundary(LONGEST_NAME));
    Ok(name)
}

/// The form of a network's name, and of a container's id.
pub fn is_identifier(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
}

fn variable(name: &str, is_valid: impl Fn(&str) -> bool) -> Result<String, Error> {
    let value = env::var_os(name).filter(|value| !value.is_empty());
    let value =
        value.ok_or_else(|| Code::InvalidEnvironment.because(format!("{name} is not set")))?;
    let text = value.to_str().filter(|text| is_valid(text));
    text.map(Into::into).ok_or_else(|| invalid(name, &value.to_string_lossy()))
}

fn invalid(name: &str, value: &str) -> Error {
    Code::InvalidEnvironment.because(format!("`{value}` is not valid in {name}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_container_goes_by_its_pod_or_else_by_its_id() {
        let digest = "0123456789abcdef".repeat(4);
        let long = format!("K8S_POD_NAME=x{}", "é".repeat(200));
        for (arguments, id, name) in [
            ("IgnoreUnknown=1;K8S_POD_NAMESPACE=shop;K8S_POD_NAME=web-0;", "a", "shop/web-0"),
            ("K8S_POD_NAME=web", "a", "web"),
            ("K8S_POD_NAMESPACE=shop;K8S_POD_NAME=", &digest, "0123456789ab"),
            ("", "default-my-container", "default-my-container"),
            (&long, "a", &format!("x{}", "é".repeat(109))),
        ] {
            assert_eq!(name_from(arguments, id).unwrap(), name);
        }
        assert_eq!(name_from("web", "a").unwrap_err().code, Code::InvalidEnvironment);
    }
}
