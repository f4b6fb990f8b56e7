//! The tenant port. Every route that takes a key goes the same way: identify, read, prepare, answer.

mod anthropic;
mod call;
mod cors;
mod forget;
mod forward;
mod intake;
mod listen;
mod models;
mod openai;
mod record;
mod reply;
mod responses;
mod room;
mod run;
mod standing;
mod stored;
mod tokenize;
pub mod unknown;

use std::collections::HashMap;
use std::sync::Arc;

use axum::body::Body;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, Query, Request, State};
use axum::http::request::Parts;
use axum::http::{HeaderMap, HeaderValue, StatusCode};
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodFilter, MethodRouter, get, on, post};
use axum::{Json, Router};
use kvlodge_api::{ApiError, Dialect, Fields, Result, random_id};
use kvlodge_cache::Tenant;
use serde_json::json;

use self::call::{Arrival, Call};
pub use self::forget::ForgetTurns;
use self::intake::Intake;
use self::listen::FromPeer;
pub use self::listen::{Routes, listen};
use self::record::Record;
use self::reply::Reply;
use crate::replica::{self, Caller, Replica};

const MODELS: &str = "/v1/models";
const CACHE: &str = "/v1/cache";
const RESPONSE: &str = "/v1/responses/{id}";
const INPUT_ITEMS: &str = "/v1/responses/{id}/input_items";
const REQUEST_ID: &str = "x-request-id";
const MAX_REQUEST_ID_BYTES: usize = 128;

/// Runs off the threads that serve sockets, since tokenizing and compiling a schema take time.
type Endpoint = fn(&Call, &Fields) -> Result<Reply>;

const POSTS: [(&str, Endpoint); 8] = [
    ("/v1/completions", openai::completions),
    ("/v1/chat/completions", openai::chat),
    ("/v1/responses", responses::create),
    ("/v1/messages", anthropic::messages),
    ("/v1/messages/count_tokens", anthropic::count_tokens),
    ("/v1/cache/forget", forget::forget),
    ("/tokenize", tokenize::tokenize),
    ("/detokenize", tokenize::detokenize),
];

struct Port {
    replica: Arc<Replica>,
    intake: Arc<Intake>,
}

pub fn router(replica: Arc<Replica>, replica_name: HeaderValue) -> Router {
    let mut router = Router::new();
    for (route, endpoint) in POSTS {
        let handler = move |State(port), head, body| answer(port, route, endpoint, head, body);
        router = router.route(route, post(handler));
    }
    let list = |State(port), head| answer(port, MODELS, models::list, head, "{}".into());
    let one = |State(port), name: std::result::Result<Path<String>, PathRejection>, head: Parts| {
        // A name that is not UTF-8 is as unknown as any other.
        let name = name.map_or_else(|_| head.uri.path().to_owned(), |Path(name)| name);
        answer(port, MODELS, models::one, head, json!({"model": name}).to_string().into())
    };
    router
        .route(MODELS, get(list))
        .route("/v1/models/{*name}", get(one))
        .route(CACHE, get(|State(port), head| answer(port, CACHE, standing::show, head, "{}".into())))
        .route(RESPONSE, by_id(MethodFilter::GET, RESPONSE, responses::get))
        .route(RESPONSE, by_id(MethodFilter::DELETE, RESPONSE, responses::delete))
        .route(INPUT_ITEMS, by_id(MethodFilter::GET, INPUT_ITEMS, responses::input_items))
        .route("/health", get(health))
        .fallback(async |head: Parts| unknown::on_tenant_port(StatusCode::NOT_FOUND, &head))
        .method_not_allowed_fallback(async |head: Parts| unknown::on_tenant_port(StatusCode::METHOD_NOT_ALLOWED, &head))
        .layer(middleware::from_fn_with_state(replica.clone(), cors::allow))
        .layer(middleware::from_fn_with_state(replica_name, label))
        .with_state(Arc::new(Port { replica, intake: Arc::default() }))
}

/// The endpoint's fields are the query's parameters, and the path's `id`.
fn by_id(method: MethodFilter, route: &'static str, endpoint: Endpoint) -> MethodRouter<Arc<Port>> {
    on(method, move |State(port), id: std::result::Result<Path<String>, PathRejection>, head: Parts| {
        let Query(mut fields) = Query::<HashMap<String, String>>::try_from_uri(&head.uri).unwrap_or_default();
        fields.insert("id".into(), id.map(|Path(id)| id).unwrap_or_default());
        answer(port, route, endpoint, head, json!(fields).to_string().into())
    })
}

/// Keeps an id that a gateway gave the request, so that their logs join.
async fn label(State(replica_name): State<HeaderValue>, mut request: Request, next: Next) -> Response {
    let is_usable = |id: &&HeaderValue| (1..=MAX_REQUEST_ID_BYTES).contains(&id.len()) && id.to_str().is_ok();
    let given = request.headers().get(REQUEST_ID).filter(is_usable).cloned();
    let id = given.unwrap_or_else(|| random_id("req_").try_into().expect("the id is ASCII"));
    request.headers_mut().insert(REQUEST_ID, id.clone());
    let mut response = next.run(request).await;
    let headers = response.headers_mut();
    headers.insert("request-id", id.clone());
    headers.insert(REQUEST_ID, id);
    headers.entry("x-kvlodge-replica").or_insert(replica_name);
    response
}

async fn health(State(port): State<Arc<Port>>) -> Response {
    match port.replica.readiness() {
        Ok(()) => Json(json!({"status": "ok"})).into_response(),
        Err(cause) => ApiError::unavailable(cause).response(Dialect::OpenAi),
    }
}

async fn answer(port: Arc<Port>, route: &'static str, endpoint: Endpoint, head: Parts, body: Body) -> Response {
    let replica = &port.replica;
    let headers = &head.headers;
    let guest = head.extensions.get::<FromPeer>().and_then(|_| replica.guests.clone().try_read_owned().ok());
    let is_welcome = guest.is_some() && replica.peers.get().is_some_and(|peers| peers.agrees(headers));
    if head.extensions.get::<FromPeer>().is_some() && !is_welcome {
        return kvlodge_peers::REFUSED.into_response();
    }
    let id = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok()).unwrap_or_default();
    let mut record = Record::new(id, route, replica.meters.clone());
    record.guest = guest;
    record.span = crate::traces::span(route, headers);
    match port.prepare(endpoint, headers, body, &mut record).await {
        Ok((reply, body, tenant)) => {
            let response = forward::send(reply, headers, body, record).await;
            port.intake.hold_until_sent(&tenant, response).await
        }
        Err(error) => record.refuse(&error),
    }
}

impl Port {
    async fn prepare(
        &self,
        endpoint: Endpoint,
        headers: &HeaderMap,
        body: Body,
        record: &mut Record,
    ) -> Result<(Reply, Vec<u8>, Tenant)> {
        let (state, caller) = self.identify(headers)?;
        let at_sender = record.guest.as_ref().and_then(|_| kvlodge_peers::arrival_at_sender(headers));
        let timestamp = at_sender.unwrap_or_else(|| state.model.engine.timestamp());
        state.model.engine.observe(timestamp);
        let mut pass = self.intake.enter(caller.tenant());
        record.caller = Some(caller);
        let mut body = pass.read(body, &self.replica.draining).await?;
        let turn = pass.turn().await?;

        // A slow sender must not outlast the revocation of its key.
        let (state, caller) = self.identify(headers)?;
        record.caller = Some(caller.clone());
        let arrival = Arrival {
            replica: self.replica.clone(),
            intake: self.intake.clone(),
            turn: turn.shared.clone(),
            time: record.arrived,
            timestamp,
            is_forwarded: record.guest.is_some(),
        };
        let tenant = caller.tenant().clone();
        let prepared = turn.take(move |pass| {
            let fields = Fields::parse(&mut body)?;
            let reply = endpoint(&Call::new(state, caller, &fields, arrival)?, &fields)?;
            drop(fields);
            if let Reply::Generated { run, .. } = &reply {
                pass.charge(run.held_bytes)?;
            }
            Ok((reply, body))
        });
        let ((reply, body), pass) = prepared.await?;
        record.pass = Some(pass);
        Ok((reply, body, tenant))
    }

    fn identify(&self, headers: &HeaderMap) -> Result<(Arc<replica::State>, Caller)> {
        let state = self.replica.state().ok_or_else(|| ApiError::unavailable(replica::LOADING))?;
        let access = state.access.as_ref().ok_or_else(|| ApiError::unavailable(replica::NO_POLICY))?;
        let caller = access.identify(headers).map_err(ApiError::unauthorized)?;
        Ok((state, caller))
    }
}
