//! Talks to a daemon over HTTP, and panics when that fails.

use std::io::Write;
use std::net::TcpStream;
use std::sync::LazyLock;
use std::time::Duration;

use reqwest::Method;
use reqwest::blocking::RequestBuilder;
use reqwest::header::HeaderMap;
use serde_json::{Value, json};

use crate::response::{events, header_map};
use crate::{Response, completion, merged};

const TIMEOUT: Duration = Duration::from_secs(300);

static HTTP: LazyLock<reqwest::blocking::Client> =
    LazyLock::new(|| reqwest::blocking::Client::builder().no_proxy().timeout(TIMEOUT).build().unwrap());

#[derive(Clone)]
pub struct Client {
    address: String,
    headers: HeaderMap,
}

impl Client {
    pub fn new(address: &str, headers: &[(&str, &str)]) -> Self {
        Self { address: address.to_owned(), headers: header_map(headers.iter().copied()) }
    }

    pub fn get(&self, path: &str) -> Response {
        send(self.request(Method::GET, path))
    }

    pub fn delete(&self, path: &str) -> Response {
        send(self.request(Method::DELETE, path))
    }

    pub fn options(&self, path: &str) -> Response {
        send(self.request(Method::OPTIONS, path))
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

fn send(request: RequestBuilder) -> Response {
    let response = request.send().unwrap();
    Response { status: response.status().as_u16(), headers: response.headers().clone(), text: response.text().unwrap() }
}
