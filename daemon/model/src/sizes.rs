//! How much of the machine's memory a checkpoint's matrices take.

use std::path::Path;

use kvlodge_checkpoint::Safetensors;
use kvlodge_kernels::Cpu;

use crate::config::Config;
use crate::cpu::Packer;
use crate::error::{Error, Result};
use crate::load::with_checkpoint;
use crate::options::{Kernels, Quantization};
use crate::weights::StoredWeights;

/// Of the decoder's matrices, without its routers.
#[derive(Clone, Copy, Debug)]
pub struct MatrixBytes {
    /// In the files.
    pub stored: u64,
    pub loaded: u64,
}

impl MatrixBytes {
    /// Reads none of the weights.
    pub fn read(folder: &Path, config: &Config, kernels: Kernels, quantization: Quantization) -> Result<Self> {
        with_checkpoint(&Safetensors::of_model(folder)?, config, |checkpoint| {
            let weights = StoredWeights::find(&config.decoder, checkpoint)?;
            let stored: usize =
                weights.matrices_and_experts().flat_map(|matrix| matrix.weights).map(|weight| weight.bytes()).sum();
            let loaded = match kernels.set() {
                Some(set) => {
                    let cpu = Cpu::emulated(set, quantization.format(), 1)
                        .map_err(|error| Error::Options(error.to_string()))?;
                    Packer::bytes(cpu.packing(), &weights)? as u64
                }
                None => weights
                    .matrices_and_experts()
                    .map(|matrix| matrix.linear.parameters() * size_of::<half::bf16>() as u64)
                    .sum(),
            };
            Ok(Self { stored: stored as u64, loaded })
        })
    }
}
