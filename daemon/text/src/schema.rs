//! JSON schemas as rules of a grammar, within limits that bound the cost of compiling them.

use llguidance::derivre::RegexBuilder;
use llguidance::regex_to_lark;
use serde_json::{Map, Value, json};

use crate::{Error, Tool};

pub const MAX_BYTES: usize = 256 << 10;
/// About what its options add to each schema.
const RULE_BYTES: usize = 128;
// llguidance limits the size of a grammar, but the work of building one grows with the square of these numbers, and
// with the cube of the properties under `minProperties` or `maxProperties`.
pub const MAX_PROPERTIES: usize = 2000;
const MAX_COUNTED_PROPERTIES: usize = 100;
const MAX_PATTERNS: usize = 128;

/// How much of a schema an answer is held to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Enforcement {
    /// A keyword that cannot be enforced is refused.
    Strict,
    /// It is passed over.
    Lenient,
    /// For patterns that are each supported, but overlap or are too complex.
    WithoutPatterns,
}

impl Enforcement {
    /// For a keyword that cannot be enforced where arguments are not JSON.
    pub fn pass_over(self, keyword: &str) -> Result<(), Error> {
        match self {
            Self::Strict => {
                Err(Error::Schema(format!("this `{keyword}` cannot be enforced in this model's call syntax")))
            }
            Self::Lenient | Self::WithoutPatterns => Ok(()),
        }
    }
}

/// All the schemas that one request enforces.
#[derive(Default)]
pub struct Schemas {
    bytes: usize,
    properties: usize,
    patterns: usize,
    counts_properties: bool,
}

impl Schemas {
    pub fn rule(&mut self, schema: Value, enforcement: Enforcement) -> Result<String, Error> {
        json_rule(self.prepare(schema, enforcement)?, enforcement)
    }

    /// Counts the schema against the limits, and leaves out what is not to be enforced.
    pub fn prepare(&mut self, mut schema: Value, enforcement: Enforcement) -> Result<Value, Error> {
        self.admit(&schema)?;
        for_each_schema(&mut schema, &|keywords| {
            drop_idle_keywords(keywords);
            match enforcement {
                Enforcement::Strict => {}
                Enforcement::Lenient => keep_patterns(keywords, is_supported),
                Enforcement::WithoutPatterns => keep_patterns(keywords, |_| false),
            }
        });
        Ok(schema)
    }

    fn admit(&mut self, schema: &Value) -> Result<(), Error> {
        self.count(schema);
        self.bytes += schema.to_string().len() + RULE_BYTES;
        let counted = if self.counts_properties { self.properties } else { 0 };
        let limits = [
            (self.bytes.div_ceil(1024), MAX_BYTES >> 10, "KiB"),
            (self.properties, MAX_PROPERTIES, "properties"),
            (counted, MAX_COUNTED_PROPERTIES, "properties with `minProperties` or `maxProperties`"),
            (self.patterns, MAX_PATTERNS, "patterns"),
        ];
        match limits.into_iter().find(|(count, limit, _)| count > limit) {
            Some((_, limit, unit)) => Err(Error::Schema(format!("it is over the limit of {limit} {unit}"))),
            None => Ok(()),
        }
    }

    /// Looks at every value, since a `$ref` can make a schema of any.
    fn count(&mut self, value: &Value) {
        match value {
            Value::Array(items) => items.iter().for_each(|item| self.count(item)),
            Value::Object(keywords) => {
                let entries = |keyword: &str| value[keyword].as_object().map_or(0, |entries| entries.len());
                self.properties += entries("properties") + unlisted_required(value);
                self.patterns += entries("patternProperties") + usize::from(value["pattern"].is_string());
                self.counts_properties |= value["minProperties"].is_number() || value["maxProperties"].is_number();
                keywords.values().for_each(|value| self.count(value));
            }
            _ => {}
        }
    }
}

/// For a schema that is prepared, or a part of one.
pub fn json_rule(mut schema: Value, enforcement: Enforcement) -> Result<String, Error> {
    let strict = enforcement == Enforcement::Strict;
    // Free white space lets a small model write nothing else until it runs out of tokens.
    let options = json!({
        "whitespace_flexible": false,
        "item_separator": ", ",
        "key_separator": ": ",
        "lenient": !strict,
        "coerce_one_of": !strict,
    });
    let keywords = schema.as_object_mut().ok_or_else(|| Error::Schema("it must be an object".into()))?;
    keywords.insert("x-guidance".into(), options);
    Ok(format!("%json {schema}"))
}

/// Arguments are an object, and have no key that the tool does not name unless its schema says so.
pub fn arguments_schema(tool: &Tool) -> Value {
    let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"properties": {}}));
    let is_listed = schema["properties"].is_object() && unlisted_required(&schema) == 0;
    if let Some(keywords) = schema.as_object_mut() {
        keywords.insert("type".into(), "object".into());
        let is_combined = ["allOf", "anyOf", "oneOf", "$ref"].iter().any(|keyword| keywords.contains_key(*keyword));
        if is_listed && !is_combined {
            keywords.entry("additionalProperties").or_insert(false.into());
        }
    }
    schema
}

/// What a `$ref` points to, if that is in the same schema.
pub fn referred<'a>(reference: &str, root: &'a Value) -> Option<&'a Value> {
    root.pointer(reference.strip_prefix('#')?)
}

pub fn type_name(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

fn unlisted_required(schema: &Value) -> usize {
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    required.filter(|name| schema["properties"].get(name).is_none()).count()
}

/// Visits what a `$ref` may point to as well, and leaves literal values alone.
fn for_each_schema(value: &mut Value, change: &impl Fn(&mut Map<String, Value>)) {
    match value {
        Value::Array(items) => {
            for item in items {
                for_each_schema(item, change);
            }
        }
        Value::Object(keywords) => {
            change(keywords);
            for (keyword, value) in keywords {
                match (keyword.as_str(), value) {
                    ("const" | "enum" | "default" | "examples", _) => {}
                    ("properties" | "patternProperties" | "$defs" | "definitions", Value::Object(named)) => {
                        for schema in named.values_mut() {
                            for_each_schema(schema, change);
                        }
                    }
                    (_, value) => for_each_schema(value, change),
                }
            }
        }
        _ => {}
    }
}

/// llguidance refuses these keywords even where they rule nothing out.
fn drop_idle_keywords(keywords: &mut Map<String, Value>) {
    let admits_any_string = |schema: &Value| match schema {
        Value::Object(keywords) => keywords.iter().all(|(keyword, value)| match keyword.as_str() {
            "type" => value == "string",
            keyword => ["title", "description", "$comment", "examples"].contains(&keyword),
        }),
        other => other == true,
    };
    keywords.retain(|keyword, value| match keyword.as_str() {
        "propertyNames" => !admits_any_string(value),
        "uniqueItems" => *value != false,
        _ => true,
    });
}

fn keep_patterns(keywords: &mut Map<String, Value>, keep: fn(&str) -> bool) {
    if keywords.get("pattern").and_then(Value::as_str).is_some_and(|pattern| !keep(pattern)) {
        keywords.shift_remove("pattern");
    }
    let of_names = keywords.get("patternProperties").and_then(Value::as_object);
    if of_names.is_some_and(|patterns| !patterns.keys().all(|pattern| keep(pattern))) {
        keywords.shift_remove("patternProperties");
        // It would now apply to the names that those patterns matched.
        keywords.shift_remove("additionalProperties");
    }
}

/// Reads it as llguidance does, which has no look-around, back-reference or word boundary.
fn is_supported(pattern: &str) -> bool {
    RegexBuilder::new().mk_regex_for_serach(&regex_to_lark(pattern, "dw")).is_ok()
}
