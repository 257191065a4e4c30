//! One row of a subscriber file.

use crate::syntax::{fields::Fields, quantity::Rate, values::Net};

#[derive(Default)]
pub struct Row {
    pub name: String,
    /// True if the row has no circuit id. It is then named after its circuit, or else its first
    /// address.
    pub has_no_id: bool,
    pub circuit: Option<String>,
    pub devices: Vec<Box<str>>,
    /// The three cells that can name its node. Each may be empty.
    pub parent: String,
    pub parent_id: String,
    pub anchor_id: String,
    pub is_libreqos: bool,
    /// True if a minimum above the row's rate is to be lowered, and not refused.
    pub has_soft_minimums: bool,
    pub addresses: Vec<Net>,
    /// Download and upload.
    pub rates: [Option<Rate>; 2],
    /// The cells of other fields, by the field's name.
    pub extras: Vec<(&'static str, String)>,
    pub line: usize,
    /// What is wrong with the cells that were left out.
    pub(super) warnings: Vec<String>,
}

impl Row {
    pub(super) fn add_share(
        &mut self,
        heading: &str,
        field: &'static str,
        text: Result<String, String>,
    ) {
        let text = text.map_err(|why| format!("{heading}: {why}"));
        match text
            .and_then(|text| Fields::default().set(field, &text.as_str().into()).and(Ok(text)))
        {
            Ok(text) => self.extras.push((field, text)),
            Err(why) => self.warnings.push(format!("{why}; the cell is not used")),
        }
    }
}
