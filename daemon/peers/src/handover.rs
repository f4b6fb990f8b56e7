//! A stopping replica names its most valuable chains to its peers, which copy them within their own budgets.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{Method, StatusCode};
use futures::StreamExt;
use kvlodge_cache::HandoverChain;

use crate::blocks::Holder;
use crate::messages::HandoverMessage;
use crate::{Caller, Peers, TRANSFERS};

/// Released replicas hand over on this path, also during a rollout.
pub const PATH: &str = "/peer/v1/inherit";
/// A peer with a full pool still takes this part of it: most of what a full pool holds never returns.
const FULL_POOL_DIVISOR: usize = 4;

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
    pub async fn hand_over(&self, plan: &mut HandoverPlan) {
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
        let transfers = futures::stream::iter(assigned).map(|(receiver, handover)| self.send_chain(receiver, handover));
        let blocks: usize = transfers.buffer_unordered(TRANSFERS).collect::<Vec<_>>().await.into_iter().sum();
        tracing::info!(blocks, peers = receivers.len(), "handed over");
    }

    /// Returns how many blocks were offered, if the receiver took the chain.
    async fn send_chain(&self, receiver: SocketAddr, handover: HandoverChain) -> usize {
        let blocks = handover.new_blocks;
        let reply = self.call(Method::POST, receiver, PATH).json(&HandoverMessage::from(handover)).send().await;
        if reply.is_ok_and(|reply| reply.status().is_success()) { blocks } else { 0 }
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
) -> StatusCode {
    let holder = Holder { peers: peers.clone(), address, blocks: usize::MAX };
    let is_accepted = peers.engine.accept_handover(message.into(), Arc::new(holder)).await;
    if is_accepted { StatusCode::OK } else { StatusCode::CONFLICT }
}
