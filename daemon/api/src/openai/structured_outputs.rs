//! vLLM's `structured_outputs`.

use kvlodge_text::ResponseFormat;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::fields::check_size;
use crate::{ApiError, Fields, Result};

const FIELD: &str = "structured_outputs";
/// Whatever their values, an answer's white space is fixed, and there is no other compiler to fall back on.
const IDLE_KEYS: [&str; 2] = ["disable_any_whitespace", "disable_fallback"];

#[derive(Deserialize)]
struct Sent {
    choice: Option<Vec<String>>,
    regex: Option<String>,
    /// A schema, or its JSON text.
    json: Option<Value>,
    json_object: Option<bool>,
    #[serde(flatten)]
    others: Map<String, Value>,
}

/// What the field asks for, or else `stated`, which is the request's `response_format`.
pub fn or(fields: &Fields, stated: ResponseFormat) -> Result<ResponseFormat> {
    if fields.is_neutral(FIELD, &Value::Null)? {
        return Ok(stated);
    }
    let Sent { choice, regex, json, json_object, others } = fields.require(FIELD)?;
    for (key, value) in &others {
        let changes_nothing = value.is_null() || *value == false || IDLE_KEYS.contains(&key.as_str());
        if !changes_nothing {
            return Err(ApiError::unsupported(&format!("{FIELD}.{key:.64}"), "this field"));
        }
    }
    let mut formats = Vec::new();
    formats.extend(choice.map(ResponseFormat::Choice));
    formats.extend(regex.map(ResponseFormat::Regex));
    formats.extend(json.map(schema).transpose()?.map(ResponseFormat::JsonSchema));
    if json_object == Some(true) {
        formats.push(ResponseFormat::JsonObject);
    }
    let Some(format) = formats.pop() else { return Ok(stated) };
    if !formats.is_empty() {
        return Err(ApiError::invalid(FIELD, "it takes only one of `choice`, `regex`, `json` and `json_object`"));
    }
    if stated != ResponseFormat::Text {
        return Err(ApiError::invalid(FIELD, "it cannot go with `response_format`"));
    }
    Ok(format)
}

fn schema(sent: Value) -> Result<Value> {
    let Value::String(text) = sent else { return Ok(sent) };
    // The body's limits on JSON did not look inside this string.
    check_size(text.as_bytes())?;
    serde_json::from_str(&text).map_err(|cause| ApiError::invalid(&format!("{FIELD}.json"), cause))
}
