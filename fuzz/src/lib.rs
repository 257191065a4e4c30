//! What the fuzz targets for policies share.

use std::sync::Arc;

use shaper_policy::{
    Source, diff,
    syntax::files::{Files, Missing},
};

/// Whatever is accepted must print as a policy that means the same. Both lists and subscribers can
/// be read from the file `/rows`.
pub fn check(text: &str, rows: &str) {
    let files = Files([("/rows".into(), Arc::new(rows.to_owned().into()))].into());
    let read = |text: String| {
        Source { path: "/policy".into(), text: Arc::new(text.into()), files: files.clone() }
            .check(Missing::Refuse)
    };
    if let Ok((policy, _)) = read(text.into()) {
        let (again, _) = read(toml::to_string(&serde_json::json!(policy)).unwrap()).unwrap();
        assert!(diff::between(&policy, &again).is_empty());
    }
}
