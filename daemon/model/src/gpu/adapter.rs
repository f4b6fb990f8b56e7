//! Adapters in GPU memory, within what was set aside for them.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use kvlodge_cuda::{Gpu, LowRank};

use super::weights::{in_order, upload};
use crate::decoder::Decoder;
use crate::error::{Error, Result};
use crate::lora::{self, FusedUpdate, Target, Update};

/// The kernels read ranks eight at a time.
const RANK_STEP: usize = 8;

pub(crate) struct AdapterBudget {
    gpu: Gpu,
    bytes: u64,
    used: AtomicU64,
}

impl AdapterBudget {
    pub fn new(gpu: &Gpu, bytes: u64) -> Arc<Self> {
        Arc::new(Self { gpu: gpu.clone(), bytes, used: AtomicU64::new(0) })
    }
}

pub(crate) struct GpuAdapter {
    /// It is dropped first, and so readies the thread for freeing the matrices.
    share: Share,
    pub(super) matrices: LowRank,
}

/// Bytes of the budget, which return to it when this is dropped.
struct Share {
    budget: Arc<AdapterBudget>,
    bytes: u64,
}

impl GpuAdapter {
    pub fn size(decoder: &Decoder, targets: impl Iterator<Item = Target>) -> usize {
        let linears = decoder.linears.iter().zip(lora::fused_ranks(decoder, targets, RANK_STEP));
        let values: usize = linears.map(|(linear, ranks)| ranks * (linear.inputs + linear.outputs())).sum();
        values * size_of::<half::bf16>()
    }

    pub fn new(decoder: &Decoder, budget: &Arc<AdapterBudget>, updates: &[Update]) -> Result<Self> {
        let bytes = Self::size(decoder, updates.iter().map(|update| update.target)) as u64;
        let take = |used: u64| Some(used + bytes).filter(|used| *used <= budget.bytes);
        budget.used.fetch_update(Ordering::Relaxed, Ordering::Relaxed, take).map_err(|used| {
            let all = budget.bytes;
            Error::Options(format!("it takes {bytes} bytes, and others use {used} of spec.adapterMemory's {all}"))
        })?;
        let share = Share { budget: budget.clone(), bytes };
        let device = budget.gpu.device();
        let send = |linear, FusedUpdate { ranks, down, up }| {
            Ok::<_, Error>([upload(&down, down.len() / ranks, device)?, in_order(linear, upload(&up, ranks, device)?)?])
        };
        let all_fused = decoder.linears.iter().zip(lora::fuse(decoder, updates, RANK_STEP));
        let factors = all_fused.map(|(linear, fused)| fused.map(|fused| send(linear, fused)).transpose());
        Ok(Self { share, matrices: LowRank::new(&budget.gpu, factors.collect::<Result<_>>()?)? })
    }

    pub(super) fn is_on(&self, gpu: &Gpu) -> bool {
        self.share.budget.gpu.device().same_device(gpu.device())
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        // Any thread can be the last to hold an adapter, and its tensors are freed next.
        self.budget.gpu.use_on_this_thread();
        self.budget.used.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
