//! Stopping: running requests finish, and the cache goes to the peers and the disk.

use std::sync::Arc;
use std::time::Duration;

use kvlodge_engine::{Engine, Tier};
use kvlodge_peers::{HandoverPlan, Peers};
use kvlodge_spill::Spill;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use crate::replica::Replica;

const HANDOVER_TIMEOUT: Duration = Duration::from_secs(20);
const SPILL_TIMEOUT: Duration = Duration::from_secs(60);
const CLOSING_TIMEOUT: Duration = Duration::from_secs(1);
const SPILL_BATCH_BYTES: u64 = 32 << 20;

/// The tenant port closes when draining starts, and the admin port on `closing`.
pub async fn drain(replica: &Replica, tenants: JoinHandle<()>, closing: CancellationToken, admins: JoinHandle<()>) {
    replica.draining.cancel();
    let peers = replica.peers.get();
    let mut plan = HandoverPlan::default();
    // At once, since new requests already go elsewhere, and again for what the last requests added.
    _ = tokio::join!(hand_over(peers, &mut plan), tenants, replica.guests.write());
    let spill = async {
        if let Some(model) = replica.state().map(|state| state.model.clone())
            && let Some(spill) = &model.spill
        {
            let batch = SPILL_BATCH_BYTES.div_ceil(model.block_bytes) as usize;
            _ = timeout(SPILL_TIMEOUT, spill_pool(&model.engine, spill, batch)).await;
        }
    };
    tokio::join!(hand_over(peers, &mut plan), spill);
    if let Some(peers) = peers {
        peers.close();
        closing.cancel();
        _ = timeout(CLOSING_TIMEOUT, admins).await;
    }
}

async fn hand_over(peers: Option<&Arc<Peers>>, plan: &mut HandoverPlan) {
    if let Some(peers) = peers {
        _ = timeout(HANDOVER_TIMEOUT, peers.hand_over(plan)).await;
    }
}

async fn spill_pool(engine: &Engine, spill: &Arc<Spill>, batch: usize) {
    for blocks in engine.transferable_blocks().chunks(batch) {
        let slots = engine.read_blocks(blocks.iter().map(|block| block.name).collect()).await;
        blocks.iter().zip(slots).for_each(|(block, slots)| spill.store(block.clone(), slots));
        let spill = spill.clone();
        _ = tokio::task::spawn_blocking(move || spill.settle()).await;
    }
}
