//! The containers, and how each is limited.

use serde::{Deserialize, Serialize};
use shaper_common::abi::side::{Direction, Side};
use shaper_policy::{
    Policy,
    model::container::{Container, Containers},
    syntax::values::Action,
};

use super::limit::Limit;
use crate::report::attachment::Attachment;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ContainerStatus {
    /// As its runtime has asked for it.
    pub container: Container,
    /// Its name in other reports. This and `action` are missing while it has no limit.
    pub rule: Option<String>,
    pub action: Option<Action>,
    pub receives: Option<Limit>,
    pub sends: Option<Limit>,
    pub pool: Option<String>,
    /// Why its device is not limited as it should be.
    pub error: Option<String>,
    pub warnings: Vec<String>,
}

impl ContainerStatus {
    pub fn all(containers: &Containers, policy: &Policy, attachments: &[Attachment]) -> Vec<Self> {
        let read = |container: &Container| {
            let entry = &policy.container_rules[&container.device];
            let rule = entry.rule.as_deref();
            let [sends, receives] = Direction::BOTH.map(|direction| {
                let rule = rule.filter(|rule| rule.conditions.direction.includes(direction))?;
                Some(rule.config.buckets?[Side::from(direction)].into())
            });
            let attachment = attachments.iter().find(|it| it.index == container.index);
            Self {
                container: container.clone(),
                rule: rule.map(|rule| rule.name.clone()),
                action: rule.map(|rule| rule.config.action),
                receives,
                sends,
                pool: rule.and_then(|rule| Some(rule.fields.pool.clone()?.0)),
                error: match attachment {
                    Some(attachment) => attachment.error.clone(),
                    None => rule.map(|_| format!("its device, {}, has gone", container.device)),
                },
                warnings: entry.warnings.clone(),
            }
        };
        containers.values().map(read).collect()
    }

    pub fn name(&self) -> &str {
        self.rule.as_ref().unwrap_or(&self.container.name)
    }
}
