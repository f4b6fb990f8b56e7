//! A stored response stays on the replica that made it, until that one stops. The others ask all their peers for it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use axum::extract::State;
use axum::http::{Method, StatusCode};
use axum::routing::post;
use axum::{Json, Router};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use kvlodge_store::{Account, Batch, Found, Query};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::sync::CancellationToken;

use crate::{MAX_BODY_BYTES, Peers, TRANSFERS};

const FIND: &str = "/peer/v1/responses/find";
const DELETE: &str = "/peer/v1/responses/delete";
const INSERT: &str = "/peer/v1/responses/insert";
/// The first that has these routes.
const LEAST_REVISION: u32 = 1;
/// For a peer that still tells its news. One that does not is given up sooner.
const TIMEOUT: Duration = Duration::from_secs(10);

const _: () = assert!(kvlodge_store::MAX_TENANT_BYTES <= MAX_BODY_BYTES);

struct Keeper {
    address: SocketAddr,
    is_draining: bool,
    lost: CancellationToken,
}

impl Peers {
    /// Fails if some were not found, and a peer that may have them did not answer.
    pub async fn find_responses(&self, query: &Query) -> Result<Found> {
        let keepers = self.keepers();
        let mut answers: FuturesUnordered<_> =
            keepers.iter().map(|keeper| self.ask::<Found>(keeper, FIND, query)).collect();
        let mut found = Found::new();
        let mut failure = None;
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(more) => found.extend(more),
                Err(error) => failure = Some(error),
            }
            if found.len() == query.ids.len() {
                return Ok(found);
            }
        }
        failure.map_or(Ok(found), Err)
    }

    /// Says whether any peer had it, once all have answered.
    pub async fn delete_response(&self, account: &Account, id: &str) -> Result<bool> {
        let keepers = self.keepers();
        let message = (account, id);
        let answers = keepers.iter().map(|keeper| self.ask::<bool>(keeper, DELETE, &message));
        let answers: Result<Vec<_>> = futures::future::join_all(answers).await.into_iter().collect();
        Ok(answers?.contains(&true))
    }

    /// A peer that is sent a response again keeps it once.
    pub async fn hand_over_responses(&self, patience: Duration) {
        let accounts = self.config.responses.accounts();
        let offered: usize = accounts.iter().map(|account| self.config.responses.holdings(account).responses).sum();
        if offered == 0 {
            return;
        }
        let transfers = futures::stream::iter(accounts).map(|account| self.send_responses(account));
        let transfers = transfers.buffer_unordered(TRANSFERS).take_until(tokio::time::sleep(patience));
        let responses: usize = transfers.collect::<Vec<_>>().await.into_iter().sum();
        if responses < offered {
            tracing::warn!(responses, offered, "not all stored responses were handed over");
        } else {
            tracing::info!(responses, "handed over stored responses");
        }
    }

    /// Gives how many a peer took. Tenants spread over the peers, and each goes to the same one in a second round.
    async fn send_responses(&self, account: Account) -> usize {
        let mut keepers = self.keepers();
        keepers.retain(|keeper| !keeper.is_draining);
        keepers.sort_by_key(|keeper| BuildHasherDefault::<DefaultHasher>::new().hash_one((&account, keeper.address)));
        for keeper in keepers {
            // Taken anew for each try, so that it has nothing that was deleted meanwhile.
            let Some(batch) = self.config.responses.export(&account, Instant::now()) else { return 0 };
            match self.ask::<()>(&keeper, INSERT, &batch).await {
                Ok(()) => return batch.responses(),
                Err(error) => tracing::debug!(peer = %keeper.address, "a peer took no stored responses: {error:#}"),
            }
        }
        0
    }

    fn keepers(&self) -> Vec<Keeper> {
        let peers = self.peers.lock();
        let known = peers.iter().filter_map(|(address, peer)| Some((*address, peer.as_ref()?)));
        let able = known.filter(|(_, peer)| peer.status.revision >= LEAST_REVISION);
        able.map(|(address, peer)| Keeper { address, is_draining: peer.status.is_draining, lost: peer.lost.clone() })
            .collect()
    }

    async fn ask<T: DeserializeOwned>(&self, keeper: &Keeper, path: &str, message: &impl Serialize) -> Result<T> {
        let request = self.call(Method::POST, keeper.address, path).json(message).timeout(TIMEOUT);
        let answer = async { request.send().await?.error_for_status()?.json().await };
        Ok(keeper.lost.run_until_cancelled(answer).await.context("the peer is silent")??)
    }
}

pub fn routes() -> Router<Arc<Peers>> {
    Router::new().route(FIND, post(find)).route(DELETE, post(delete)).route(INSERT, post(insert))
}

async fn find(State(peers): State<Arc<Peers>>, Json(query): Json<Query>) -> Json<Found> {
    Json(peers.config.responses.find(&query, Instant::now()))
}

async fn delete(State(peers): State<Arc<Peers>>, Json((account, id)): Json<(Account, String)>) -> Json<bool> {
    Json(peers.config.responses.delete(&account, &id, Instant::now()))
}

async fn insert(State(peers): State<Arc<Peers>>, Json(batch): Json<Batch>) -> Result<Json<()>, StatusCode> {
    let engine = &peers.engine;
    engine.observe(batch.latest());
    let is_taken = peers.config.responses.insert(batch, Instant::now(), |made| engine.is_surely_forgotten(made));
    // Asked after the insertion: a replica that is not draining yet has its own handover still before it.
    if is_taken && !peers.config.draining.is_cancelled() { Ok(Json(())) } else { Err(StatusCode::CONFLICT) }
}
