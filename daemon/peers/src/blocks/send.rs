//! The holder's side of a copy.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::mpsc::{Sender, channel};

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::StatusCode;
use kvlodge_cache::Name;

use crate::Peers;

/// An idle engine reads at once. It is asked for little at a time, which is sent while the processor still has it.
const IDLE_BATCH_BYTES: usize = 1 << 20;

/// A block whose buffer goes back to be filled again once it has been sent.
struct Reused {
    slots: Vec<u8>,
    spare: Sender<Vec<u8>>,
}

impl AsRef<[u8]> for Reused {
    fn as_ref(&self) -> &[u8] {
        &self.slots
    }
}

impl Drop for Reused {
    fn drop(&mut self) {
        _ = self.spare.send(std::mem::take(&mut self.slots));
    }
}

pub async fn send(State(peers): State<Arc<Peers>>, body: Bytes) -> Result<Body, StatusCode> {
    let names = body.strip_prefix(&peers.config.numerics).ok_or(StatusCode::CONFLICT)?;
    let names: Vec<Name> = names.as_chunks().0.iter().copied().map(Name).collect();
    let idle_batch = IDLE_BATCH_BYTES.div_ceil(peers.config.block_bytes);
    Ok(Body::from_stream(async_stream::stream! {
        let _turn = peers.sending.acquire().await;
        let (spare, spares) = channel();
        let mut unread = &names[..];
        let mut unsent = Vec::new();
        loop {
            let batch = if peers.engine.is_busy() { peers.batch_blocks } else { idle_batch };
            let (asked, rest) = unread.split_at(batch.min(unread.len()));
            let buffers = spares.try_iter().take(asked.len()).collect();
            let reading = (!asked.is_empty()).then(|| peers.engine.read_blocks(asked.to_vec(), buffers));
            // The end of the batch before is sent while this one is read.
            for block in unsent {
                yield Ok::<_, Infallible>(block);
            }
            let Some(reading) = reading else { break };
            let read = reading.await;
            let has_gap = read.len() < asked.len();
            unread = if has_gap { &[] } else { rest };

            let reused = |slots| Bytes::from_owner(Reused { slots, spare: spare.clone() });
            let mut blocks: Vec<_> = read.into_iter().map(reused).collect();
            unsent = blocks.split_off(blocks.len().saturating_sub(idle_batch));
            for block in blocks {
                yield Ok(block);
            }
        }
    }))
}
