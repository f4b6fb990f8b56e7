//! A stopping replica names its most valuable chains to its peers, which copy them within their own budgets.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Json;
use axum::extract::State;
use axum::http::{Method, StatusCode};
use futures::StreamExt;
use kvlodge_backend::{Digest, Token};
use kvlodge_cache::{Bequest, Content, Tenant};
use serde::{Deserialize, Serialize};

use crate::blocks::Holder;
use crate::{Caller, Peers, TRANSFERS};

pub const PATH: &str = "/peer/v1/inherit";
/// A peer with a full pool still takes this part of it: most of what a full pool holds never returns.
const FULL_POOL_DIVISOR: usize = 4;

#[derive(Serialize, Deserialize)]
pub struct Will {
    tenant: String,
    is_listed: bool,
    salt_mark: Digest,
    owner: Digest,
    tokens: Vec<Token>,
    adapter: Option<(usize, Digest)>,
    image_starts: Vec<(usize, Digest)>,
    idle: Duration,
}

impl From<Bequest> for Will {
    fn from(Bequest { tenant, salt_mark, owner, content, idle, .. }: Bequest) -> Self {
        let is_listed = matches!(tenant, Tenant::Listed(_));
        let (Tenant::Listed(tenant) | Tenant::Unlisted(tenant)) = tenant;
        let image_starts = content.images.into_iter().map(|(span, identity)| (span.start, identity)).collect();
        Self {
            tenant,
            is_listed,
            salt_mark,
            owner,
            tokens: content.tokens,
            adapter: content.adapter,
            image_starts,
            idle,
        }
    }
}

impl From<Will> for Bequest {
    fn from(will: Will) -> Self {
        let tenant = if will.is_listed { Tenant::Listed(will.tenant) } else { Tenant::Unlisted(will.tenant) };
        let images = will.image_starts.into_iter().map(|(start, identity)| (start..start.saturating_add(1), identity));
        let content = Content { tokens: will.tokens, adapter: will.adapter, images: images.collect() };
        Self { tenant, salt_mark: will.salt_mark, owner: will.owner, content, idle: will.idle, new_blocks: 0 }
    }
}

impl Peers {
    /// Can be repeated: a peer copies only what it lacks.
    pub async fn hand_over(&self) {
        let mut heirs = self.heirs();
        let bequests = self.engine.bequests(heirs.iter().map(|(room, _)| room).sum());
        let transfers =
            bequests.into_iter().filter_map(|bequest| {
                let (room, address) = heirs.iter_mut().max()?;
                *room = room.saturating_sub(bequest.new_blocks);
                let blocks = bequest.new_blocks;
                let call = self.call(Method::POST, *address, PATH).json(&Will::from(bequest));
                Some(async move {
                    if call.send().await.is_ok_and(|reply| reply.status().is_success()) { blocks } else { 0 }
                })
            });
        let transfers = futures::stream::iter(transfers.collect::<Vec<_>>()).buffer_unordered(TRANSFERS);
        let blocks: usize = transfers.fold(0, async |sum, blocks| sum + blocks).await;
        tracing::info!(blocks, peers = heirs.len(), "handed over");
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
