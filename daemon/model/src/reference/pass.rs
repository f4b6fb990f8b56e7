//! The decoder's operations in plain candle.

use std::f64::consts::FRAC_1_SQRT_2;

use candle_core::{DType, Tensor};
use candle_nn::ops::{rms_norm, sigmoid, softmax_last_dim};
use kvlodge_backend::{LogitSink, Run};
use kvlodge_kernels::KvDtype;

use super::experts::mix;
use super::{DEVICE, ReferenceAdapter, ReferenceBackend, TILE_ROWS, int8};
use crate::decoder::{Activation, Attention, ExpertsId, Heads, LayerInputs, LinearId, NormId, Projected, VectorId};
use crate::error::Result;
use crate::forward::{Input, Ops, Output, Stream};
use crate::recurrence::{Recurrence, Stretch};
use crate::routing::Routing;
use crate::step::{self, Origin, Row};

pub(super) struct Pass<'a, 's> {
    model: &'a ReferenceBackend,
    runs: &'a [Run],
    rows: &'a [Row],
    sink: &'a mut LogitSink<'s>,
    /// In the order of [`Stream`].
    streams: [Tensor; 3],
    layer_inputs: Tensor,
    routing: Routing,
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
        let [layer_inputs, normal, qkv, queries, attended, gated] = std::array::from_fn(|_| empty.clone());
        let (streams, routing) = (std::array::from_fn(|_| empty.clone()), Routing::default());
        Ok(Self { model, runs, rows, sink, streams, layer_inputs, routing, normal, qkv, queries, attended, gated })
    }

    fn residual(&self) -> &Tensor {
        &self.streams[Stream::Residual as usize]
    }

    fn normalized(&self, x: &Tensor, norm: Option<NormId>) -> candle_core::Result<Tensor> {
        let Some(norm) = norm else { return Ok(x.clone()) };
        rms_norm(&x.contiguous()?, &self.model.weights.norms[norm.0], self.model.decoder.norms[norm.0].epsilon)
    }

    fn rotated(&self, heads: &Tensor, attention: &Attention) -> candle_core::Result<Tensor> {
        let rotary = &self.model.decoder.rotaries[attention.rotary.0];
        let (width, size) = (rotary.width(), heads.dim(2)?);
        let mut angles = vec![0.0; self.rows.len() * width];
        for (row, angles) in self.rows.iter().zip(angles.chunks_mut(width)) {
            rotary.angles(row.position, angles);
        }
        let angles = Tensor::from_vec(angles, (self.rows.len(), 1, width), DEVICE)?.chunk(2, 2)?;
        let halves = heads.narrow(2, 0, width)?.chunk(2, 2)?;
        let times = |half: usize, angle: usize| halves[half].broadcast_mul(&angles[angle]);
        let mut parts = vec![(times(0, 0)? - times(1, 1)?)?, (times(1, 0)? + times(0, 1)?)?];
        if width < size {
            parts.push(heads.narrow(2, width, size - width)?.contiguous()?);
        }
        Tensor::cat(&parts, 2)
    }

    /// From one row's scores: for each head of keys, each of its queries and each position.
    fn weights(&self, scores: &Tensor, attention: &Attention) -> candle_core::Result<Tensor> {
        let Some(sinks) = attention.sinks else { return softmax_last_dim(scores) };
        let (kv, queries, positions) = scores.dims3()?;
        let sinks = self.model.weights.vectors[sinks.0].reshape((kv, queries, 1))?;
        softmax_last_dim(&Tensor::cat(&[scores, &sinks], 2)?.contiguous()?)?.narrow(2, 0, positions)?.contiguous()
    }

    fn gate(&self, gates: &Tensor, ups: &Tensor) -> candle_core::Result<Tensor> {
        match self.model.decoder.activation {
            Activation::Silu => gates.silu()? * ups,
            Activation::Gelu => gates.gelu()? * ups,
            Activation::SquaredRelu => gates.relu()? * ups,
            Activation::Clamped { alpha, limit } => {
                let gates = gates.minimum(limit)?;
                (&gates * sigmoid(&(&gates * f64::from(alpha))?)?)? * (ups.clamp(-limit, limit)? + 1.0)?
            }
        }
    }

    fn gate_halves(&self, gate_up: &Tensor) -> candle_core::Result<Tensor> {
        if !self.model.decoder.activation.has_own_ups() {
            return self.gate(gate_up, gate_up);
        }
        let halves = gate_up.chunk(2, 1)?;
        self.gate(&halves[0], &halves[1])
    }

    fn add(&mut self, result: Tensor, to: Stream, scale: f32) -> Result<()> {
        self.streams[to as usize] = (&self.streams[to as usize] + (result * f64::from(scale))?)?;
        Ok(())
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
        let residual = (Tensor::stack(&inputs, 0)? * f64::from(scale))?;
        let zeros = residual.zeros_like()?;
        self.streams = [residual, zeros.clone(), zeros];
        Ok(())
    }

    fn normalize(&mut self, norm: Option<NormId>) -> Result<()> {
        self.normal = self.normalized(self.residual(), norm)?;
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
        let mut y = Tensor::cat(&parts, 1)?;
        if let Some(outputs) = self.model.decoder.linears[linear.0].reordered_outputs() {
            y = y.contiguous()?.index_select(&Tensor::new(outputs, DEVICE)?, 1)?;
        }
        match output {
            Output::Qkv | Output::Kept => self.qkv = y,
            Output::Gated => self.gated = self.gate_halves(&y)?,
            Output::LayerInputs => self.layer_inputs = y,
            Output::InputGate(layer) => {
                self.gated = self.gate(&y, &self.layer_inputs.narrow(1, layer, 1)?.squeeze(1)?)?
            }
            Output::Add(to, scale) => self.add(y, to, scale)?,
        }
        Ok(())
    }

    fn finish_layer_inputs(&mut self, inputs: &LayerInputs) -> Result<()> {
        let shape = (self.rows.len(), self.model.decoder.layers.len(), inputs.width);
        let table = &self.model.weights.layer_table.as_ref().expect("it is loaded with the layers' inputs").0[0];
        let embedded = self.rows.iter().map(|row| table.row(row.token(self.runs), inputs.table.inputs));
        let embedded = Tensor::stack(&embedded.collect::<Result<Vec<_>, _>>()?, 0)?.reshape(shape)?;
        let projected = (self.layer_inputs.reshape(shape)? / (self.model.decoder.hidden as f64).sqrt())?;
        let sum = self.normalized(&projected, Some(inputs.norm))? + (embedded * (inputs.width as f64).sqrt())?;
        self.layer_inputs = (sum? * FRAC_1_SQRT_2)?;
        Ok(())
    }

    fn store(&mut self, attention: &Attention) -> Result<()> {
        let Heads { queries: heads, kv, size } = self.model.decoder.heads(attention);
        let qkv = self.qkv.reshape((self.rows.len(), (), size))?;
        let rotary = &self.model.decoder.rotaries[attention.rotary.0];
        let scales = Tensor::from_iter(self.rows.iter().map(|row| rotary.query_scale(row.position)), DEVICE)?;
        let queries = self.rotated(&self.normalized(&qkv.narrow(1, 0, heads)?, attention.query_norm)?, attention)?;
        self.queries = (queries / attention.score_divisor)?.broadcast_mul(&scales.reshape(((), 1, 1))?)?;
        if self.model.dtype == KvDtype::Int8 {
            self.queries = int8::hadamard(&self.queries)?;
        }

        let first_value = match attention.projected {
            Projected::QueriesKeysValues => heads + kv,
            Projected::QueriesKeys => heads,
            Projected::Queries => return Ok(()),
        };
        let values = self.normalized(&qkv.narrow(1, first_value, kv)?, attention.value_norm)?;
        let mut keys = self.rotated(&self.normalized(&qkv.narrow(1, heads, kv)?, attention.key_norm)?, attention)?;
        let offsets = &self.model.key_offsets[attention.pool.0][attention.pool_layer];
        if !offsets.is_empty() {
            keys = keys.broadcast_sub(&Tensor::from_slice(offsets, (kv, size), DEVICE)?)?;
        }
        let written = match self.model.dtype {
            KvDtype::Bf16 => Tensor::cat(&[keys, values], 1)?.to_dtype(DType::BF16)?.contiguous()?,
            KvDtype::Int8 => int8::encode(&Tensor::cat(&[int8::hadamard(&keys)?, values], 1)?)?,
        };
        for (index, row) in self.rows.iter().enumerate() {
            self.model.pool.write_slot(attention, &self.runs[row.run], row.position, &written.get(index)?)?;
        }
        Ok(())
    }

    fn attend(&mut self, attention: &Attention) -> Result<()> {
        let heads = self.model.decoder.heads(attention);
        let mut attended = Vec::new();
        for rows in self.rows.chunk_by(|a, b| a.run == b.run) {
            let (run, last) = (&self.runs[rows[0].run], rows[rows.len() - 1].position);
            let oldest = (rows[0].position + 1).saturating_sub(attention.window);
            let kv = self.model.pool.read_slots(attention, run, oldest..last + 1)?;
            let kv = kv.transpose(0, 1)?.contiguous()?;
            let kv = match self.model.dtype {
                KvDtype::Bf16 => kv.to_dtype(DType::F32)?,
                KvDtype::Int8 => int8::decode(&kv)?,
            };
            for row in rows {
                let seen = attention.window.min(row.position + 1);
                let kv = kv.narrow(1, row.position + 1 - seen - oldest, seen)?.chunk(2, 0)?;
                let query = self.queries.get(attended.len())?.reshape((heads.kv, (), heads.size))?;
                let weights = self.weights(&query.matmul(&kv[0].t()?)?, attention)?;
                attended.push(weights.matmul(&kv[1])?.flatten_all()?);
            }
        }
        self.attended = Tensor::stack(&attended, 0)?;
        if attention.is_gated {
            let gates = self.qkv.narrow(1, heads.width(), heads.queries * heads.size)?;
            self.attended = (&self.attended * sigmoid(&gates.contiguous()?)?)?;
        }
        Ok(())
    }

    fn recur(&mut self, recurrence: &Recurrence) -> Result<()> {
        let ReferenceBackend { decoder, weights, pool, .. } = self.model;
        let layer = recurrence.with_tensors(decoder, &weights.norms, &weights.vectors);
        let (floats, mut results) = (recurrence.state(), Vec::new());
        for stretch in Stretch::all(self.rows, self.runs) {
            let mut state = if stretch.begins_sequence() {
                Tensor::zeros(floats.len(), DType::F32, DEVICE)?
            } else {
                Tensor::new(pool.read_state(stretch.state_blocks(), floats.clone()), DEVICE)?
            };
            let mut done = stretch.rows.start;
            for (end, blocks) in stretch.saves() {
                if end > done {
                    let (result, advanced) = layer.advance(&self.qkv.narrow(0, done, end - done)?, &state)?;
                    results.push(result);
                    state = advanced;
                    done = end;
                }
                pool.write_state(blocks, floats.start, &state.to_vec1()?);
            }
        }
        self.attended = Tensor::cat(&results, 0)?;
        Ok(())
    }

    fn route(&mut self, experts: ExpertsId, _: NormId) -> Result<()> {
        let weights = &self.model.weights;
        let logits = weights.experts[experts.0].router.apply(&self.normal)?.to_vec2::<f32>()?;
        let vectors = weights.vectors.iter().map(Tensor::to_vec1).collect::<Result<Vec<_>, _>>()?;
        self.routing.choose(&logits, &self.model.decoder.experts[experts.0].rule, &vectors);
        Ok(())
    }

    fn experts(&mut self, experts: ExpertsId, to: Stream, scale: f32) -> Result<()> {
        let (described, experts) = (&self.model.decoder.experts[experts.0], &self.model.weights.experts[experts.0]);
        let run = |expert: usize, x: &Tensor| {
            experts.down[expert].apply(&self.gate_halves(&experts.gate_up[expert].apply(x)?)?)
        };
        let mixed = mix(&self.normal, described, &self.routing.choices, run)?;
        self.add(mixed, to, scale)
    }

    fn add_normalized(&mut self, from: Stream, norm: NormId, to: Stream) -> Result<()> {
        let normal = self.normalized(&self.streams[from as usize], Some(norm))?;
        self.streams[from as usize] = normal.zeros_like()?;
        self.add(normal, to, 1.0)
    }

    fn add_gated(&mut self, from: Stream, to: Stream) -> Result<()> {
        let gated = self.streams[from as usize].broadcast_mul(&sigmoid(&self.qkv)?)?;
        self.streams[from as usize] = gated.zeros_like()?;
        self.add(gated, to, 1.0)
    }

    fn scale_residual(&mut self, scale: VectorId) -> Result<()> {
        self.streams[Stream::Residual as usize] =
            self.residual().broadcast_mul(&self.model.weights.vectors[scale.0])?;
        Ok(())
    }

    fn logits(&mut self, norm: NormId, scale: f32, cap: Option<f32>) -> Result<()> {
        let is_wanted = |&row: &u32| self.rows[row as usize].wants_logits(self.runs);
        let wanted: Vec<u32> = (0..self.rows.len() as u32).filter(is_wanted).collect();
        for wanted in wanted.chunks(TILE_ROWS) {
            let normal =
                self.normalized(&self.residual().index_select(&Tensor::new(wanted, DEVICE)?, 0)?, Some(norm))?;
            let mut logits = (self.model.weights.head().apply(&normal)? * f64::from(scale))?;
            if let Some(cap) = cap.map(f64::from) {
                logits = ((logits / cap)?.tanh()? * cap)?;
            }
            for (&row, logits) in wanted.iter().zip(logits.to_vec2()?) {
                let Row { run, position } = self.rows[row as usize];
                (self.sink)(run, position, &logits);
            }
        }
        Ok(())
    }
}
