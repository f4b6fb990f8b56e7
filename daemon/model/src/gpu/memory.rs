//! How a GPU's memory is divided.

use super::pass::Workspace;
use crate::architecture::{Architecture, Projection};
use crate::error::{Error, Result};
use crate::options::GpuOptions;

/// For cuBLAS, a vision tower's activations, and what the portable operations allocate as they go.
const SPARE_BYTES: u64 = 2 << 30;

pub(crate) fn weight_bytes(architecture: &Architecture) -> u64 {
    let layer: usize = Projection::ALL.iter().map(|&which| architecture.shape(which).iter().product::<usize>()).sum();
    let tables = architecture.vocabulary * architecture.hidden * if architecture.tied { 1 } else { 2 };
    ((architecture.layers() * layer + tables) * size_of::<half::bf16>()) as u64
}

/// The pool that was asked for, or else all that is left.
pub(super) fn pool_blocks(architecture: &Architecture, options: &GpuOptions, free: u64) -> Result<usize> {
    let (weights, adapters) = (weight_bytes(architecture), options.adapter_bytes);
    let step = Workspace::bytes(architecture) + SPARE_BYTES;
    let left = free.saturating_sub(weights + step).saturating_sub(adapters);
    let block = (options.block_size as u64).saturating_mul(architecture.kv_bytes_per_token() as u64).max(1);
    let problem = match options.pool_bytes {
        _ if options.block_size == 0 => "a block of no tokens cannot be used".into(),
        Some(asked) if asked < block => format!("a pool of {asked} bytes is less than one block of {block}"),
        Some(asked) if asked > left => format!("a pool of {} MiB does not fit the GPU", asked >> 20),
        None if left < block => "the GPU has too little memory".into(),
        asked => return Ok((asked.unwrap_or(left) / block) as usize),
    };
    let [free, weights, adapters, step, left] = [free, weights, adapters, step, left].map(|bytes| bytes >> 20);
    Err(Error::Options(format!(
        "{problem}: of {free} MiB that are free, the weights take {weights} MiB, adapterMemory {adapters} MiB and the \
         largest step {step} MiB, which leaves {left} MiB"
    )))
}
