//! A server with a prefix cache of words, and faults to order.

use std::sync::{Arc, Mutex};

use axum::extract::State;
use axum::http::{HeaderMap, StatusCode};
use axum::routing::{get, post};
use axum::{Json, Router};
use serde_json::{Value, json};
use tokio::net::TcpListener;

pub const KEY: &str = "sesame";
pub const MODEL: &str = "<script>mock</script>";
/// So that a benchmark must find out how long a word is.
const TOKENS_PER_WORD: usize = 2;

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    None,
    NoCache,
    NoCachedTokens,
    NoUsage,
    NoStream,
    NoIgnoreEos,
    OnlySamples,
    Overloaded,
    FailsInStream,
}

struct Mock {
    fault: Fault,
    seen: Mutex<Vec<Vec<String>>>,
}

/// Gives its address.
pub async fn start(fault: Fault) -> String {
    let models = async || Json(json!({"data": [{"id": MODEL, "max_model_len": 1000}]}));
    let router = Router::new()
        .route("/v1/models", get(models))
        .route("/v1/chat/completions", post(chat))
        .route("/admin/metrics", get(metrics))
        .route("/other/metrics", get(async || "up 1\n"))
        .with_state(Arc::new(Mock { fault, seen: Mutex::default() }));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    address
}

/// Each request retains 1,000 bytes and evicts a block.
async fn metrics(State(mock): State<Arc<Mock>>) -> String {
    let requests = mock.seen.lock().unwrap().len();
    format!(
        "# TYPE kvlodge_cache_capacity_bytes gauge\n\
         kvlodge_cache_capacity_bytes{{model_name=\"m\"}} 1e6\n\
         kvlodge_cache_bytes{{state=\"running\",tenant=\"a\"}} 7\n\
         kvlodge_cache_bytes{{state=\"retained\",tenant=\"a\"}} {requests}000\n\
         kvlodge_cache_bytes{{state=\"retained\",tenant=\"b\"}} 1\n\
         kvlodge_evicted_blocks_total{{tenant=\"a\"}} {requests}\n"
    )
}

async fn chat(State(mock): State<Arc<Mock>>, headers: HeaderMap, Json(body): Json<Value>) -> (StatusCode, String) {
    let error = |message: &str| json!({"error": {"message": message}}).to_string();
    if headers.get("authorization").is_none_or(|value| *value != format!("Bearer {KEY}")) {
        return (StatusCode::UNAUTHORIZED, error(&format!("{:?} is wrong", headers.get("authorization"))));
    }
    let messages = body["messages"].as_array().unwrap().iter();
    let mut words: Vec<_> = messages
        .flat_map(|message| message["content"].as_str().unwrap().split_whitespace())
        .map(str::to_owned)
        .collect();
    let mut seen = mock.seen.lock().unwrap();
    let shared = seen.iter().map(|other| other.iter().zip(&words).take_while(|(a, b)| a == b).count()).max();
    let cached = if mock.fault == Fault::NoCache { 0 } else { shared.unwrap_or(0) * TOKENS_PER_WORD };
    let mut usage = json!({"prompt_tokens": words.len() * TOKENS_PER_WORD, "completion_tokens": body["max_tokens"]});
    if mock.fault != Fault::NoCachedTokens {
        usage["prompt_tokens_details"] = json!({"cached_tokens": cached});
    }
    words.push("Yes".into());
    seen.push(words);

    let mut events = vec![json!({"choices": [{"delta": {"content": "Yes"}}]}).to_string()];
    match mock.fault {
        Fault::NoIgnoreEos if body.get("ignore_eos").is_some() => {
            return (StatusCode::BAD_REQUEST, error("unknown field"));
        }
        Fault::OnlySamples if body["temperature"] != 1 => {
            return (StatusCode::BAD_REQUEST, error("temperature is not 1"));
        }
        Fault::Overloaded if seen.len() > 4 => return (StatusCode::TOO_MANY_REQUESTS, error("the queue is full")),
        Fault::NoStream => return (StatusCode::OK, json!({"usage": usage}).to_string()),
        Fault::FailsInStream => events.push(error("out of memory")),
        Fault::NoUsage => {}
        _ => events.push(json!({"choices": [], "usage": usage}).to_string()),
    }
    (StatusCode::OK, events.iter().map(|event| format!("data: {event}\n\n")).collect::<String>() + "data: [DONE]\n\n")
}
