//! What a node knows of the pools that it shares, for a start with no broker.

use std::path::{Path, PathBuf};

use anyhow::Result;
use redb::{ReadableTable, TableDefinition};
use serde::{Serialize, de::DeserializeOwned};

use super::database::Database;

const FORMAT_VERSION: u32 = 1;
/// As JSON, by the node's name. A copy of the file gives another node no part.
const NODES: TableDefinition<&str, &[u8]> = TableDefinition::new("nodes");

pub struct ShareStore {
    path: PathBuf,
    database: Database,
}

impl ShareStore {
    pub fn new(data_dir: &Path) -> Self {
        let path = data_dir.join("shares.redb");
        let database =
            Database::new(path.clone(), FORMAT_VERSION, |it| Ok(it.open_table(NODES).map(drop)?));
        Self { path, database }
    }

    /// A host that has never shared a pool gets no file.
    pub fn load<T: DeserializeOwned + Default>(&self, node: &str) -> Result<T> {
        if !self.path.exists() {
            return Ok(T::default());
        }
        self.database.read(|transaction| {
            let table = transaction.open_table(NODES)?;
            let json = table.get(node)?;
            Ok(json.map(|it| serde_json::from_slice(it.value())).transpose()?.unwrap_or_default())
        })
    }

    pub fn save(&self, node: &str, saved: &impl Serialize) -> Result<()> {
        let json = serde_json::to_vec(saved)?;
        self.database.write(|it| Ok(it.open_table(NODES)?.insert(node, &*json).map(drop)?))
    }
}
