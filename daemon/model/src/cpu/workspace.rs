//! Everything that a step writes, set aside once.

use std::ops::Range;

use kvlodge_backend::Shape;
use kvlodge_kernels::{Attention, Cpu, Error, Heads, KvDtype, KvPool, Mixture, MixtureSize, Operand, Rows};

use crate::decoder::Decoder;
use crate::lora::most_fused_ranks;
use crate::routing::Routing;
use crate::step::PASS_ROWS;

/// The most rows of logits that are held at a time.
pub(super) const LOGIT_ROWS: usize = 48;

pub(super) struct Workspace {
    pub cpu: Cpu,
    pub pool: KvPool,
    pub attention: Attention,
    /// For each of the decoder's rotaries.
    pub angles: Vec<Rows>,
    pub residual: Rows,
    pub qkv: Rows,
    pub attended: Rows,
    pub logits: Rows,
    pub normal: Operand,
    pub attended_packed: Operand,
    pub gated: Operand,
    /// What adapters reduce a product's input to.
    pub reduced: Operand,
    /// Stretches of rows that share an adapter.
    pub adapted: Vec<Range<usize>>,
    pub router_logits: Rows,
    pub routing: Routing,
    pub mixture: Mixture,
}

impl Workspace {
    pub fn new(mut cpu: Cpu, decoder: &Decoder, shape: Shape, dtype: KvDtype) -> Result<Self, Error> {
        let heads = Heads { queries: decoder.heads.queries, kv: decoder.heads.kv, size: decoder.heads.size };
        let packing = cpu.packing();
        let operand = |width| Operand::new(packing, PASS_ROWS, width);
        let mixture = MixtureSize {
            experts: decoder.experts.iter().map(|experts| experts.count).max().unwrap_or(0),
            choices: decoder.experts.iter().map(|experts| experts.top_k * PASS_ROWS).max().unwrap_or(0),
            hidden: decoder.hidden,
            intermediate: decoder.widest_expert(),
        };
        Ok(Self {
            attention: Attention::new(&cpu, heads, shape.block_size, PASS_ROWS)?,
            pool: KvPool::new(&mut cpu, heads, dtype, decoder.layers.len(), shape.blocks * shape.block_size)?,
            cpu,
            angles: decoder.rotaries.iter().map(|_| Rows::new(PASS_ROWS, heads.size)).collect::<Result<_, _>>()?,
            residual: Rows::new(PASS_ROWS, decoder.hidden)?,
            qkv: Rows::new(PASS_ROWS, heads.width())?,
            attended: Rows::new(PASS_ROWS, heads.queries * heads.size)?,
            logits: Rows::new(LOGIT_ROWS, decoder.vocabulary)?,
            normal: operand(decoder.hidden)?,
            attended_packed: operand(heads.queries * heads.size)?,
            gated: operand(decoder.widest_mlp())?,
            reduced: operand(most_fused_ranks(decoder))?,
            adapted: Vec::with_capacity(PASS_ROWS),
            router_logits: Rows::new(PASS_ROWS, mixture.experts)?,
            routing: Routing::with_capacity(mixture.choices, mixture.experts),
            mixture: Mixture::new(packing, mixture)?,
        })
    }
}
