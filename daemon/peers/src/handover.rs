//! A stopping replica names its most valuable chains to its peers, which copy them within their own budgets.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::hash::BuildHasher;
use std::net::SocketAddr;
use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use axum::http::{Method, StatusCode};
use futures::StreamExt;
use kvlodge_cache::Bequest;

use crate::blocks::Holder;
use crate::messages::Will;
use crate::{Caller, Peers, TRANSFERS};

pub const PATH: &str = "/peer/v1/inherit";
/// A peer with a full pool still takes this part of it: most of what a full pool holds never returns.
const FULL_POOL_DIVISOR: usize = 4;

/// What has been dealt to whom, so that a second round adds to the first.
#[derive(Default)]
pub struct Estate {
    rooms: BTreeMap<SocketAddr, usize>,
    total_room: usize,
    heirs: HashMap<u64, SocketAddr>,
}

impl Estate {
    /// `None` if the chain has been dealt, or no heir has room.
    fn deal(&mut self, bequest: &Bequest) -> Option<SocketAddr> {
        let chain = self.heirs.hasher().hash_one((
            bequest.owner,
            &bequest.content.tokens,
            bequest.content.adapter,
            &bequest.content.images,
        ));
        let Entry::Vacant(entry) = self.heirs.entry(chain) else { return None };
        let (address, room) = self.rooms.iter_mut().filter(|(_, room)| **room > 0).max_by_key(|(_, room)| **room)?;
        *room = room.saturating_sub(bequest.new_blocks);
        Some(*entry.insert(*address))
    }
}

impl Peers {
    pub async fn hand_over(&self, estate: &mut Estate) {
        let heirs = self.heirs();
        // What went to a peer that is now stopping too may not have been passed on.
        let is_heir = |address: &SocketAddr| heirs.iter().any(|(_, heir)| heir == address);
        estate.rooms.retain(|address, _| is_heir(address));
        estate.heirs.retain(|_, address| is_heir(address));
        for (room, address) in &heirs {
            estate.rooms.entry(*address).or_insert_with(|| {
                estate.total_room += room;
                *room
            });
        }
        let bequests = self.engine.bequests(estate.total_room).into_iter();
        let dealt: Vec<_> = bequests.filter_map(|bequest| Some((estate.deal(&bequest)?, bequest))).collect();
        let transfers = futures::stream::iter(dealt).map(|(heir, bequest)| self.bequeath(heir, bequest));
        let blocks: usize = transfers.buffer_unordered(TRANSFERS).collect::<Vec<_>>().await.into_iter().sum();
        tracing::info!(blocks, peers = heirs.len(), "handed over");
    }

    /// Returns how many blocks were offered, if the heir took the chain.
    async fn bequeath(&self, heir: SocketAddr, bequest: Bequest) -> usize {
        let blocks = bequest.new_blocks;
        let reply = self.call(Method::POST, heir, PATH).json(&Will::from(bequest)).send().await;
        if reply.is_ok_and(|reply| reply.status().is_success()) { blocks } else { 0 }
    }

    /// Each with the blocks that it has room for.
    fn heirs(&self) -> Vec<(usize, SocketAddr)> {
        let peers = self.peers.lock();
        let statuses = peers.iter().filter_map(|(address, peer)| Some((&peer.as_ref()?.status, *address)));
        let heirs = statuses.filter(|(status, _)| !status.is_draining && status.numerics == self.config.numerics);
        heirs
            .map(|(status, address)| (status.free_blocks.max(status.pool_blocks / FULL_POOL_DIVISOR), address))
            .collect()
    }
}

pub async fn inherit(State(peers): State<Arc<Peers>>, Caller(address): Caller, Json(will): Json<Will>) -> StatusCode {
    let holder = Holder { peers: peers.clone(), address, blocks: usize::MAX };
    if peers.engine.inherit(will.into(), Arc::new(holder)).await { StatusCode::OK } else { StatusCode::CONFLICT }
}
