//! A stopping replica names its most valuable chains to its peers, which copy them within their own budgets.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use axum::Json;
use axum::extract::State;
use axum::http::{Method, StatusCode};
use futures::StreamExt;
use kvlodge_cache::HandoverChain;
use kvlodge_engine::Rejection;
use serde::{Deserialize, Serialize};

use crate::blocks::Holder;
use crate::messages::HandoverMessage;
use crate::{Caller, Peers, TRANSFERS};

/// Released replicas hand over on this path, also during a rollout.
pub const PATH: &str = "/peer/v1/inherit";
/// A peer with a full pool still takes this part of it: most of what a full pool holds never returns.
const FULL_POOL_DIVISOR: usize = 4;

/// The answer to a chain.
#[derive(Serialize, Deserialize)]
pub struct Receipt {
    /// The blocks at its end that the receiver does not hold.
    missing_blocks: usize,
}

/// What has been assigned to whom, so that a second round adds to the first.
#[derive(Default)]
pub struct HandoverPlan {
    rooms: BTreeMap<SocketAddr, usize>,
    total_room: usize,
    receivers: HashMap<u64, SocketAddr>,
}

impl HandoverPlan {
    /// `None` if the chain has been assigned, or no receiver has room.
    fn assign(&mut self, handover: &HandoverChain) -> Option<SocketAddr> {
        let chain = self.receivers.hasher().hash_one((
            handover.owner,
            &handover.content.tokens,
            handover.content.adapter,
            &handover.content.images,
        ));
        if self.receivers.contains_key(&chain) {
            return None;
        }
        let (address, room) = self.rooms.iter_mut().filter(|(_, room)| **room > 0).max_by_key(|(_, room)| **room)?;
        *room = room.saturating_sub(handover.new_blocks);
        self.receivers.insert(chain, *address);
        Some(*address)
    }
}

impl Peers {
    pub async fn hand_over(&self, plan: &mut HandoverPlan, patience: Duration) {
        let receivers = self.receivers();
        // What went to a peer that is now stopping too may not have been passed on.
        let is_receiver = |address: &SocketAddr| receivers.iter().any(|(_, receiver)| receiver == address);
        plan.rooms.retain(|address, _| is_receiver(address));
        plan.receivers.retain(|_, address| is_receiver(address));
        for (room, address) in &receivers {
            if let Entry::Vacant(entry) = plan.rooms.entry(*address) {
                entry.insert(*room);
                plan.total_room += room;
            }
        }
        let mut assigned = Vec::new();
        for handover in self.engine.handover_chains(plan.total_room) {
            let receiver = plan.assign(&handover);
            if let Some(receiver) = receiver {
                assigned.push((receiver, handover));
            }
        }
        self.send_chains(assigned, receivers.len(), patience).await;
    }

    async fn send_chains(&self, assigned: Vec<(SocketAddr, HandoverChain)>, peers: usize, patience: Duration) {
        let offered: usize = assigned.iter().map(|(_, chain)| chain.new_blocks).sum();
        let send = |(receiver, chain): (SocketAddr, HandoverChain)| async move {
            (receiver, chain.new_blocks, self.send_chain(receiver, chain).await)
        };
        let transfers = futures::stream::iter(assigned).map(send).buffer_unordered(TRANSFERS);
        let outcomes: Vec<_> = transfers.take_until(tokio::time::sleep(patience)).collect().await;

        let mut blocks = 0;
        let mut first_failure = None;
        for (receiver, new_blocks, outcome) in outcomes {
            let failure = match outcome {
                Ok(Receipt { missing_blocks }) => {
                    blocks += new_blocks.saturating_sub(missing_blocks);
                    (missing_blocks > 0).then(|| format!("{receiver} took only part of a chain"))
                }
                Err(error) => Some(format!("{receiver}: {error:#}")),
            };
            first_failure = first_failure.or(failure);
        }
        tracing::info!(blocks, peers, "handed over");
        if blocks < offered {
            let reason = first_failure.unwrap_or_else(|| format!("the rest was given up after {patience:?}"));
            tracing::warn!(blocks, offered, reason, "a handover fell short");
        }
    }

    async fn send_chain(&self, receiver: SocketAddr, handover: HandoverChain) -> Result<Receipt> {
        let reply = self.call(Method::POST, receiver, PATH).json(&HandoverMessage::from(handover)).send().await?;
        ensure!(reply.status().is_success(), "it refused a chain with {}", reply.status());
        // Released replicas answer with an empty body, however much they took.
        let body = reply.bytes().await?;
        Ok(serde_json::from_slice(&body).unwrap_or(Receipt { missing_blocks: 0 }))
    }

    /// Each with the blocks that it has room for.
    fn receivers(&self) -> Vec<(usize, SocketAddr)> {
        let peers = self.peers.lock();
        let statuses = peers.iter().filter_map(|(address, peer)| Some((&peer.as_ref()?.status, *address)));
        let receivers = statuses.filter(|(status, _)| !status.is_draining && status.numerics == self.config.numerics);
        receivers
            .map(|(status, address)| (status.free_blocks.max(status.pool_blocks / FULL_POOL_DIVISOR), address))
            .collect()
    }
}

pub async fn accept_handover(
    State(peers): State<Arc<Peers>>,
    Caller(address): Caller,
    Json(message): Json<HandoverMessage>,
) -> Result<Json<Receipt>, StatusCode> {
    let chain = HandoverChain::from(message);
    let offered = chain.content.tokens.len() / peers.config.block_size;
    let holder = Holder {
        peers: peers.clone(),
        address,
        blocks: usize::MAX,
        point: Some(chain.content.tokens.len()),
        speed: None,
    };
    // Told here too, since a stopping replica's log often goes with its pod.
    let blocks = match peers.engine.accept_handover(chain, Arc::new(holder)).await {
        Ok(blocks) => blocks,
        Err(rejection) => {
            tracing::warn!(peer = %address, offered, reason = describe(&rejection), "a handed-over chain was refused");
            return Err(StatusCode::CONFLICT);
        }
    };
    if blocks < offered {
        tracing::warn!(peer = %address, blocks, offered, "a handed-over chain was cut short");
    }
    Ok(Json(Receipt { missing_blocks: offered.saturating_sub(blocks) }))
}

/// In other words than a client gets, since those can name a token.
fn describe(rejection: &Rejection) -> &'static str {
    match rejection {
        Rejection::NoPolicy => "no cache policy is in force",
        Rejection::UnknownTenant => "its tenant is not admitted here, or has another salt",
        Rejection::AdapterGone => "its adapter is not loaded here",
        Rejection::TooManyUnlisted { .. } => "too many unlisted tenants are active",
        Rejection::Broken => "the model has failed",
        _ => "it does not suit this model",
    }
}
