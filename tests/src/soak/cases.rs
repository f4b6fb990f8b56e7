//! What the soak's clients ask, and what a quiet daemon answers.

use std::path::Path;

use serde_json::{Value, json};

use super::policy::{INVOCATION, Policy, SHARED_TEXT, TENANTS};
use crate::{Daemon, completion, merged, prompt};

pub struct Case {
    pub route: &'static str,
    pub body: Value,
    /// How many of its tokens a shared prefix can hold.
    pub shared_tokens: u64,
    /// The choices, log-probabilities included: with the adapter `tuned` as it begins, and as it is replaced.
    pub expected: [Value; 2],
}

impl Case {
    /// The quiet daemon has no peer, disk or shared prefix, and computes each case cold and alone.
    pub fn answered(program: &Path, policy: &Policy, count: u32) -> Vec<Self> {
        let mut manifests = policy.manifests.clone();
        manifests.policy["sharedPrefixes"] = json!([]);
        let quiet = Daemon::start_with(program, &manifests, &["--threads", "1"]);
        let answered = |number| {
            let mut case = Self::unanswered(number);
            let answer = |model: &Value| {
                let cold = json!({"model": model, "cache_salt": format!("{model} {number}")});
                quiet.tenant(TENANTS[0]).post(case.route, merged(case.body.clone(), cold)).ok()["choices"].take()
            };
            let first = answer(&case.body["model"]);
            let second = if case.is_tuned() { answer(&json!("retuned")) } else { first.clone() };
            assert_eq!(first != second, case.is_tuned(), "the two adapters cannot be told apart");
            case.expected = [first, second];
            case
        };
        (0..count).map(answered).collect()
    }

    /// Cases share beginnings that end inside a block, and most outgrow their prompt's last block.
    fn unanswered(number: u32) -> Self {
        let tokens = [prompt(number % 3, 10 + 16 * (number % 3)), prompt(100 + number, 3 + number % 4)].concat();
        let body = merged(completion(&tokens), json!({"model": "smol", "max_tokens": 8, "logprobs": 1}));
        let case = |more| Self {
            route: "/v1/completions",
            body: merged(body.clone(), more),
            shared_tokens: 0,
            expected: Default::default(),
        };
        match number % 8 {
            1 | 5 => case(json!({"model": "tuned"})),
            3 => case(json!({"model": "activated", "prompt": ([&tokens[..], &INVOCATION].concat())})),
            4 => Self { shared_tokens: 4, ..case(json!({"prompt": format!("{SHARED_TEXT} 1, number {number}:")})) },
            7 => {
                let messages = json!([{"role": "system", "content": "Count on."}, {"role": "user", "content": number.to_string()}]);
                let schema = json!({"type": "array", "items": {"type": "integer"}, "minItems": 8});
                let format = json!({"type": "json_schema", "json_schema": {"name": "numbers", "schema": schema}});
                let chat = json!({"prompt": null, "messages": messages, "logprobs": true, "response_format": format});
                Self { route: "/v1/chat/completions", ..case(chat) }
            }
            _ => case(json!({})),
        }
    }

    pub fn is_tuned(&self) -> bool {
        self.body["model"] == "tuned"
    }
}

/// Each generated token with its log-probability, from the choices of an answer or a chunk of either route.
pub fn scored_tokens(choices: &Value) -> Vec<Value> {
    let list = |field: &str| choices[0]["logprobs"][field].as_array().cloned().unwrap_or_default();
    let pairs = list("tokens").into_iter().zip(list("token_logprobs")).map(|pair| json!(pair));
    pairs.chain(list("content")).collect()
}
