//! What a daemon answers, and checks of it.

use std::io::{self, BufRead, BufReader, Read};
use std::net::TcpStream;

use reqwest::header::{HeaderMap, HeaderName};
use serde_json::Value;

pub struct Response {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Response {
    /// What comes on a connection from [`crate::Client::open`], which must not be a stream.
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

pub(crate) fn events(response: reqwest::blocking::Response) -> impl Iterator<Item = io::Result<Value>> {
    let event = |line: String| {
        line.strip_prefix("data: ").filter(|data| *data != "[DONE]").map(|data| serde_json::from_str(data).unwrap())
    };
    BufReader::new(response).lines().filter_map(move |line| line.map(event).transpose())
}

fn status(head: &[u8]) -> u16 {
    str::from_utf8(&head["HTTP/1.1 ".len()..][..3]).unwrap().parse().unwrap()
}

pub(crate) fn header_map<'a>(headers: impl Iterator<Item = (&'a str, &'a str)>) -> HeaderMap {
    headers.map(|(name, value)| (name.parse::<HeaderName>().unwrap(), value.parse().unwrap())).collect()
}
