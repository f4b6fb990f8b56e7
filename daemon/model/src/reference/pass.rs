//! The decoder's operations in plain candle.

use candle_core::{DType, Tensor};
use candle_nn::ops::{rms_norm, softmax_last_dim};
use kvlodge_backend::{LogitSink, Run};
use kvlodge_kernels::KvDtype;

use super::{DEVICE, ReferenceAdapter, ReferenceBackend, TILE_ROWS, int8};
use crate::decoder::{Attention, ExpertsId, Heads, LinearId, NormId};
use crate::error::Result;
use crate::forward::{Input, Ops, Output};
use crate::routing::mix;
use crate::step::{self, Origin, Row};

pub(super) struct Pass<'a, 's> {
    model: &'a ReferenceBackend,
    runs: &'a [Run],
    rows: &'a [Row],
    sink: &'a mut LogitSink<'s>,
    residual: Tensor,
    normal: Tensor,
    qkv: Tensor,
    queries: Tensor,
    attended: Tensor,
    gated: Tensor,
}

impl<'a, 's> Pass<'a, 's> {
    pub fn new(
        model: &'a ReferenceBackend,
        runs: &'a [Run],
        rows: &'a [Row],
        sink: &'a mut LogitSink<'s>,
    ) -> Result<Self> {
        let empty = Tensor::zeros(0, DType::F32, DEVICE)?;
        let [residual, normal, qkv, queries, attended, gated] = std::array::from_fn(|_| empty.clone());
        Ok(Self { model, runs, rows, sink, residual, normal, qkv, queries, attended, gated })
    }

    fn normalized(&self, x: &Tensor, norm: NormId) -> candle_core::Result<Tensor> {
        rms_norm(&x.contiguous()?, &self.model.weights.norms[norm.0], self.model.decoder.norms[norm.0].epsilon)
    }

    fn rotated(&self, heads: &Tensor, attention: &Attention) -> candle_core::Result<Tensor> {
        let size = self.model.decoder.heads.size;
        let mut angles = vec![0.0; self.rows.len() * size];
        for (row, angles) in self.rows.iter().zip(angles.chunks_mut(size)) {
            self.model.decoder.rotaries[attention.rotary.0].angles(row.position, angles);
        }
        let angles = Tensor::from_vec(angles, (self.rows.len(), 1, size), DEVICE)?.chunk(2, 2)?;
        let halves = heads.chunk(2, 2)?;
        let times = |half: usize, angle: usize| halves[half].broadcast_mul(&angles[angle]);
        Tensor::cat(&[(times(0, 0)? - times(1, 1)?)?, (times(1, 0)? + times(0, 1)?)?], 2)
    }

    fn add_to_residual(&mut self, result: Tensor, scale: f32) -> Result<()> {
        self.residual = (&self.residual + (result * f64::from(scale))?)?;
        Ok(())
    }

    fn slot(&self, run: &Run, position: usize) -> usize {
        let size = self.model.shape.block_size;
        run.blocks[position / size] as usize * size + position % size
    }
}

impl Ops for Pass<'_, '_> {
    fn embed(&mut self, scale: f32) -> Result<()> {
        let hidden = self.model.decoder.hidden;
        let input = |row: &Row| match row.origin(self.runs, hidden) {
            Origin::Token(token) => self.model.weights.embedding.0[0].row(token, hidden),
            Origin::Embedded(values) => Tensor::new(values, DEVICE),
        };
        let inputs = self.rows.iter().map(input).collect::<Result<Vec<_>, _>>()?;
        self.residual = (Tensor::stack(&inputs, 0)? * f64::from(scale))?;
        Ok(())
    }

    fn normalize(&mut self, norm: NormId) -> Result<()> {
        self.normal = self.normalized(&self.residual, norm)?;
        Ok(())
    }

    fn linear(&mut self, linear: LinearId, input: Input, output: Output) -> Result<()> {
        let x = match input {
            Input::Normal => &self.normal,
            Input::Attended => &self.attended,
            Input::Gated => &self.gated,
        };
        let mut parts = Vec::new();
        for (module, matrix) in self.model.weights.linears[linear.0].0.iter().enumerate() {
            let y = matrix.apply(x)?;
            for (rows, adapter) in step::adapted::<ReferenceAdapter>(self.rows, self.runs) {
                if let Some([down, up]) = &adapter.0[linear.0][module] {
                    let update = up.apply(&down.apply(&x.narrow(0, rows.start, rows.len())?)?)?;
                    y.slice_set(&(y.narrow(0, rows.start, rows.len())? + update)?, 0, rows.start)?;
                }
            }
            parts.push(y);
        }
        let y = Tensor::cat(&parts, 1)?;
        match output {
            Output::Qkv => self.qkv = y,
            Output::Gated => self.gated = gate(&y)?,
            Output::Residual(scale) => self.add_to_residual(y, scale)?,
        }
        Ok(())
    }

    fn store(&mut self, layer: usize, attention: &Attention) -> Result<()> {
        let Heads { queries: heads, kv, size } = self.model.decoder.heads;
        let qkv = self.qkv.reshape((self.rows.len(), (), size))?;
        let (mut queries, mut keys) = (qkv.narrow(1, 0, heads)?, qkv.narrow(1, heads, kv)?);
        if let Some([query_norm, key_norm]) = attention.head_norms {
            queries = self.normalized(&queries, query_norm)?;
            keys = self.normalized(&keys, key_norm)?;
        }
        self.queries = (self.rotated(&queries, attention)? / attention.score_divisor)?;
        let (mut keys, values) = (self.rotated(&keys, attention)?, qkv.narrow(1, heads + kv, kv)?);
        let offsets = &self.model.key_offsets[layer];
        if !offsets.is_empty() {
            keys = keys.broadcast_sub(&Tensor::from_slice(offsets, (kv, size), DEVICE)?)?;
        }
        let written = match self.model.dtype {
            KvDtype::Bf16 => Tensor::cat(&[keys, values], 1)?.to_dtype(DType::BF16)?.contiguous()?,
            KvDtype::Int8 => {
                self.queries = int8::hadamard(&self.queries)?;
                int8::encode(&Tensor::cat(&[int8::hadamard(&keys)?, values], 1)?)?
            }
        };
        for (index, row) in self.rows.iter().enumerate() {
            let slot = self.slot(&self.runs[row.run], row.position);
            self.model.pool[layer].slice_set(&written.narrow(0, index, 1)?, 0, slot)?;
        }
        Ok(())
    }

    fn attend(&mut self, layer: usize, attention: &Attention) -> Result<()> {
        let heads = self.model.decoder.heads;
        let mut attended = Vec::new();
        for rows in self.rows.chunk_by(|a, b| a.run == b.run) {
            let (run, last) = (&self.runs[rows[0].run], rows[rows.len() - 1].position);
            let slots = Tensor::from_iter((0..=last).map(|position| self.slot(run, position) as i64), DEVICE)?;
            let kv = self.model.pool[layer].index_select(&slots, 0)?;
            let kv = kv.transpose(0, 1)?.contiguous()?;
            let kv = match self.model.dtype {
                KvDtype::Bf16 => kv.to_dtype(DType::F32)?,
                KvDtype::Int8 => int8::decode(&kv)?,
            };
            for row in rows {
                let seen = attention.window.min(row.position + 1);
                let kv = kv.narrow(1, row.position + 1 - seen, seen)?.chunk(2, 0)?;
                let query = self.queries.get(attended.len())?.reshape((heads.kv, (), heads.size))?;
                let weights = softmax_last_dim(&query.matmul(&kv[0].t()?)?)?;
                attended.push(weights.matmul(&kv[1])?.flatten_all()?);
            }
        }
        self.attended = Tensor::stack(&attended, 0)?;
        Ok(())
    }

    fn experts(&mut self, experts: ExpertsId, _: NormId, scale: f32) -> Result<()> {
        let (top_k, experts) = (self.model.decoder.experts[experts.0].top_k, &self.model.weights.experts[experts.0]);
        let run = |expert: usize, x: &Tensor| experts.down[expert].apply(&gate(&experts.gate_up[expert].apply(x)?)?);
        let mixed = mix(&self.normal, &experts.router.apply(&self.normal)?, top_k, run)?;
        self.add_to_residual(mixed, scale)
    }

    fn logits(&mut self, norm: NormId, scale: f32) -> Result<()> {
        let is_wanted = |&row: &u32| self.rows[row as usize].wants_logits(self.runs);
        let wanted: Vec<u32> = (0..self.rows.len() as u32).filter(is_wanted).collect();
        for wanted in wanted.chunks(TILE_ROWS) {
            let normal = self.normalized(&self.residual.index_select(&Tensor::new(wanted, DEVICE)?, 0)?, norm)?;
            let logits = (self.model.weights.head().apply(&normal)? * f64::from(scale))?;
            for (&row, logits) in wanted.iter().zip(logits.to_vec2()?) {
                let Row { run, position } = self.rows[row as usize];
                (self.sink)(run, position, &logits);
            }
        }
        Ok(())
    }
}

fn gate(gate_up: &Tensor) -> candle_core::Result<Tensor> {
    let halves = gate_up.chunk(2, 1)?;
    halves[0].silu()? * &halves[1]
}
