//! The JSON files that transformers and PEFT write.

use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::{Error, Result};

/// A JSON object whose errors name the file and the key.
#[derive(Default)]
pub struct ConfigJson {
    path: PathBuf,
    /// The keys that lead to this object, each with a dot after it.
    parents: String,
    pub values: Map<String, Value>,
}

impl ConfigJson {
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = std::fs::read(path).map_err(|error| Error::new(path, error))?;
        let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
        let values = serde_json::from_str(&tag_infinities(&text)).map_err(|error| Error::new(path, error))?;
        Ok(Self { path: path.into(), parents: String::new(), values })
    }

    /// A copy in which the keys that are left out have these values. A `null` stays.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let mut values = Self::from(defaults).values;
        values.extend(self.values.clone());
        Self { path: self.path.clone(), parents: self.parents.clone(), values }
    }

    /// `null` counts as absent.
    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value).map_err(|error| self.error(key, &format!("is invalid: {error}")))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.get(key)?.unwrap_or(false))
    }

    /// A size. The bound keeps products of sizes from overflowing.
    pub fn count(&self, key: &str, default: Option<usize>) -> Result<usize> {
        self.count_up_to(key, default, 1 << 24)
    }

    pub fn count_up_to(&self, key: &str, default: Option<usize>, largest: usize) -> Result<usize> {
        match self.get(key)?.or(default) {
            Some(count) if (1..=largest).contains(&count) => Ok(count),
            Some(count) => Err(self.error(key, &format!("is {count}, and must be from 1 to {largest}"))),
            None => Err(self.error(key, "is missing")),
        }
    }

    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        match self.get(key)?.or(default) {
            Some(number) if number > 0.0 && number.is_finite() => Ok(number),
            Some(number) => Err(self.error(key, &format!("is {number}, and must be positive"))),
            None => Err(self.error(key, "is missing")),
        }
    }

    pub fn section(&self, key: &str) -> Result<Option<Self>> {
        let parents = format!("{}{key}.", self.parents);
        Ok(self.get(key)?.map(|values| Self { path: self.path.clone(), parents, values }))
    }

    /// A section that is left out has the defaults of all its keys.
    pub fn section_or_empty(&self, key: &str) -> Result<Self> {
        let empty = || Self { path: self.path.clone(), parents: format!("{}{key}.", self.parents), values: Map::new() };
        Ok(self.section(key)?.unwrap_or_else(empty))
    }

    /// Refuses `key` unless it is absent, null, or has one of the values that change nothing.
    pub fn allow_only(&self, key: &str, harmless: &[Value]) -> Result<()> {
        let same = |a: &Value, b: &Value| a == b || a.as_f64().is_some_and(|a| Some(a) == b.as_f64());
        match self.values.get(key) {
            Some(value) if !value.is_null() && !harmless.iter().any(|other| same(value, other)) => {
                Err(self.error(key, &format!("is {value}, which is not supported")))
            }
            _ => Ok(()),
        }
    }

    pub fn error(&self, key: &str, problem: &str) -> Error {
        Error::new(&self.path, format!("`{}{key}` {problem}", self.parents))
    }
}

/// Python writes `Infinity`, which is no JSON, into Mamba's settings. This gives it the form that transformers 5 writes.
fn tag_infinities(text: &str) -> String {
    let mut tagged = String::with_capacity(text.len());
    let mut is_in_string = false;
    for part in text.split_inclusive('"') {
        if is_in_string {
            tagged.push_str(part);
            let backslashes = part.bytes().rev().skip(1).take_while(|&byte| byte == b'\\').count();
            is_in_string = backslashes % 2 == 1;
        } else {
            tagged.push_str(&part.replace("Infinity", r#"{"__float__": "Infinity"}"#));
            is_in_string = true;
        }
    }
    tagged
}

impl From<Value> for ConfigJson {
    fn from(value: Value) -> Self {
        Self { values: value.as_object().cloned().unwrap_or_default(), ..Self::default() }
    }
}
