//! The Responses format, without a model.

mod answers;
mod requests;

use kvlodge_api::responses::{self, Request};
use kvlodge_api::{Fields, Result};
use serde_json::{Value, json};

fn with_fields<T>(body: &Value, work: impl FnOnce(&Fields) -> T) -> T {
    work(&Fields::parse(&mut body.to_string().into_bytes()).unwrap())
}

fn read(fields: &Fields) -> Result<Request> {
    responses::read(fields, &[], &responses::input(fields)?)
}

/// One of each kind that Codex sends.
fn tools() -> Value {
    json!([
        {"type": "function", "name": "look", "parameters": {"type": "object"}, "strict": true},
        {"type": "web_search", "external_web_access": false},
        {"type": "namespace", "name": "agents", "description": "Helpers.", "tools": [
            {"type": "function", "name": "spawn", "description": "Starts one."},
            {"type": "function", "name": "look", "description": "Reads one."},
        ]},
        {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[+-].*"}},
    ])
}
