//! Everything that a step writes, set aside once.

use std::ops::Range;

use kvlodge_backend::Shape;
use kvlodge_kernels::{Attention, Blocks, Cpu, Error, KvPool, Mixture, MixtureSize, Operand, Rows};

use super::recurrence::Recurrent;
use crate::decoder::{Decoder, Heads};
use crate::layout::Layout;
use crate::lora::most_fused_ranks;
use crate::routing::Routing;
use crate::step::PASS_ROWS;

/// The most rows of logits that are held at a time.
pub(super) const LOGIT_ROWS: usize = 48;

/// What attention needs for one shape of heads.
pub(super) struct Cache {
    pub plan: Attention,
    pub attended: Rows,
}

impl Cache {
    fn new(cpu: &Cpu, heads: Heads, shape: Shape) -> Result<Self, Error> {
        Ok(Self {
            plan: Attention::new(cpu, heads, shape.block_size, PASS_ROWS)?,
            attended: Rows::new(PASS_ROWS, heads.queries * heads.size)?,
        })
    }
}

fn pool(cpu: &mut Cpu, shape: Shape, layout: &Layout) -> Result<KvPool, Error> {
    if layout.is_plain() {
        let layers: Vec<_> = layout.places.iter().map(|place| place.heads).collect();
        return KvPool::by_head(cpu, &layers, layout.dtype, shape.blocks * shape.block_size);
    }
    let layers: Vec<_> = layout.places.iter().map(|place| (place.heads, place.offset)).collect();
    let blocks = Blocks { count: shape.blocks, slots: shape.block_size, bytes: layout.block_bytes() };
    KvPool::by_block(cpu, &layers, layout.dtype, blocks)
}

pub(super) struct Workspace {
    pub cpu: Cpu,
    pub pool: KvPool,
    /// For each of the decoder's pools.
    pub caches: Vec<Cache>,
    /// For each of the decoder's rotaries.
    pub angles: Vec<Rows>,
    /// In the order of [`crate::forward::Stream`]. A pass leaves all but the residual as zeros.
    pub streams: [Rows; 3],
    /// Also [`crate::forward::Output::Kept`].
    pub qkv: Rows,
    pub recurrent: Option<Recurrent>,
    pub layer_inputs: Rows,
    /// The tokens' rows of the layers' table.
    pub table_rows: Rows,
    pub input_gates: Rows,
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
    pub fn new(mut cpu: Cpu, decoder: &Decoder, shape: Shape, layout: &Layout) -> Result<Self, Error> {
        let all_heads = || decoder.pools.iter().map(|pool| pool.heads);
        let all_inputs = decoder.layers.len() * decoder.layer_input_width();
        let rows = |width| Rows::new(PASS_ROWS, width);
        let packing = cpu.packing();
        let operand = |width| Operand::new(packing, PASS_ROWS, width);
        let mixture = MixtureSize {
            experts: decoder.experts.iter().map(|experts| experts.count).max().unwrap_or(0),
            choices: decoder.experts.iter().map(|experts| experts.rule.top_k * PASS_ROWS).max().unwrap_or(0),
            hidden: decoder.hidden,
            intermediate: decoder.widest_expert(),
        };
        Ok(Self {
            caches: all_heads().map(|heads| Cache::new(&cpu, heads, shape)).collect::<Result<_, _>>()?,
            pool: pool(&mut cpu, shape, layout)?,
            cpu,
            angles: decoder.rotaries.iter().map(|rotary| rows(rotary.width())).collect::<Result<_, _>>()?,
            streams: [rows(decoder.hidden)?, rows(decoder.hidden)?, rows(decoder.hidden)?],
            qkv: rows(decoder.widest_mixer_input())?,
            recurrent: decoder.recurrences().next().map(|first| Recurrent::new(first, shape.blocks)).transpose()?,
            layer_inputs: rows(all_inputs)?,
            table_rows: rows(all_inputs)?,
            input_gates: rows(decoder.layer_input_width())?,
            logits: Rows::new(LOGIT_ROWS, decoder.vocabulary)?,
            normal: operand(decoder.hidden)?,
            attended_packed: operand(decoder.widest_mixer_result())?,
            gated: operand(decoder.widest_mlp())?,
            reduced: operand(most_fused_ranks(decoder))?,
            adapted: Vec::with_capacity(PASS_ROWS),
            router_logits: rows(mixture.experts)?,
            routing: Routing::with_capacity(mixture.choices),
            mixture: Mixture::new(packing, mixture)?,
        })
    }
}
