//! The section of a policy that joins a fleet.

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
};

use serde::{Serialize, Serializer};
use serde_json::Value as Json;
use url::Url;

use crate::syntax::{
    fields::{anchored, is_on},
    keys::keys,
    problems::Problems,
    section::Section,
    values::{FileName, List, Number, Switch, Value, display_as_inner},
};

keys! {
    struct FleetKeys {
        url: BrokerUrl,
        ca_file: FileName,
        node: Topic,
        subscribe: List<Topic>,
        accept_commands: Switch,
        share_bans: Switch,
        max_spooled_events: Number<1, 10_000_000>,
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Fleet {
    /// If `None`, the URL comes from the environment.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub url: Option<BrokerUrl>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ca_file: Option<PathBuf>,
    pub node: Topic,
    pub subscribe: Vec<Topic>,
    pub accept_commands: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub share_bans: bool,
    pub max_spooled_events: u32,
}

impl Fleet {
    pub fn read(section: &Section, folder: &Path, problems: &mut Problems) -> Option<Self> {
        let mut keys = FleetKeys::default();
        section.read(|key, json| keys.set(key, json), problems);
        if !cfg!(feature = "fleet") {
            problems
                .error(section.place.clone(), "this shaper was built without the feature `fleet`");
        }
        section.require("node", problems);
        if keys.node.as_ref().is_some_and(Topic::is_pattern) {
            problems.error(section.place_of("node"), "node: a name can have no * or #");
        }
        Some(Self {
            url: keys.url,
            ca_file: keys.ca_file.map(|name| anchored(folder, &name.0)),
            subscribe: keys.subscribe.map_or_else(|| vec![Topic("all".into())], |list| list.0),
            accept_commands: is_on(keys.accept_commands),
            share_bans: is_on(keys.share_bans),
            max_spooled_events: keys.max_spooled_events.map_or(100_000, |it| it.0),
            node: keys.node?,
        })
    }

    /// Whether `new` has the same settings. It may lack the password, as the output of `shaper
    /// config` does.
    pub fn satisfies(&self, new: &Self) -> bool {
        let shown = Self { url: self.url.as_ref().map(BrokerUrl::shown), ..self.clone() };
        new == self || *new == shown
    }
}

/// The broker's URL. Only [`BrokerUrl::with_password`] shows the password.
#[derive(Clone, PartialEq)]
pub struct BrokerUrl(Url);

impl BrokerUrl {
    /// Errors never quote `text`, which may hold a password.
    pub fn parse(text: &str) -> Result<Self, String> {
        const ADVICE: &str = "write it like amqps://USER:PASSWORD@HOST/VHOST, \
            and / ? # in a password as %2F %3F %23";
        let url = Url::parse(text).map_err(|why| format!("{why}; {ADVICE}"))?;
        // An `@` behind the host means that some of the password has been taken for a path.
        let is_misread = url[url::Position::BeforePath..].contains('@') || url.fragment().is_some();
        if !["amqp", "amqps"].contains(&url.scheme()) || !url.has_host() || is_misread {
            return Err(format!("this is no broker's URL; {ADVICE}"));
        }
        Ok(Self(url))
    }

    #[cfg(feature = "fleet")]
    pub fn with_password(&self) -> &str {
        self.0.as_str()
    }

    #[cfg(feature = "fleet")]
    pub fn has_password(&self) -> bool {
        self.0.password().is_some()
    }

    fn shown(&self) -> Self {
        let mut url = self.0.clone();
        url.set_password(None).expect("the URL has a host");
        Self(url)
    }
}

impl Value for BrokerUrl {
    fn read(json: &Json) -> Result<Self, String> {
        Self::parse(json.as_str().ok_or("expected one URL, in quotes")?)
    }

    fn write(&self) -> Json {
        self.to_string().into()
    }
}

impl fmt::Display for BrokerUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.shown().0.as_str())
    }
}

impl fmt::Debug for BrokerUrl {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl Serialize for BrokerUrl {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// Words with dots between them. In a pattern, `*` stands for one word and `#` for any number.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Topic(String);

impl Topic {
    /// AMQP allows 255 bytes, of which a queue's prefix or an event's kind takes some.
    const LONGEST: usize = 200;

    #[cfg(feature = "fleet")]
    pub fn any() -> Self {
        Self("#".into())
    }

    fn is_pattern(&self) -> bool {
        self.0.contains(['*', '#'])
    }

    #[cfg(feature = "fleet")]
    pub fn matches(&self, key: &str) -> bool {
        let words = Vec::from_iter(key.split('.'));
        // Whether the pattern so far can take exactly this many words.
        let mut takes = Vec::from_iter((0..=words.len()).map(|count| count == 0));
        for part in self.0.split('.') {
            let step = |count: usize| match (part, count.checked_sub(1)) {
                ("#", _) => takes[..=count].contains(&true),
                (_, Some(last)) => takes[last] && (part == "*" || part == words[last]),
                (_, None) => false,
            };
            takes = (0..=words.len()).map(step).collect();
        }
        takes[words.len()]
    }
}

impl FromStr for Topic {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let is_odd = |c: char| c.is_control() || c.is_whitespace() || "*#:/".contains(c);
        let is_word =
            |word| matches!(word, "*" | "#") || !(word.is_empty() || word.contains(is_odd));
        if text.len() > Self::LONGEST || !text.split('.').all(is_word) {
            // Without the text, which may be a URL in the wrong place.
            return Err(format!(
                "expected words with dots between them, such as eu.ams.edge1, in at most {} bytes; \
                 * and # stand only for whole words",
                Self::LONGEST
            ));
        }
        Ok(Self(text.into()))
    }
}

display_as_inner!(Topic);

#[cfg(all(test, feature = "fleet"))]
mod tests {
    use super::*;

    #[test]
    fn no_url_shows_its_password() {
        let url = BrokerUrl::parse("amqps://ann:s3c@ret@mq.example:5671/%2F").unwrap();
        assert_eq!(format!("{url} {url:?}"), ["amqps://ann@mq.example:5671/%2F"; 2].join(" "));
        for text in [
            "ann:s3cret@mq",
            "http://ann:s3cret@mq",
            "amqp://ann:s3cret@mq:port",
            "amqp://ann:12/s3cret@mq",
            "amqp://ann:12#s3cret@mq",
            "amqp://ann:s3cret",
        ] {
            assert!(!BrokerUrl::parse(text).unwrap_err().contains("s3c"), "{text}");
        }
    }

    #[test]
    fn patterns_match_as_a_topic_exchange_does() {
        let keys = ["eu", "eu.ams", "eu.ams.edge1", "us.ams"];
        for (pattern, expected) in [
            ("eu", [true, false, false, false]),
            ("eu.#", [true, true, true, false]),
            ("*.ams", [false, true, false, true]),
            ("#.ams.#", [false, true, true, true]),
            ("eu.*.*", [false, false, true, false]),
        ] {
            let pattern: Topic = pattern.parse().unwrap();
            assert_eq!(keys.map(|key| pattern.matches(key)), expected, "{pattern}");
        }
    }
}
