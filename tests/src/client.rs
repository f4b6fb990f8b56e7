//! Talks to a daemon over HTTP, and panics when that fails.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::sync::LazyLock;
use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use reqwest::header::{HeaderMap, HeaderName};
use serde_json::{Value, json};

use crate::merged;

const TIMEOUT: Duration = Duration::from_secs(300);

static HTTP: LazyLock<reqwest::blocking::Client> =
    LazyLock::new(|| reqwest::blocking::Client::builder().no_proxy().timeout(TIMEOUT).build().unwrap());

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
    /// What comes on a connection from [`Client::open`], which must not be a stream.
    pub fn read(mut connection: TcpStream) -> Self {
        let mut all = String::new();
        connection.read_to_string(&mut all).unwrap();
        let (head, text) = all.trim_start_matches("HTTP/1.1 100 Continue\r\n\r\n").split_once("\r\n\r\n").unwrap();
        let headers = head.lines().filter_map(|line| line.split_once(": "));
        Self { status: status(head.as_bytes()), headers: header_map(headers), text: text.to_owned() }
    }

    /// Waits for the status on such a connection, and leaves everything unread.
    pub fn peek_status(connection: &TcpStream) -> u16 {
        let mut start = [0; 12];
        assert_eq!(connection.peek(&mut start).unwrap(), start.len(), "the connection was closed");
        status(&start)
    }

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
        Self { address: address.to_owned(), headers: header_map(headers.iter().copied()) }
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
        events(response).map(Result::unwrap)
    }

    /// Sends the head of a POST on a connection of its own. `framing` has the headers that describe the body.
    pub fn open(&self, path: &str, framing: &str) -> TcpStream {
        let own = self.headers.iter().map(|(name, value)| format!("{name}: {}\r\n", value.to_str().unwrap()));
        let own: String = own.collect();
        let head = format!("POST {path} HTTP/1.1\r\nhost: x\r\nconnection: close\r\n{own}{framing}\r\n\r\n");
        let mut connection = TcpStream::connect(&self.address).unwrap();
        connection.set_nodelay(true).unwrap();
        connection.set_read_timeout(Some(TIMEOUT)).unwrap();
        connection.write_all(head.as_bytes()).unwrap();
        connection
    }

    /// Sends a whole request, and reads nothing.
    pub fn begin(&self, path: &str, body: impl ToString) -> TcpStream {
        let body = body.to_string();
        let mut connection = self.open(path, &format!("content-length: {}", body.len()));
        connection.write_all(body.as_bytes()).unwrap();
        connection
    }

    /// Returns once the daemon has accepted the key and asks for a body of this length.
    pub fn announce(&self, path: &str, length: usize) -> TcpStream {
        let connection = self.open(path, &format!("expect: 100-continue\r\ncontent-length: {length}"));
        assert_eq!(Response::peek_status(&connection), 100);
        connection
    }

    /// A greedy completion of one token, unless `more` says otherwise.
    #[track_caller]
    pub fn complete(&self, prompt: &[u32], more: Value) -> Value {
        self.post("/v1/completions", merged(completion(prompt), more)).ok()
    }

    pub(crate) fn request(&self, method: Method, path: &str) -> RequestBuilder {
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

pub(crate) fn events(response: reqwest::blocking::Response) -> impl Iterator<Item = io::Result<Value>> {
    let event = |line: String| {
        line.strip_prefix("data: ").filter(|data| *data != "[DONE]").map(|data| serde_json::from_str(data).unwrap())
    };
    BufReader::new(response).lines().filter_map(move |line| line.map(event).transpose())
}

fn status(head: &[u8]) -> u16 {
    str::from_utf8(&head["HTTP/1.1 ".len()..][..3]).unwrap().parse().unwrap()
}

fn header_map<'a>(headers: impl Iterator<Item = (&'a str, &'a str)>) -> HeaderMap {
    headers.map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())).collect()
}
