//! The decoder's operations on a GPU. Only the routing of experts waits for it.

use std::ops::Range;

use candle_core::{DType, Tensor};
use kvlodge_backend::Run;
use kvlodge_cuda::{Batch, Rotation, Write};

use super::weights::Matrix;
use super::workspace::{Buffer, LOGIT_ROWS};
use super::{GpuAdapter, GpuBackend};
use crate::decoder::{Attention, ExpertsId, LinearId, NormId};
use crate::error::Result;
use crate::forward::{Input, Ops, Output};
use crate::routing::mix;
use crate::step::{Origin, Row};

/// Takes some rows and their logits, which last until it returns.
pub(super) type TakeLogits<'a> = dyn FnMut(&[Row], &Tensor) -> candle_core::Result<()> + 'a;

pub(super) struct Pass<'a, 't> {
    pub model: &'a GpuBackend,
    pub batch: &'a Batch<'a>,
    pub runs: &'a [Run],
    pub rows: &'a [Row],
    /// Stretches of rows that share an adapter.
    pub adapted: Vec<(Range<usize>, &'a GpuAdapter)>,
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
        self.model.decoder.heads.queries * self.model.decoder.heads.size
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

    fn adapt(&self, linear: LinearId, input: &Tensor, out: &Tensor, scale: f32) -> candle_core::Result<()> {
        for (rows, adapter) in &self.adapted {
            let Some([down, up]) = &adapter.updates[linear.0] else { continue };
            let (input, out) = (input.narrow(0, rows.start, rows.len())?, out.narrow(0, rows.start, rows.len())?);
            let reduced = self.model.workspace.rows(Buffer::Reduced, rows.len(), down.dim(0)?)?;
            self.model.ops.multiply(&input, down, &reduced, Write::Replace(1.0))?;
            self.model.ops.multiply(&reduced, up, &out, Write::Add(scale))?;
        }
        Ok(())
    }

    fn activate(&self, gate_up: &Tensor) -> candle_core::Result<Tensor> {
        let (count, width) = gate_up.dims2()?;
        let gated = self.model.workspace.rows(Buffer::Gated, count, width / 2)?;
        self.model.ops.activate(gate_up, &gated)?;
        Ok(gated)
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

    fn normalize(&mut self, norm: NormId) -> Result<()> {
        self.normalize_into(&self.residual()?, norm)?;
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
            Output::Residual(scale) => (Buffer::Residual, Write::Add(scale)),
        };
        let (from, to) = (self.buffer(from, inputs)?, self.buffer(to, outputs)?);
        self.multiply(&from, matrix, &to, write)?;
        self.adapt(linear, &from, &to, write.scale())?;
        if let Output::Gated = output {
            self.activate(&to)?;
        }
        Ok(())
    }

    fn store(&mut self, layer: usize, attention: &Attention) -> Result<()> {
        let GpuBackend { decoder, ops, weights, frequencies, .. } = self.model;
        let rotation = Rotation {
            frequencies: &frequencies[attention.rotary.0],
            gains: attention.head_norms.map(|norms| norms.map(|norm| &weights.norms[norm.0])),
            epsilon: attention.head_norms.map_or(0.0, |[norm, _]| decoder.norms[norm.0].epsilon),
            query_scale: ((decoder.heads.size as f64).sqrt() / attention.score_divisor) as f32,
        };
        let qkv = self.buffer(Buffer::Qkv, decoder.linears[attention.qkv.0].outputs())?;
        let queries = self.buffer(Buffer::Queries, self.queries_width())?;
        Ok(ops.rotate_and_store(self.batch, layer, &qkv, &rotation, &queries)?)
    }

    fn attend(&mut self, layer: usize, attention: &Attention) -> Result<()> {
        let queries = self.buffer(Buffer::Queries, self.queries_width())?;
        let attended = self.buffer(Buffer::Attended, self.queries_width())?;
        Ok(self.model.ops.attend(self.batch, layer, attention.window, &queries, &attended)?)
    }

    fn experts(&mut self, experts: ExpertsId, _: NormId, scale: f32) -> Result<()> {
        let GpuBackend { decoder, weights, workspace, .. } = self.model;
        let (described, experts) = (&decoder.experts[experts.0], &weights.experts[experts.0]);
        let normal = self.buffer(Buffer::Normal, decoder.hidden)?;
        let logits = Tensor::zeros((self.rows.len(), described.count), DType::F32, normal.device())?;
        self.multiply(&normal, &experts.router, &logits, Write::Replace(1.0))?;
        let run = |expert: usize, input: &Tensor| {
            let gate_up = workspace.rows(Buffer::GateUp, input.dim(0)?, described.gate_up.outputs())?;
            let results = workspace.rows(Buffer::Results, input.dim(0)?, decoder.hidden)?;
            self.multiply(input, &experts.gate_up[expert], &gate_up, Write::Replace(1.0))?;
            self.multiply(&self.activate(&gate_up)?, &experts.down[expert], &results, Write::Replace(scale))?;
            Ok(results)
        };
        let (residual, mixed) = (self.residual()?, mix(&normal, &logits, described.top_k, run)?);
        Ok(residual.slice_set(&(&residual + mixed)?, 0, 0)?)
    }

    fn logits(&mut self, norm: NormId, scale: f32) -> Result<()> {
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
