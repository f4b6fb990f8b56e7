//! The fields of a response that are known before it starts. Most repeat the request's.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};

use super::Identity;
use super::conversation::{Reasoning, Text};
use super::tools::is_callable;
use crate::{ApiError, Fields, Options, Result};

const MAX_METADATA_PAIRS: usize = 16;
const MAX_METADATA_KEY_CHARS: usize = 64;
const MAX_METADATA_VALUE_CHARS: usize = 512;

/// Held as text, which is no larger than the request's body was.
pub type Echo = BTreeMap<&'static str, Box<RawValue>>;

pub fn echo(fields: &Fields, options: &Options, identity: &Identity) -> Result<Echo> {
    let mut tools: Vec<Value> = fields.get("tools")?.unwrap_or_default();
    tools.retain(|tool| tool["type"].as_str().is_some_and(is_callable));
    let Reasoning { effort } = fields.get("reasoning")?.unwrap_or_default();
    let Text { format } = fields.get("text")?.unwrap_or_default();
    let mut echo = vec![
        ("id", json!(identity.id)),
        ("object", json!("response")),
        ("created_at", json!(now())),
        ("model", json!(identity.model)),
        ("store", json!(identity.keep.is_some())),
        ("background", json!(false)),
        ("service_tier", json!("default")),
        ("truncation", json!("disabled")),
        ("max_output_tokens", json!(options.max_tokens)),
        ("max_tool_calls", json!(fields.count("max_tool_calls", 0..=usize::MAX)?)),
        ("top_logprobs", json!(options.logprobs.unwrap_or(0))),
        ("metadata", json!(metadata(fields)?)),
        ("parallel_tool_calls", json!(fields.get("parallel_tool_calls")?.unwrap_or(true))),
        ("reasoning", json!({"effort": effort, "summary": null})),
        ("text", json!({"format": format.unwrap_or(json!({"type": "text"}))})),
        ("tool_choice", fields.get("tool_choice")?.unwrap_or(json!("auto"))),
        ("tools", Value::Array(tools)),
    ];
    for name in ["instructions", "previous_response_id", "prompt_cache_key", "safety_identifier", "user"] {
        echo.push((name, fields.get::<String>(name)?.into()));
    }
    let mut echo: Echo = echo.iter().map(|(name, value)| (*name, text_of(value))).collect();
    // As a `Value`, 0.7 would gain digits.
    echo.insert("temperature", text_of(&options.sampling.temperature));
    echo.insert("top_p", text_of(&options.sampling.top_p));
    Ok(echo)
}

pub fn now() -> u64 {
    UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}

pub fn text_of(value: &impl serde::Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("a response has only strings as keys")
}

fn metadata(fields: &Fields) -> Result<BTreeMap<String, String>> {
    let metadata: BTreeMap<String, String> = fields.get("metadata")?.unwrap_or_default();
    let fits = |(key, value): (&String, &String)| {
        key.chars().count() <= MAX_METADATA_KEY_CHARS && value.chars().count() <= MAX_METADATA_VALUE_CHARS
    };
    if metadata.len() > MAX_METADATA_PAIRS || !metadata.iter().all(fits) {
        let problem = format!(
            "it is over the limit of {MAX_METADATA_PAIRS} pairs, {MAX_METADATA_KEY_CHARS} characters a key or \
             {MAX_METADATA_VALUE_CHARS} a value"
        );
        return Err(ApiError::invalid("metadata", problem));
    }
    Ok(metadata)
}
