//! Reads and writes the keys of a section, a flag or a request by their names.

use serde_json::Value as Json;

use super::{problems::suggest, values::Value};

/// Declares a struct with an optional field for each key. An unknown key that is among `aliases`
/// gets the key that it stands for as its hint.
macro_rules! keys {
    (
        $(#[$meta:meta])*
        $visibility:vis struct $type:ident { $($(#[$doc:meta])* $name:ident: $value:ty,)* }
        $(aliases = $aliases:expr)?
    ) => {
        $(#[$meta])*
        #[derive(Default)]
        $visibility struct $type {
            $($(#[$doc])* pub $name: Option<$value>,)*
        }

        // Only some of these structs are written back.
        #[allow(dead_code)]
        impl $type {
            pub const NAMES: &[&str] = &[$(stringify!($name)),*];

            /// Sets a key, or clears it with `null`.
            pub fn set(&mut self, name: &str, json: &serde_json::Value) -> Result<(), String> {
                use $crate::syntax::keys::{read, unknown};
                match name {
                    $(stringify!($name) => self.$name = read(name, json)?,)*
                    _ => return Err(unknown(name, Self::NAMES, &[$($aliases)?])),
                }
                Ok(())
            }

            /// The keys that are set, in the order of the struct.
            pub fn entries(&self) -> Vec<(&'static str, serde_json::Value)> {
                let write = [$(self.$name.as_ref().map($crate::syntax::values::Value::write)),*];
                let named = Self::NAMES.iter().zip(write);
                named.filter_map(|(name, json)| Some((*name, json?))).collect()
            }
        }
    };
}

pub(crate) use keys;

pub fn read<T: Value>(name: &str, json: &Json) -> Result<Option<T>, String> {
    let value = (!json.is_null()).then(|| T::read(json)).transpose();
    value.map_err(|why| format!("{name}: {why}"))
}

pub fn unknown(name: &str, known: &[&str], aliases: &[&[(&str, &str)]]) -> String {
    let alias = aliases.iter().copied().flatten().find(|(alias, _)| *alias == name);
    let meant = alias.map_or(name, |(_, key)| key);
    format!("unknown key `{name}`; {}", suggest(meant, known.iter().copied()))
}
