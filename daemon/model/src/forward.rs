//! The layer loop, and the operations that it asks of a back end.

use crate::decoder::{
    Attention, Decoder, ExpertsId, FeedForward, InputGate, Layer, LayerInputs, LinearId, Mixer, Mlp, NormId, Projected,
    VectorId,
};
use crate::error::Result;
use crate::recurrence::Recurrence;

/// Rows of the hidden size, in float32, to which results are added.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stream {
    Residual,
    /// A result that waits for its norm. It is zero at other times, and unused unless a layer has such a norm.
    Branch,
    /// As `Branch`, for each of the two results in [`FeedForward::NormalizedSum`], and for a shared expert that
    /// waits for its gate.
    Sum,
}

/// What a product reads.
#[derive(Clone, Copy)]
pub(crate) enum Input {
    /// What [`Ops::normalize`] gave.
    Normal,
    /// What [`Ops::attend`] or [`Ops::recur`] gave.
    Attended,
    /// What [`Output::Gated`] or [`Output::InputGate`] gave.
    Gated,
}

/// What becomes of a product.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    /// It is kept for [`Ops::store`].
    Qkv,
    /// It is kept for [`Ops::recur`] or [`Ops::add_gated`].
    Kept,
    /// `activation(its first half, its second half)`, or `activation(it, it)` if it is not gated.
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

    /// With the bias and each row's adapter, and in the product's order of outputs.
    fn linear(&mut self, linear: LinearId, input: Input, output: Output) -> Result<()>;

    /// Turns [`Output::LayerInputs`] into the layers' inputs, as [`LayerInputs`] states.
    fn finish_layer_inputs(&mut self, inputs: &LayerInputs) -> Result<()>;

    /// Normalises the heads that [`Output::Qkv`] has, and rotates the queries and keys. Keeps the queries, and writes
    /// any keys and values into the attention's layer of its pool.
    fn store(&mut self, attention: &Attention) -> Result<()>;

    /// Lets a back end drop the rows whose logits are not wanted, as they have left all that later steps need.
    /// Says whether any row is left. It comes once, after the last write to the pool, which more layers may follow.
    fn keep_rows_with_logits(&mut self) -> bool {
        true
    }

    /// Any gates are still where [`Output::Qkv`] has them.
    fn attend(&mut self, attention: &Attention) -> Result<()>;

    /// Takes [`Output::Kept`] through the layer. Advances each run's state, and writes its snapshots.
    fn recur(&mut self, recurrence: &Recurrence) -> Result<()>;

    /// Chooses each row's experts from [`Input::Normal`], which `norm` has just given.
    fn route(&mut self, experts: ExpertsId, norm: NormId) -> Result<()>;

    /// Takes [`Input::Normal`] through the chosen experts, with their biases. Adds `scale` times the weighted results.
    fn experts(&mut self, experts: ExpertsId, to: Stream, scale: f32) -> Result<()>;

    /// `to += norm(from)`, and then `from = 0`.
    fn add_normalized(&mut self, from: Stream, norm: NormId, to: Stream) -> Result<()>;

    /// `to += from * sigmoid(the one column of` [`Output::Kept`]`)`, and then `from = 0`.
    fn add_gated(&mut self, from: Stream, to: Stream) -> Result<()>;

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

    let last_writer = decoder.layers.iter().rposition(|layer| writes_to_pool(&layer.mixer));
    for (index, layer) in decoder.layers.iter().enumerate() {
        let has_rows = mix(ops, layer, Some(index) == last_writer)?;
        if !has_rows {
            return Ok(());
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

fn writes_to_pool(mixer: &Mixer) -> bool {
    match mixer {
        Mixer::Attention(attention) => attention.projected != Projected::Queries,
        Mixer::Recurrent(_) => true,
        Mixer::None => false,
    }
}

/// Runs a layer's mixer, and says whether any row is left.
fn mix<O: Ops>(ops: &mut O, layer: &Layer, is_last_writer: bool) -> Result<bool> {
    let norms = layer.mixer_norms;
    let drop_finished_rows = |ops: &mut O| if is_last_writer { ops.keep_rows_with_logits() } else { true };
    let add_result = |ops: &mut O, output: LinearId| {
        add_part(ops, norms.after, layer.residual_scale, |ops, to, scale| {
            ops.linear(output, Input::Attended, Output::Add(to, scale))
        })
    };
    match &layer.mixer {
        Mixer::Attention(attention) => {
            ops.normalize(Some(norms.before))?;
            ops.linear(attention.qkv, Input::Normal, Output::Qkv)?;
            ops.store(attention)?;
            let has_rows = drop_finished_rows(ops);
            if has_rows {
                ops.attend(attention)?;
                add_result(ops, attention.output)?;
            }
            Ok(has_rows)
        }
        Mixer::Recurrent(recurrence) => {
            ops.normalize(Some(norms.before))?;
            ops.linear(recurrence.input, Input::Normal, Output::Kept)?;
            ops.recur(recurrence)?;
            add_result(ops, recurrence.output)?;
            Ok(drop_finished_rows(ops))
        }
        Mixer::None => Ok(true),
    }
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
    if matches!(layer.feed_forward, FeedForward::None) {
        return Ok(());
    }
    let norms = layer.feed_forward_norms;
    ops.normalize(Some(norms.before))?;
    add_part(ops, norms.after, layer.residual_scale, |ops, to, scale| match layer.feed_forward {
        FeedForward::Dense(dense) => mlp(ops, dense, to, scale),
        FeedForward::Experts { routed, shared } => {
            ops.route(routed, norms.before)?;
            ops.experts(routed, to, scale)?;
            shared.map_or(Ok(()), |shared| mlp(ops, shared, to, scale))
        }
        FeedForward::GatedShared { routed, shared, gate } => {
            ops.route(routed, norms.before)?;
            ops.experts(routed, to, scale)?;
            mlp(ops, shared, Stream::Sum, scale)?;
            ops.linear(gate, Input::Normal, Output::Kept)?;
            ops.add_gated(Stream::Sum, to)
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
        FeedForward::None => Ok(()),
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
