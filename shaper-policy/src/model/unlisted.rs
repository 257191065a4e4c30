//! The plan for addresses that are in no row.
//!
//! They are one entry of the roster, which owns what no subscriber does. It has a bucket for each
//! address in the table of flows: by destination for download, and by source for upload.

use serde_json::Value as Json;
use shaper_common::abi::side::Side;

use super::{action::ActionConfig, scope::Scope};
use crate::syntax::{
    fields::{Fields, Role},
    problems::{Fault, Problems, fault},
    quantity::Rate,
    section::Section,
    values::{List, Net, Number, Per, Switch, Value},
};

/// The keys of a `[[subscribers]]` section that start with `unlisted`.
#[derive(Clone, Debug, PartialEq)]
pub struct Unlisted {
    pub addresses: List<Net>,
    download: Option<Rate>,
    upload: Option<Rate>,
    prefix6: Option<Number<0, 128>>,
}

impl Unlisted {
    pub const KEYS: [&str; 4] =
        ["unlisted", "unlisted_download", "unlisted_upload", "unlisted_prefix6"];

    pub fn read(section: &Section, problems: &mut Problems) -> Option<Self> {
        let [addresses, download, upload, prefix6] = Self::KEYS;
        if !Self::KEYS.iter().any(|key| section.has(key)) {
            return None;
        }
        let before = problems.error_count();
        let (download, upload) = (section.get(download, problems), section.get(upload, problems));
        let prefix6 = section.get(prefix6, problems);
        section.require(addresses, problems);
        let nets: List<Net> = section.get(addresses, problems)?;
        if let Some(all) = nets.0.iter().find(|net| net.0.prefix_len() == 0) {
            let cause = "takes the far end of each packet for a subscriber too";
            let message = format!("unlisted: {all} {cause}: name only your own networks");
            problems.error(section.place_of(addresses), message);
        }
        let unlisted = Self { addresses: nets, download, upload, prefix6 };
        (problems.error_count() == before).then_some(unlisted)
    }

    pub fn entries(&self) -> impl Iterator<Item = (&'static str, Json)> {
        let [download, upload] = [self.download, self.upload].map(|it| Some(it?.write()));
        let values =
            [Some(self.addresses.write()), download, upload, self.prefix6.map(|it| it.write())];
        Self::KEYS.into_iter().zip(values).filter_map(|(key, value)| Some((key, value?)))
    }

    /// It takes the section's defaults, but is promised no minimum and has no quota.
    pub fn fields(&self, defaults: &Fields) -> Fields {
        Fields {
            download: self.download.or(defaults.download),
            upload: self.upload.or(defaults.upload),
            prefix6: self.prefix6,
            min_rate: None,
            min_download: None,
            min_upload: None,
            quota: None,
            quota_then: None,
            quota_reset_day: None,
            quota_timezone: None,
            plan: None,
            suspended: None,
            burst_download: None,
            burst_upload: None,
            burst_for: None,
            burst_amount: None,
            ..defaults.clone()
        }
    }
}

pub fn config(fields: &Fields) -> Result<ActionConfig, Fault> {
    // The kernel would keep a quota for each side's key, and not one for both.
    if fields.quota.is_some() {
        fault!("quota", "unlisted addresses cannot have a quota");
    }
    if let Some(field) = fields.names_in(Role::Plan).next() {
        fault!(field, "unlisted addresses cannot have `{field}`");
    }
    let [rate, egress_rate] = fields.rates().by_side();
    for (key, rate) in [("unlisted_download", rate), ("unlisted_upload", egress_rate)] {
        if rate.is_none() && fields.action.is_none_or(|action| action.limits()) {
            fault!(key, "needs `{key}`");
        }
    }
    let (per, fair) = (Some(List(vec![Per::Dst])), fields.fair.or(Some(Switch(true))));
    let mut config =
        ActionConfig::of_rule(&Fields { per, fair, rate, egress_rate, ..fields.clone() })?;
    config.compiled[Side::Out].scope = Scope { parts: vec![Per::Src], ..config.scope }.mask();
    config.scope.parts = vec![Per::Src, Per::Dst];
    Ok(config)
}
