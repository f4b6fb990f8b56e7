//! The layer loop, and the operations that it asks of a back end.

use crate::decoder::{
    Attention, Decoder, ExpertsId, FeedForward, InputGate, Layer, LayerInputs, LinearId, Mixer, Mlp, NormId, Projected,
    VectorId,
};
use crate::error::Result;

/// Rows of the hidden size, in float32, to which results are added.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stream {
    Residual,
    /// A result that waits for its norm. It is zero at other times, and unused unless a layer has such a norm.
    Branch,
    /// As `Branch`, for each of the two results in [`FeedForward::NormalizedSum`].
    Sum,
}

/// What a product reads.
#[derive(Clone, Copy)]
pub(crate) enum Input {
    /// What [`Ops::normalize`] gave.
    Normal,
    /// What [`Ops::attend`] gave.
    Attended,
    /// What [`Output::Gated`] or [`Output::InputGate`] gave.
    Gated,
}

/// What becomes of a product.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    /// It is kept for [`Ops::store`].
    Qkv,
    /// `activation(its first half, its second half)`.
    Gated,
    /// It is kept for [`Ops::finish_layer_inputs`].
    LayerInputs,
    /// `activation(all of it, the input of this layer)`.
    InputGate(usize),
    /// It is multiplied by this, and added to the stream.
    Add(Stream, f32),
}

/// One pass of some rows. The back end holds each [`Stream`], the latest value of each [`Input`], and the layers' inputs.
pub(crate) trait Ops {
    /// Makes the residual from the rows' tokens or images, times `scale`. The other streams start as zero.
    fn embed(&mut self, scale: f32) -> Result<()>;

    /// Makes [`Input::Normal`] from the residual. With no norm, it is a copy.
    fn normalize(&mut self, norm: Option<NormId>) -> Result<()>;

    /// With the bias, and each row's adapter.
    fn linear(&mut self, linear: LinearId, input: Input, output: Output) -> Result<()>;

    /// Turns [`Output::LayerInputs`] into the layers' inputs, as [`LayerInputs`] states.
    fn finish_layer_inputs(&mut self, inputs: &LayerInputs) -> Result<()>;

    /// Normalises the heads that [`Output::Qkv`] has, and rotates the queries and keys. Keeps the queries, and writes
    /// any keys and values into the attention's layer of its pool.
    fn store(&mut self, attention: &Attention) -> Result<()>;

    /// Lets a back end drop the rows whose logits are not wanted, as they have left all that later steps need.
    /// Says whether any row is left. It comes after the last `store` that writes, which more layers may follow.
    fn keep_rows_with_logits(&mut self) -> bool {
        true
    }

    fn attend(&mut self, attention: &Attention) -> Result<()>;

    /// Chooses each row's experts from [`Input::Normal`], which `norm` has just given.
    fn route(&mut self, experts: ExpertsId, norm: NormId) -> Result<()>;

    /// Takes [`Input::Normal`] through the chosen experts, with their biases. Adds `scale` times the weighted results.
    fn experts(&mut self, experts: ExpertsId, to: Stream, scale: f32) -> Result<()>;

    /// `to += norm(from)`, and then `from = 0`.
    fn add_normalized(&mut self, from: Stream, norm: NormId, to: Stream) -> Result<()>;

    /// Multiplies the residual by a vector's one value.
    fn scale_residual(&mut self, scale: VectorId) -> Result<()>;

    /// Hands on the logits that are wanted: the head's product times `scale`, and then `cap * tanh(logit / cap)`.
    fn logits(&mut self, norm: NormId, scale: f32, cap: Option<f32>) -> Result<()>;
}

pub(crate) fn forward(decoder: &Decoder, ops: &mut impl Ops) -> Result<()> {
    ops.embed(decoder.embedding_scale)?;
    if let Some(inputs) = &decoder.layer_inputs {
        ops.normalize(None)?;
        ops.linear(inputs.projection, Input::Normal, Output::LayerInputs)?;
        ops.finish_layer_inputs(inputs)?;
    }

    let mut writers_left: usize = decoder.pools.iter().map(|pool| pool.layers).sum();
    for (index, layer) in decoder.layers.iter().enumerate() {
        ops.normalize(Some(layer.mixer_norms.before))?;
        match &layer.mixer {
            Mixer::Attention(attention) => {
                ops.linear(attention.qkv, Input::Normal, Output::Qkv)?;
                ops.store(attention)?;
                if attention.projected != Projected::Queries {
                    writers_left -= 1;
                    let has_rows = if writers_left == 0 { ops.keep_rows_with_logits() } else { true };
                    if !has_rows {
                        return Ok(());
                    }
                }
                ops.attend(attention)?;
                add_part(ops, layer.mixer_norms.after, layer.residual_scale, |ops, to, scale| {
                    ops.linear(attention.output, Input::Attended, Output::Add(to, scale))
                })?;
            }
        }
        feed_forward(ops, layer)?;
        if let Some(gate) = layer.input_gate {
            input_gate(ops, gate, index)?;
        }
        if let Some(scale) = layer.output_scale {
            ops.scale_residual(scale)?;
        }
    }
    ops.logits(decoder.final_norm, decoder.logit_scale, decoder.logit_cap)
}

/// Adds a part's result to the residual, under `norm` or else times `scale`. The part is told where to add it.
fn add_part<O: Ops>(
    ops: &mut O,
    norm: Option<NormId>,
    scale: f32,
    part: impl FnOnce(&mut O, Stream, f32) -> Result<()>,
) -> Result<()> {
    let Some(norm) = norm else { return part(ops, Stream::Residual, scale) };
    part(ops, Stream::Branch, 1.0)?;
    ops.add_normalized(Stream::Branch, norm, Stream::Residual)
}

fn feed_forward(ops: &mut impl Ops, layer: &Layer) -> Result<()> {
    let norms = layer.feed_forward_norms;
    ops.normalize(Some(norms.before))?;
    add_part(ops, norms.after, layer.residual_scale, |ops, to, scale| match layer.feed_forward {
        FeedForward::Dense(dense) => mlp(ops, dense, to, scale),
        FeedForward::Experts { routed, shared } => {
            ops.route(routed, norms.before)?;
            ops.experts(routed, to, scale)?;
            shared.map_or(Ok(()), |shared| mlp(ops, shared, to, scale))
        }
        FeedForward::NormalizedSum { dense, after_dense, router_norm, routed, routed_norms: [before, after] } => {
            mlp(ops, dense, Stream::Sum, 1.0)?;
            ops.add_normalized(Stream::Sum, after_dense, to)?;
            ops.normalize(Some(router_norm))?;
            ops.route(routed, router_norm)?;
            ops.normalize(Some(before))?;
            ops.experts(routed, Stream::Sum, 1.0)?;
            ops.add_normalized(Stream::Sum, after, to)
        }
    })
}

fn mlp(ops: &mut impl Ops, mlp: Mlp, to: Stream, scale: f32) -> Result<()> {
    ops.linear(mlp.gate_up, Input::Normal, Output::Gated)?;
    ops.linear(mlp.down, Input::Gated, Output::Add(to, scale))
}

fn input_gate(ops: &mut impl Ops, gate: InputGate, layer: usize) -> Result<()> {
    ops.normalize(None)?;
    ops.linear(gate.gate, Input::Normal, Output::InputGate(layer))?;
    ops.linear(gate.down, Input::Gated, Output::Add(Stream::Branch, 1.0))?;
    ops.add_normalized(Stream::Branch, gate.norm, Stream::Residual)
}
