//! The parts that requests are made of.

use serde_json::{Value, json};

/// `base` with the fields of `more` added or replaced.
pub fn merged(mut base: Value, more: Value) -> Value {
    base.as_object_mut().unwrap().extend(more.as_object().cloned().unwrap());
    base
}

/// The body that asks for one greedy token.
pub fn completion(prompt: &[u32]) -> Value {
    json!({"prompt": prompt, "max_tokens": 1, "temperature": 0, "ignore_eos": true})
}

/// Ordinary token ids. Seeds below 1,000 give prompts that differ from their first token on.
pub fn prompt(seed: u32, len: u32) -> Vec<u32> {
    (0..len).map(|position| 1000 + (seed + position * (2 * seed + 1009)) % 30_011).collect()
}
