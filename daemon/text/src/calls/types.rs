//! Gives an argument that is written as bare text its type, from the tool's schema.

use std::collections::HashMap;

use serde_json::Value;

use super::literal::Literal;
use crate::json::parse_json;
use crate::notation::Quote;
use crate::schema::{referred, type_name};

/// How many parts of a schema are looked at for one answer, since references may form cycles.
const MAX_VISITS: usize = 64;
const NAMES: [&[&str]; 6] = [&["string"], &["number", "integer"], &["boolean"], &["null"], &["array"], &["object"]];

/// A set of JSON's types, with a bit for each of [`NAMES`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Types(u8);

impl Types {
    pub const ANY: Self = Self(u8::MAX);
    const STRING: Self = Self(1);

    pub fn is_only_string(self) -> bool {
        self == Self::STRING
    }

    /// The JSON of `text`. It is a string unless it spells another value, which fits as well or better.
    pub fn read(self, text: &str) -> String {
        let allows_string = self.0 & Self::STRING.0 != 0;
        let fits = |value: Value| !value.is_string() && (!allows_string || self.0 & Self::of_value(&value).0 != 0);
        let candidates = [Some(text.trim().to_owned()), Literal::to_json(text.trim())];
        let typed = candidates.into_iter().flatten().find(|json| parse_json(json).is_some_and(fits));
        typed.unwrap_or_else(|| Quote::Json.write(text))
    }

    fn named(name: &str) -> Self {
        Self(NAMES.iter().position(|names| names.contains(&name)).map_or(0, |bit| 1 << bit))
    }

    fn of_value(value: &Value) -> Self {
        Self::named(type_name(value))
    }

    /// What the part's own keywords name, which may be nothing.
    fn of_part(part: &Value) -> Self {
        let names = part["type"].as_array().map_or(std::slice::from_ref(&part["type"]), Vec::as_slice);
        let named = names.iter().take(MAX_VISITS).filter_map(Value::as_str).map(Self::named);
        let values = part["enum"].as_array().into_iter().flatten().take(MAX_VISITS).chain(part.get("const"));
        let null = (part["nullable"] == true).then(|| Self::named("null"));
        Self(named.chain(values.map(Self::of_value)).chain(null).fold(0, |all, one| all | one.0))
    }
}

/// The types of one tool's arguments.
#[derive(Default)]
pub struct ArgumentTypes {
    listed: HashMap<String, Types>,
    others: Option<Types>,
}

impl ArgumentTypes {
    pub fn of(parameters: &Value) -> Self {
        let mut types = Self::default();
        let mut parts = Parts { root: parameters, by_address: HashMap::new() };
        for part in parts.reached_from(parameters) {
            for (key, schema) in part["properties"].as_object().into_iter().flatten() {
                types.listed.entry(key.clone()).or_insert(Types(0)).0 |= parts.types(schema).0;
            }
            if let Some(schema) = part.get("additionalProperties") {
                types.others = Some(parts.types(schema));
            }
        }
        types
    }

    pub fn of_key(&self, key: &str) -> Types {
        self.listed.get(key).copied().or(self.others).unwrap_or(Types::ANY)
    }
}

/// Reads each part of a schema once, however many properties lead to it.
struct Parts<'a> {
    root: &'a Value,
    by_address: HashMap<*const Value, Part<'a>>,
}

struct Part<'a> {
    types: Types,
    /// What it refers to or combines.
    links: Vec<&'a Value>,
}

impl<'a> Parts<'a> {
    fn read(&mut self, schema: &'a Value) -> &Part<'a> {
        self.by_address.entry(std::ptr::from_ref(schema)).or_insert_with(|| {
            let combined = ["anyOf", "oneOf", "allOf"].into_iter().filter_map(|keyword| schema[keyword].as_array());
            let target = schema["$ref"].as_str().and_then(|reference| referred(reference, self.root));
            let links = target.into_iter().chain(combined.flatten()).take(MAX_VISITS).collect();
            Part { types: Types::of_part(schema), links }
        })
    }

    /// The schema, and those that it refers to or combines, each once.
    fn reached_from(&mut self, schema: &'a Value) -> Vec<&'a Value> {
        let mut parts = vec![schema];
        let mut next = 0;
        while let Some(&part) = parts.get(next) {
            for &more in self.read(part).links.iter().take(MAX_VISITS - parts.len()) {
                if !parts.iter().any(|known| std::ptr::eq(*known, more)) {
                    parts.push(more);
                }
            }
            next += 1;
        }
        parts
    }

    fn types(&mut self, schema: &'a Value) -> Types {
        let mut bits = 0;
        for part in self.reached_from(schema) {
            bits |= self.read(part).types.0;
        }
        if bits == 0 { Types::ANY } else { Types(bits) }
    }
}
