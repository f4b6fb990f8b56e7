//! Timed, streamed chat requests.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use eventsource_stream::Eventsource;
use futures::StreamExt;
use reqwest::header::{AUTHORIZATION, HeaderMap, HeaderValue};
use reqwest::{RequestBuilder, Response, StatusCode, Url};
use serde_json::{Value, json};

pub struct Client {
    http: reqwest::Client,
    base: Url,
    pub model: String,
    /// The largest request, where the server states it.
    pub context: Option<u32>,
    /// The server takes `ignore_eos`, which makes every answer as long as it is allowed to be.
    pub ignores_eos: bool,
}

pub struct Reply {
    pub first_token: Duration,
    pub total: Duration,
    pub text: String,
    pub prompt_tokens: u64,
    pub output_tokens: u64,
    pub cached_tokens: Option<u64>,
    pub miss_reason: Option<String>,
}

pub fn message(role: &str, content: impl Into<String>) -> Value {
    json!({"role": role, "content": content.into()})
}

impl Client {
    pub async fn connect(address: &str, key: Option<&str>, model: Option<&str>) -> Result<Self> {
        let mut headers = HeaderMap::new();
        if let Some(key) = key {
            let value = HeaderValue::try_from(format!("Bearer {}", key.trim()));
            headers.insert(AUTHORIZATION, value.context("the key has a character that a header cannot hold")?);
        }
        let http = http(headers)?;
        let base = base_url(address, "/v1")?;
        let listed = match send(http.get(base.join("v1/models")?)).await? {
            // Some gateways list no models.
            response if model.is_some() && response.status() == StatusCode::NOT_FOUND => Value::Null,
            response => successful(response).await?.json().await.context("/v1/models did not answer with JSON")?,
        };
        let mut listed = listed["data"].as_array().into_iter().flatten();
        let entry = listed.find(|entry| model.is_none_or(|model| entry["id"] == model));
        let model =
            model.or_else(|| entry?["id"].as_str()).context("the server lists no model: name one with --model")?;
        let context = entry.and_then(|entry| entry["max_model_len"].as_u64()?.try_into().ok());
        let mut client = Self { http, base, model: model.to_owned(), context, ignores_eos: true };

        let mut response = send(client.request(&[message("user", "Hello")], 1)).await?;
        if matches!(response.status(), StatusCode::BAD_REQUEST | StatusCode::UNPROCESSABLE_ENTITY) {
            client.ignores_eos = false;
            response = send(client.request(&[message("user", "Hello")], 1)).await?;
        }
        read(successful(response).await?, Instant::now()).await?;
        Ok(client)
    }

    pub fn address(&self) -> String {
        public(&self.base)
    }

    pub async fn chat(&self, messages: &[Value], max_tokens: u32) -> Result<Reply> {
        let request = self.request(messages, max_tokens);
        let sent = Instant::now();
        read(successful(send(request).await?).await?, sent).await
    }

    fn request(&self, messages: &[Value], max_tokens: u32) -> RequestBuilder {
        // Greedy answers to random words loop, which flatters a server that guesses tokens ahead.
        let mut body = json!({"model": self.model, "messages": messages, "max_tokens": max_tokens, "temperature": 1});
        body["stream"] = true.into();
        body["stream_options"] = json!({"include_usage": true});
        if self.ignores_eos {
            body["ignore_eos"] = true.into();
        }
        self.http.post(format!("{}v1/chat/completions", self.base)).json(&body)
    }
}

async fn read(response: Response, sent: Instant) -> Result<Reply> {
    let mut first_token = None;
    let mut text = String::new();
    let mut usage = Value::Null;
    let mut events = response.bytes_stream().eventsource();
    while let Some(event) = events.next().await {
        let data = event.map_err(|cause| anyhow!("the stream broke off: {cause}"))?.data;
        if data.trim() == "[DONE]" {
            continue;
        }
        let mut chunk: Value = serde_json::from_str(&data).context("the stream has an event that is not JSON")?;
        ensure!(chunk["error"].is_null(), "the server failed in the stream: {}", error_message(&data));
        let choice = &chunk["choices"][0];
        let field = |name: &str| choice["delta"][name].as_str().unwrap_or_default();
        text += field("content");
        // An opening chunk with only a role may come before any token is computed. A last token may have no text.
        let has_text = ["content", "reasoning_content", "reasoning"].into_iter().any(|name| !field(name).is_empty());
        if has_text || choice["finish_reason"].is_string() {
            first_token.get_or_insert_with(|| sent.elapsed());
        }
        if chunk["usage"].is_object() {
            usage = chunk["usage"].take();
        }
    }
    let count = |name: &str| {
        usage[name].as_u64().context("the stream has no usage: the server must support `stream_options.include_usage`")
    };
    let details = &usage["prompt_tokens_details"];
    Ok(Reply {
        first_token: first_token.context("the answer is no stream of chat completion chunks, or has no token")?,
        total: sent.elapsed(),
        prompt_tokens: count("prompt_tokens")?,
        output_tokens: count("completion_tokens")?,
        cached_tokens: details["cached_tokens"].as_u64(),
        miss_reason: details["cache_miss_reason"].as_str().map(str::to_owned),
        text,
    })
}

pub fn http(headers: HeaderMap) -> Result<reqwest::Client> {
    let patient =
        reqwest::Client::builder().connect_timeout(Duration::from_secs(10)).read_timeout(Duration::from_secs(600));
    Ok(patient.default_headers(headers).build()?)
}

/// Ends in a slash. `suffix` is what people often paste along with the address.
pub fn base_url(address: &str, suffix: &str) -> Result<Url> {
    let address = address.trim().trim_end_matches('/');
    let scheme = if address.contains("://") { "" } else { "http://" };
    let url = Url::parse(&format!("{scheme}{}/", address.strip_suffix(suffix).unwrap_or(address)));
    url.ok().filter(|url| url.scheme().starts_with("http")).context("an address must look like http://HOST:PORT")
}

/// Without a password.
fn public(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path().trim_end_matches('/'))
}

pub async fn send(request: RequestBuilder) -> Result<Response> {
    request.send().await.map_err(|error| {
        let address = error.url().map(public).unwrap_or_default();
        anyhow!("cannot reach {address}: {}", anyhow::Error::from(error.without_url()).root_cause())
    })
}

pub async fn successful(response: Response) -> Result<Response> {
    let status = response.status();
    let address = public(response.url());
    match status {
        _ if status.is_success() => Ok(response),
        // The answer is left out, since some servers quote the key.
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => {
            bail!("{address} answered {status}: give a key that it accepts, with --api-key or KVLODGE_API_KEY")
        }
        _ => bail!("{address} answered {status}: {}", error_message(&response.text().await.unwrap_or_default())),
    }
}

fn error_message(body: &str) -> String {
    let json: Value = serde_json::from_str(body).unwrap_or_default();
    let message = json["error"]["message"].as_str().unwrap_or(body);
    format!("{:.300}", message.replace(char::is_control, " "))
}
