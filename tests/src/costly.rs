//! Bodies for `/v1/completions` that keep within every limit, and cost a daemon far more than their size.

use serde_json::{Value, json};

use crate::{completion, merged};

/// Eighty times `#`, in the vocabulary of [`crate::SMOL`].
const LONG_TOKEN: u32 = 45_855;

/// The most that a request can have: 256.
fn choices(more: Value) -> Value {
    merged(merged(completion(&[]), json!({"prompt": vec!["a"; 16], "n": 16, "max_tokens": 3})), more)
}

/// An answer of 20 KiB for each of `tokens`, which takes next to no computing.
pub fn echoes(tokens: usize) -> Value {
    choices(json!({"prompt": vec![vec![LONG_TOKEN; tokens]; 16], "echo": true, "max_tokens": 1}))
}

/// The largest stop list. Every byte of the answer begins all its strings, and none of them ever ends.
pub fn stop_list() -> Value {
    let stops: Vec<_> = (0..10_000).map(|number| format!("{number:#>1024}")).collect();
    choices(json!({"stop": stops, "logit_bias": {LONG_TOKEN.to_string(): 100}}))
}

/// A schema that takes megabytes once it is compiled, and that no short answer completes.
pub fn large_schema() -> Value {
    let names: Vec<_> = (0..20_000u32).map(|number| format!("{:08x}", number.wrapping_mul(2_654_435_761))).collect();
    held_to(json!({"type": "array", "items": {"enum": names}, "minItems": 4000}))
}

/// A schema whose pattern has thousands of states, which are found as tokens are generated.
pub fn slow_schema() -> Value {
    merged(held_to(json!({"type": "string", "pattern": "^.*[a-m].{13}$"})), json!({"temperature": 2}))
}

pub fn held_to(schema: Value) -> Value {
    choices(json!({"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}}))
}
