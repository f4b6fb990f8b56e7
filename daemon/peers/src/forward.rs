//! Passing a tenant's request to a peer as it came, and the answer back as it comes.

use std::convert::Infallible;

use axum::body::{Body, Bytes};
use axum::http::{HeaderMap, Method, StatusCode, header};
use axum::response::Response;
use tokio_util::sync::CancellationToken;

use crate::{Destination, Peers};

/// On a forwarded request: the agreement under which the sender took it.
const FORWARDED: &str = "x-kvlodge-agreement";
/// The answer to a forwarded request that the sender must run itself.
pub const REFUSED: StatusCode = StatusCode::MISDIRECTED_REQUEST;
/// These describe one connection, or are set by this crate.
const NOT_PASSED: [&str; 10] = [
    "connection",
    "content-length",
    "expect",
    "host",
    "keep-alive",
    "te",
    "transfer-encoding",
    "upgrade",
    FORWARDED,
    crate::PORT_HEADER,
];
const EVENT_END: &[u8] = b"\n\n";

/// Requests that were sent to a peer, since the start.
#[derive(Clone, Copy, Default)]
pub struct Forwards {
    pub taken: u64,
    /// Run here after all.
    pub returned: u64,
}

fn passed(headers: &HeaderMap) -> HeaderMap {
    let mut headers = headers.clone();
    NOT_PASSED.iter().for_each(|name| _ = headers.remove(*name));
    headers
}

impl Peers {
    /// Whether a forwarded request means here what it meant where it arrived.
    pub fn agrees(&self, headers: &HeaderMap) -> bool {
        let ours = self.agreement.lock().map(hex::encode);
        !self.config.draining.is_cancelled()
            && ours.is_some_and(|ours| headers.get(FORWARDED).is_some_and(|theirs| *theirs == ours))
    }

    /// `None` if the peer fails before there is anything to send on. A stream that breaks later ends with
    /// `error_event`. Dropping the future or the response hangs up on the peer.
    pub async fn forward(
        &self,
        to: Destination,
        path: &str,
        headers: &HeaderMap,
        body: Bytes,
        error_event: Bytes,
    ) -> Option<Response> {
        let request = self.call(Method::POST, to.address, path).headers(passed(headers));
        let request = request.header(FORWARDED, hex::encode(to.agreement)).body(body);
        let response = relay(request, to.lost, error_event).await;
        let Forwards { taken, returned } = &mut *self.forwards.lock();
        *if response.is_some() { taken } else { returned } += 1;
        response
    }

    pub fn forwards(&self) -> Forwards {
        *self.forwards.lock()
    }
}

async fn relay(request: reqwest::RequestBuilder, lost: CancellationToken, error_event: Bytes) -> Option<Response> {
    let answer = lost.run_until_cancelled(request.send()).await?.ok()?;
    if [REFUSED, StatusCode::SERVICE_UNAVAILABLE].contains(&answer.status()) {
        return None;
    }
    let (status, headers) = (answer.status(), passed(answer.headers()));
    let body = if headers.get(header::CONTENT_TYPE).is_some_and(|kind| kind == "text/event-stream") {
        let mut events = Events { answer, unfinished: Vec::new() };
        let mut first = Bytes::new();
        // Comments keep a connection alive, and are no part of an answer.
        while first.split(|byte| *byte == b'\n').all(|line| line.is_empty() || line[0] == b':') {
            first = lost.run_until_cancelled(events.next()).await?.ok()??;
        }
        Body::from_stream(async_stream::stream! {
            yield Ok::<_, Infallible>(first);
            loop {
                match lost.run_until_cancelled(events.next()).await {
                    Some(Ok(Some(events))) => yield Ok(events),
                    Some(Ok(None)) => break,
                    Some(Err(_)) | None => break yield Ok(error_event),
                }
            }
        })
    } else {
        lost.run_until_cancelled(answer.bytes()).await?.ok()?.into()
    };
    let mut response = Response::new(body);
    (*response.status_mut(), *response.headers_mut()) = (status, headers);
    Some(response)
}

/// Gives whole events only, so that an error can follow at any point.
struct Events {
    answer: reqwest::Response,
    unfinished: Vec<u8>,
}

impl Events {
    async fn next(&mut self) -> reqwest::Result<Option<Bytes>> {
        while let Some(chunk) = self.answer.chunk().await? {
            self.unfinished.extend_from_slice(&chunk);
            if let Some(end) = self.unfinished.windows(EVENT_END.len()).rposition(|window| window == EVENT_END) {
                return Ok(Some(self.unfinished.drain(..end + EVENT_END.len()).collect()));
            }
        }
        Ok(None)
    }
}
