//! The decoder's operations on a GPU.

use candle_core::{DType, Tensor};
use kvlodge_backend::Run;
use kvlodge_cuda::{Adapted, AdaptedProduct, Batch, Rotation, Routed, Write};

use super::GpuBackend;
use super::weights::Matrix;
use super::workspace::{Buffer, LOGIT_ROWS};
use crate::decoder::{Attention, ExpertsId, LayerInputs, LinearId, NormId, VectorId};
use crate::error::Result;
use crate::forward::{Input, Ops, Output, Stream};
use crate::step::{Origin, Row};

const REFUSED: &str = "such a model is refused at load";

/// Takes some rows and their logits, which last until it returns.
pub(super) type TakeLogits<'a> = dyn FnMut(&[Row], &Tensor) -> candle_core::Result<()> + 'a;

pub(super) struct Pass<'a, 't> {
    pub model: &'a GpuBackend,
    pub batch: &'a Batch<'a>,
    pub runs: &'a [Run],
    pub rows: &'a [Row],
    pub adapted: Adapted<'a>,
    pub take: &'a mut TakeLogits<'t>,
}

impl Pass<'_, '_> {
    fn buffer(&self, buffer: Buffer, width: usize) -> candle_core::Result<Tensor> {
        self.model.workspace.rows(buffer, self.rows.len(), width)
    }

    fn residual(&self) -> candle_core::Result<Tensor> {
        self.buffer(Buffer::Residual, self.model.decoder.hidden)
    }

    fn queries_width(&self) -> usize {
        let heads = self.model.decoder.pools[0].heads;
        heads.queries * heads.size
    }

    fn normalize_into(&self, rows: &Tensor, norm: NormId) -> candle_core::Result<Tensor> {
        let GpuBackend { decoder, ops, weights, workspace, .. } = self.model;
        let normal = workspace.rows(Buffer::Normal, rows.dim(0)?, decoder.hidden)?;
        ops.normalize(rows, &weights.norms[norm.0], decoder.norms[norm.0].epsilon, &normal)?;
        Ok(normal)
    }

    /// With the bias.
    fn multiply(&self, input: &Tensor, matrix: &Matrix, out: &Tensor, write: Write) -> candle_core::Result<()> {
        self.model.ops.multiply(input, &matrix.weight, out, write)?;
        let Some(bias) = &matrix.bias else { return Ok(()) };
        let ones = self.model.workspace.rows(Buffer::Ones, input.dim(0)?, 1)?;
        self.model.ops.multiply(&ones, bias, out, Write::Add(write.scale()))
    }
}

impl Ops for Pass<'_, '_> {
    fn embed(&mut self, scale: f32) -> Result<()> {
        let (residual, width) = (self.residual()?, self.model.decoder.hidden);
        let place = |values: Tensor, first: usize| {
            let scaled = if scale == 1.0 { values } else { (values * f64::from(scale))? };
            residual.slice_set(&scaled, 0, first)
        };
        let tokens = self.rows.iter().map(|row| self.runs[row.run].tokens[row.position - self.runs[row.run].start]);
        let tokens = Tensor::from_iter(tokens, residual.device())?;
        place(self.model.weights.embedding.weight.index_select(&tokens, 0)?.to_dtype(DType::F32)?, 0)?;

        let embedded = |(index, row): (usize, &Row)| match row.origin(self.runs, width) {
            Origin::Embedded(values) => Some((index, values)),
            Origin::Token(_) => None,
        };
        let embedded: Vec<_> = self.rows.iter().enumerate().filter_map(embedded).collect();
        for rows in embedded.chunk_by(|a, b| a.0 + 1 == b.0) {
            let values = Tensor::from_iter(rows.iter().flat_map(|(_, values)| *values).copied(), residual.device())?;
            place(values.reshape((rows.len(), width))?, rows[0].0)?;
        }
        Ok(())
    }

    fn normalize(&mut self, norm: Option<NormId>) -> Result<()> {
        self.normalize_into(&self.residual()?, norm.expect(REFUSED))?;
        Ok(())
    }

    fn linear(&mut self, linear: LinearId, input: Input, output: Output) -> Result<()> {
        let matrix = &self.model.weights.linears[linear.0];
        let (outputs, inputs) = matrix.weight.dims2()?;
        let from = match input {
            Input::Normal => Buffer::Normal,
            Input::Attended => Buffer::Attended,
            Input::Gated => Buffer::Gated,
        };
        let (to, write) = match output {
            Output::Qkv => (Buffer::Qkv, Write::Replace(1.0)),
            Output::Gated => (Buffer::GateUp, Write::Replace(1.0)),
            Output::Add(_, scale) => (Buffer::Residual, Write::Add(scale)),
            Output::LayerInputs | Output::InputGate(_) => unreachable!("{REFUSED}"),
        };
        let (from, to) = (self.buffer(from, inputs)?, self.buffer(to, outputs)?);
        self.multiply(&from, matrix, &to, write)?;
        let reduced = self.model.workspace.whole(Buffer::Reduced);
        let product = AdaptedProduct { index: linear.0, input: &from, out: &to, scale: write.scale(), reduced };
        self.model.ops.adapt(&self.adapted, &product)?;
        if let Output::Gated = output {
            self.model.ops.activate(&to, &self.buffer(Buffer::Gated, outputs / 2)?)?;
        }
        Ok(())
    }

    fn finish_layer_inputs(&mut self, _: &LayerInputs) -> Result<()> {
        unreachable!("{REFUSED}")
    }

    fn add_normalized(&mut self, _: Stream, _: NormId, _: Stream) -> Result<()> {
        unreachable!("{REFUSED}")
    }

    fn scale_residual(&mut self, _: VectorId) -> Result<()> {
        unreachable!("{REFUSED}")
    }

    fn store(&mut self, attention: &Attention) -> Result<()> {
        let GpuBackend { decoder, ops, weights, frequencies, .. } = self.model;
        let rotation = Rotation {
            frequencies: &frequencies[attention.rotary.0],
            gains: attention
                .query_norm
                .zip(attention.key_norm)
                .map(|(query, key)| [query, key].map(|norm| &weights.norms[norm.0])),
            epsilon: attention.query_norm.map_or(0.0, |norm| decoder.norms[norm.0].epsilon),
            query_scale: ((decoder.heads(attention).size as f64).sqrt() / attention.score_divisor) as f32,
        };
        let qkv = self.buffer(Buffer::Qkv, decoder.linears[attention.qkv.0].outputs())?;
        let queries = self.buffer(Buffer::Queries, self.queries_width())?;
        Ok(ops.rotate_and_store(self.batch, attention.pool_layer, &qkv, &rotation, &queries)?)
    }

    fn attend(&mut self, attention: &Attention) -> Result<()> {
        let queries = self.buffer(Buffer::Queries, self.queries_width())?;
        let attended = self.buffer(Buffer::Attended, self.queries_width())?;
        Ok(self.model.ops.attend(self.batch, attention.pool_layer, attention.window, &queries, &attended)?)
    }

    /// [`Self::experts`] routes.
    fn route(&mut self, _: ExpertsId, _: NormId) -> Result<()> {
        Ok(())
    }

    fn experts(&mut self, experts: ExpertsId, _: Stream, scale: f32) -> Result<()> {
        let GpuBackend { decoder, ops, weights, workspace, .. } = self.model;
        let described = &decoder.experts[experts.0];
        let experts = &weights.experts[experts.0];
        let input = &self.buffer(Buffer::Normal, decoder.hidden)?;
        let logits = &self.buffer(Buffer::RouterLogits, described.count)?;
        self.multiply(input, &experts.router, logits, Write::Replace(1.0))?;
        let routed = Routed { input, logits, top_k: described.rule.top_k, residual: &self.residual()?, scale };
        Ok(ops.mix(&experts.stacks, &routed, &workspace.experts)?)
    }

    fn logits(&mut self, norm: NormId, scale: f32, _: Option<f32>) -> Result<()> {
        let residual = self.residual()?;
        let wanted: Vec<_> = (0..self.rows.len()).filter(|&index| self.rows[index].wants_logits(self.runs)).collect();
        for wanted in wanted.chunks(LOGIT_ROWS) {
            let (first, count) = (wanted[0], wanted.len());
            let chosen = if wanted[count - 1] == first + count - 1 {
                residual.narrow(0, first, count)?
            } else {
                let indices = Tensor::from_iter(wanted.iter().map(|&index| index as u32), residual.device())?;
                residual.index_select(&indices, 0)?
            };
            let normal = self.normalize_into(&chosen, norm)?;
            let logits = self.model.workspace.rows(Buffer::Logits, count, self.model.decoder.vocabulary)?;
            self.multiply(&normal, self.model.weights.head(), &logits, Write::Replace(scale))?;
            (self.take)(&wanted.iter().map(|&index| self.rows[index]).collect::<Vec<_>>(), &logits)?;
        }
        Ok(())
    }
}
