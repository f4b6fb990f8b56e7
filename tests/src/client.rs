//! Talks to a daemon over HTTP, and panics when that fails.

use std::io::{BufRead, BufReader};
use std::sync::LazyLock;
use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use reqwest::header::{HeaderMap, HeaderName};
use serde_json::{Value, json};

use crate::merged;

static HTTP: LazyLock<reqwest::blocking::Client> = LazyLock::new(|| {
    reqwest::blocking::Client::builder().no_proxy().timeout(Duration::from_secs(300)).build().unwrap()
});

#[derive(Clone)]
pub struct Client {
    address: String,
    headers: HeaderMap,
}

pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Response {
    #[track_caller]
    pub fn ok(self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        serde_json::from_str(&self.text).unwrap()
    }

    /// Checks the status, and that the error's message has these words.
    #[track_caller]
    pub fn refused(self, status: u16, words: &str) -> Value {
        assert_eq!(self.status, status, "expected `{words}`, got {}", self.text);
        let body: Value = serde_json::from_str(&self.text).unwrap();
        assert!(body["error"]["message"].as_str().unwrap().contains(words), "expected `{words}`, got {body}");
        body
    }
}

impl Client {
    pub fn new(address: &str, headers: &[(&str, &str)]) -> Self {
        let headers = headers.iter().map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap()));
        Self { address: address.to_owned(), headers: headers.collect() }
    }

    pub fn get(&self, path: &str) -> Response {
        send(self.request(Method::GET, path))
    }

    pub fn post(&self, path: &str, body: impl ToString) -> Response {
        send(self.request(Method::POST, path).body(body.to_string()))
    }

    /// The data of each event, as it comes. Dropping it hangs up.
    #[track_caller]
    pub fn stream(&self, path: &str, body: Value) -> impl Iterator<Item = Value> + use<> {
        let body = merged(body, json!({"stream": true, "stream_options": {"include_usage": true}}));
        let response = self.request(Method::POST, path).json(&body).send().unwrap();
        assert_eq!(response.status(), 200, "{}", response.text().unwrap());
        let data =
            BufReader::new(response).lines().filter_map(|line| Some(line.unwrap().strip_prefix("data: ")?.to_owned()));
        data.filter(|data| data != "[DONE]").map(|data| serde_json::from_str(&data).unwrap())
    }

    /// A greedy completion of one token, unless `more` says otherwise.
    #[track_caller]
    pub fn complete(&self, prompt: &[u32], more: Value) -> Value {
        self.post("/v1/completions", merged(completion(prompt), more)).ok()
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        HTTP.request(method, format!("http://{}{path}", self.address)).headers(self.headers.clone())
    }
}

/// The body that asks for one greedy token.
pub fn completion(prompt: &[u32]) -> Value {
    json!({"prompt": prompt, "max_tokens": 1, "temperature": 0, "ignore_eos": true})
}

/// Ordinary token ids. Seeds below 1,000 give prompts that differ from their first token on.
pub fn prompt(seed: u32, len: u32) -> Vec<u32> {
    (0..len).map(|position| 1000 + (seed + position * (2 * seed + 1009)) % 30_011).collect()
}

fn send(request: RequestBuilder) -> Response {
    let response = request.send().unwrap();
    Response { status: response.status().as_u16(), headers: response.headers().clone(), text: response.text().unwrap() }
}
