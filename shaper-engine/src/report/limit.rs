//! The size of a bucket, with the defaults worked out.

use serde::{Deserialize, Serialize};
use shaper_policy::model::action::BucketSize;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub rate: String,
    pub capacity: String,
}

impl From<BucketSize> for Limit {
    fn from(size: BucketSize) -> Self {
        Self { rate: size.rate.to_string(), capacity: size.capacity().to_string() }
    }
}
