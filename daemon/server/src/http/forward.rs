//! A prepared request goes to the peer that was chosen for it, or, if that peer does not take it, to this engine.

use std::sync::Arc;

use axum::http::HeaderMap;
use axum::response::Response;
use kvlodge_engine::{Elsewhere, Engine, Request};
use kvlodge_peers::{Destination, Peers};

use super::{ApiError, Dialect, Record, Reply, Result};

/// One request for each prompt.
pub struct Work {
    pub engine: Engine,
    pub requests: Vec<Request>,
    /// For the first prompt.
    pub elsewhere: Elsewhere,
}

pub struct Detour {
    pub peers: Arc<Peers>,
    pub destination: Destination,
    pub work: Work,
}

impl Work {
    /// If one prompt is refused, dropping the run cancels those before it.
    pub fn start(mut self) -> Result<()> {
        let submit = |request| self.engine.submit(request, std::mem::take(&mut self.elsewhere));
        Ok(self.requests.into_iter().try_for_each(submit)?)
    }
}

pub async fn send(mut reply: Reply, headers: &HeaderMap, body: Vec<u8>, mut record: Record) -> Response {
    let detour = if let Reply::Generated { run, .. } = &mut reply { run.detour.take() } else { None };
    let body = detour.is_some().then_some(body);
    if let Some((Detour { peers, destination, work }, body)) = detour.map(|detour| *detour).zip(body) {
        // Set first: a client that hangs up while it waits is also the peer's to count.
        record.ran_elsewhere = true;
        let broken = broken_stream(record.dialect()).into();
        if let Some(response) = peers.forward(destination, record.route, headers, body.into(), broken).await {
            return response;
        }
        record.ran_elsewhere = false;
        if let Err(error) = work.start() {
            return record.refuse(&error);
        }
    }
    reply.send(record).await
}

fn broken_stream(dialect: Dialect) -> String {
    let error = ApiError::unavailable("the replica that ran this request has stopped answering").body(dialect);
    format!("{}data: {error}\n\n", if dialect == Dialect::Anthropic { "event: error\n" } else { "" })
}
