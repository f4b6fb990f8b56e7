//! JSON schemas as rules of a grammar, within limits that bound the cost of compiling them.

use serde_json::{Value, json};

use crate::{Error, Tool};

const MAX_BYTES: usize = 256 << 10;
// llguidance limits the size of a grammar, but the work of building one grows with the square of these numbers, and
// with the cube of the properties under `minProperties` or `maxProperties`.
pub const MAX_PROPERTIES: usize = 2000;
const MAX_COUNTED_PROPERTIES: usize = 100;
const MAX_PATTERNS: usize = 128;

/// All the schemas that one request enforces.
#[derive(Default)]
pub struct Schemas {
    bytes: usize,
    properties: usize,
    patterns: usize,
    counts_properties: bool,
}

impl Schemas {
    /// Unless it is `strict`, a keyword that cannot be enforced is passed over.
    pub fn rule(&mut self, mut schema: Value, strict: bool) -> Result<String, Error> {
        self.count(&schema);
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
        let rule = format!("%json {schema}");
        self.bytes += rule.len();
        let counted = if self.counts_properties { self.properties } else { 0 };
        let limits = [
            (self.bytes.div_ceil(1024), MAX_BYTES >> 10, "KiB"),
            (self.properties, MAX_PROPERTIES, "properties"),
            (counted, MAX_COUNTED_PROPERTIES, "properties with `minProperties` or `maxProperties`"),
            (self.patterns, MAX_PATTERNS, "patterns"),
        ];
        match limits.into_iter().find(|(count, limit, _)| count > limit) {
            Some((_, limit, unit)) => Err(Error::Schema(format!("it is over the limit of {limit} {unit}"))),
            None => Ok(rule),
        }
    }

    /// Arguments are an object, and have no key that the tool does not name unless its schema says so.
    pub fn arguments_rule(&mut self, tool: &Tool) -> Result<String, Error> {
        let mut schema = tool.parameters.clone().unwrap_or_else(|| json!({"properties": {}}));
        let is_listed = schema["properties"].is_object() && unlisted_required(&schema) == 0;
        if let Some(keywords) = schema.as_object_mut() {
            keywords.insert("type".into(), "object".into());
            let is_combined = ["allOf", "anyOf", "oneOf", "$ref"].iter().any(|keyword| keywords.contains_key(*keyword));
            if is_listed && !is_combined {
                keywords.entry("additionalProperties").or_insert(false.into());
            }
        }
        self.rule(schema, tool.strict)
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

fn unlisted_required(schema: &Value) -> usize {
    let required = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
    required.filter(|name| schema["properties"].get(name).is_none()).count()
}
