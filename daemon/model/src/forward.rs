//! The layer loop, and the operations that it asks of a back end.

use crate::decoder::{Attention, Decoder, ExpertsId, FeedForward, LinearId, Mixer, Mlp, NormId};
use crate::error::Result;

/// What a product reads.
#[derive(Clone, Copy)]
pub(crate) enum Input {
    /// What [`Ops::normalize`] gave.
    Normal,
    /// What [`Ops::attend`] gave.
    Attended,
    /// What [`Output::Gated`] gave.
    Gated,
}

/// What becomes of a product.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    /// It is kept for [`Ops::store`].
    Qkv,
    /// SiLU of its first half multiplies its second.
    Gated,
    /// It is multiplied by this, and added to the residual.
    Residual(f32),
}

/// One pass of some rows. The back end holds the residual, and the latest value of each [`Input`].
pub(crate) trait Ops {
    /// Makes the residual from the rows' tokens or images.
    fn embed(&mut self, scale: f32) -> Result<()>;

    fn normalize(&mut self, norm: NormId) -> Result<()>;

    /// With the bias, and each row's adapter.
    fn linear(&mut self, linear: LinearId, input: Input, output: Output) -> Result<()>;

    /// Normalises and rotates the queries and keys, and writes the keys and values into a layer of the pool.
    fn store(&mut self, layer: usize, attention: &Attention) -> Result<()>;

    /// Lets a back end drop the rows whose logits are not wanted, as they have left all that later steps need.
    /// Says whether any row is left.
    fn keep_rows_with_logits(&mut self) -> bool {
        true
    }

    fn attend(&mut self, layer: usize, attention: &Attention) -> Result<()>;

    /// Routes [`Input::Normal`], which `norm` has just given, and adds `scale` times the result to the residual.
    fn experts(&mut self, experts: ExpertsId, norm: NormId, scale: f32) -> Result<()>;

    /// Hands on the logits that are wanted.
    fn logits(&mut self, norm: NormId, scale: f32) -> Result<()>;
}

pub(crate) fn forward(decoder: &Decoder, ops: &mut impl Ops) -> Result<()> {
    ops.embed(decoder.embedding_scale)?;
    for (index, layer) in decoder.layers.iter().enumerate() {
        let is_last = index + 1 == decoder.layers.len();
        let scale = layer.residual_scale;

        ops.normalize(layer.mixer_norm)?;
        match &layer.mixer {
            Mixer::Attention(attention) => {
                ops.linear(attention.qkv, Input::Normal, Output::Qkv)?;
                ops.store(index, attention)?;
                if is_last {
                    let has_rows = ops.keep_rows_with_logits();
                    if !has_rows {
                        return Ok(());
                    }
                }
                ops.attend(index, attention)?;
                ops.linear(attention.output, Input::Attended, Output::Residual(scale))?;
            }
        }

        ops.normalize(layer.feed_forward_norm)?;
        match layer.feed_forward {
            FeedForward::Dense(dense) => mlp(ops, dense, scale)?,
            FeedForward::Experts { routed, shared } => {
                ops.experts(routed, layer.feed_forward_norm, scale)?;
                if let Some(shared) = shared {
                    mlp(ops, shared, scale)?;
                }
            }
        }
    }
    ops.logits(decoder.final_norm, decoder.logit_scale)
}

fn mlp(ops: &mut impl Ops, mlp: Mlp, scale: f32) -> Result<()> {
    ops.linear(mlp.gate_up, Input::Normal, Output::Gated)?;
    ops.linear(mlp.down, Input::Gated, Output::Residual(scale))
}
