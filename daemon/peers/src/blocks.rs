//! Copying blocks: the numerics and the names go one way, and the slots of as many as are held come back.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::{Method, StatusCode};
use futures::channel::mpsc;
use futures::{SinkExt, StreamExt, TryStreamExt};
use kvlodge_cache::Name;
use kvlodge_engine::{Offer, Supplier, Wanted};
use tokio::io::AsyncReadExt;
use tokio_util::io::StreamReader;
use tokio_util::sync::CancellationToken;

use crate::Peers;

pub const PATH: &str = "/peer/v1/blocks";
/// What passes between two steps of an engine.
const BATCH_BYTES: usize = 24 << 20;
const TRANSFER_TIMEOUT: Duration = Duration::from_secs(60);

/// A peer that is thought to hold a chain's first `blocks` blocks.
pub struct Holder {
    pub peers: Arc<Peers>,
    pub address: SocketAddr,
    pub blocks: usize,
}

impl Supplier for Holder {
    fn offer(&self, wanted: &Wanted) -> Option<Offer> {
        let held = self.blocks.saturating_sub(wanted.depth);
        let blocks = held.min(wanted.names.len());
        if blocks == 0 {
            return None;
        }
        let peers = self.peers.clone();
        let address = self.address;
        let names = wanted.names[..blocks].to_vec();
        let (supply, supplied) = mpsc::channel(peers.batch_blocks());
        let unwanted = CancellationToken::new();
        let wanted = unwanted.clone().drop_guard();
        self.peers.runtime.spawn(async move {
            let outcome = unwanted.run_until_cancelled(peers.receive(address, &names, supply)).await;
            if let Some(Err(error)) = outcome {
                tracing::debug!(peer = %address, "a copy of blocks ended early: {error:#}");
            }
        });
        // Dropping the supply ends the transfer.
        let supply = supplied.inspect(move |_| {
            let _kept = &wanted;
        });
        Some(Offer { blocks, supply: supply.boxed() })
    }
}

impl Peers {
    fn batch_blocks(&self) -> usize {
        BATCH_BYTES.div_ceil(self.config.block_bytes)
    }

    async fn receive(&self, address: SocketAddr, names: &[Name], mut supply: mpsc::Sender<Vec<u8>>) -> Result<()> {
        let _turn = self.receiving.acquire().await?;
        let body: Vec<u8> = self.config.numerics.into_iter().chain(names.iter().flat_map(|name| name.0)).collect();
        let request = self.call(Method::POST, address, PATH).timeout(TRANSFER_TIMEOUT).body(body);
        let response = request.send().await?.error_for_status()?;
        let mut bytes = StreamReader::new(response.bytes_stream().map_err(std::io::Error::other));
        for _ in names {
            let mut slots = vec![0; self.config.block_bytes];
            bytes.read_exact(&mut slots).await?;
            supply.send(slots).await?;
        }
        Ok(())
    }
}

pub async fn send(State(peers): State<Arc<Peers>>, body: Bytes) -> Result<Body, StatusCode> {
    let names = body.strip_prefix(&peers.config.numerics).ok_or(StatusCode::CONFLICT)?;
    let names: Vec<Name> = names.as_chunks().0.iter().copied().map(Name).collect();
    Ok(Body::from_stream(async_stream::stream! {
        let _turn = peers.sending.acquire().await;
        for batch in names.chunks(peers.batch_blocks()) {
            let blocks = peers.engine.read_blocks(batch.to_vec()).await;
            let has_gap = blocks.len() < batch.len();
            for slots in blocks {
                yield Ok::<_, Infallible>(slots);
            }
            if has_gap {
                break;
            }
        }
    }))
}
