//! The decoder's operations on the CPU kernels.

use std::f32::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use kvlodge_backend::Run;
use kvlodge_kernels::{self as kernels, Context, Cpu, Norm, Product, Rotation, Routed, Rows, Update, Updates};

use super::CpuAdapter;
use super::recurrence::with_weights;
use super::weights::{PackedExperts, Packer};
use super::workspace::{Cache, LOGIT_ROWS, Workspace};
use crate::decoder::{Attention, Decoder, ExpertsId, LayerInputs, LinearId, NormId, VectorId};
use crate::error::Result;
use crate::forward::{Input, Ops, Output, Stream};
use crate::key_offsets::KeyOffsets;
use crate::layout::Layout;
use crate::recurrence::Recurrence;
use crate::step::{self, Origin, Row};
use crate::weights::Loaded;

const RESIDUAL: usize = Stream::Residual as usize;

/// Takes the threads, which are idle meanwhile, and some rows with their logits.
pub(super) type Logits<'a> = dyn FnMut(&mut Cpu, &[Row], &Rows) + 'a;

pub(super) struct Pass<'a, 's> {
    pub decoder: &'a Decoder,
    pub layout: &'a Layout,
    pub weights: &'a Loaded<Packer>,
    pub key_offsets: &'a KeyOffsets,
    pub workspace: &'a mut Workspace,
    pub runs: &'a [Run],
    pub rows: &'a mut Vec<Row>,
    pub sink: &'a mut Logits<'s>,
}

impl<'a> Pass<'a, '_> {
    fn plan(&mut self) {
        let (runs, layout) = (self.runs, self.layout);
        let Workspace { caches, adapted, .. } = self.workspace;
        let tables = &|run: usize| layout.table(&runs[run], None);
        for cache in caches {
            cache.plan.plan(&mut self.rows.iter().map(|row| (row.run, row.position)), tables);
        }
        adapted.clear();
        adapted.extend(step::adapted::<CpuAdapter>(self.rows, runs).map(|(rows, _)| rows));
    }

    fn norm(&self, norm: NormId) -> Norm<'a> {
        Norm { gain: &self.weights.norms[norm.0], epsilon: self.decoder.norms[norm.0].epsilon }
    }

    fn normalize_rows(&mut self, norm: Option<NormId>, rows: Range<usize>) {
        let norm = norm.map(|norm| self.norm(norm));
        let Workspace { cpu, streams, normal, .. } = &mut *self.workspace;
        cpu.pack(&streams[RESIDUAL], rows, norm, normal);
    }
}

impl Ops for Pass<'_, '_> {
    fn embed(&mut self, scale: f32) -> Result<()> {
        let Workspace { cpu, streams, angles, .. } = self.workspace;
        cpu.each_row_mut(&mut streams[RESIDUAL], self.rows.len(), |index, residual| {
            match self.rows[index].origin(self.runs, residual.len()) {
                Origin::Token(token) => self.weights.embedding.row(token, residual),
                Origin::Embedded(values) => residual.copy_from_slice(values),
            }
            multiply_all(residual, scale);
        });
        for (rotary, angles) in self.decoder.rotaries.iter().zip(angles) {
            cpu.each_row_mut(angles, self.rows.len(), |index, angles| rotary.angles(self.rows[index].position, angles));
        }
        self.plan();
        if let Some(recurrent) = &mut self.workspace.recurrent {
            recurrent.plan(self.rows, self.runs);
        }
        Ok(())
    }

    fn normalize(&mut self, norm: Option<NormId>) -> Result<()> {
        self.normalize_rows(norm, 0..self.rows.len());
        Ok(())
    }

    fn linear(&mut self, linear: LinearId, input: Input, output: Output) -> Result<()> {
        let Workspace { cpu, streams, qkv, layer_inputs, input_gates, reduced, adapted, .. } = self.workspace;
        let Workspace { normal, attended_packed, gated, .. } = self.workspace;
        let (activation, mut gated) = (self.decoder.activation, Some(gated));
        let target = match output {
            Output::Qkv | Output::Kept => kernels::Output::Replace(qkv),
            Output::Gated => kernels::Output::Gate(gated.take().expect("it is set above"), activation),
            Output::LayerInputs => kernels::Output::Replace(layer_inputs),
            Output::InputGate(_) => kernels::Output::Replace(input_gates),
            Output::Add(stream, scale) => kernels::Output::Add(&mut streams[stream as usize], scale),
        };
        let input = match input {
            Input::Normal => normal,
            Input::Attended => attended_packed,
            Input::Gated => gated.expect("no product writes what it reads"),
        };
        let (rows, runs) = (&self.rows[..], self.runs);
        let updates: Updates = &|take: &mut dyn FnMut(Range<usize>, &Update)| {
            for stretch in adapted.iter() {
                let adapter = rows[stretch.start].adapter::<CpuAdapter>(runs);
                if let Some(update) = adapter.and_then(|adapter| adapter.updates[linear.0].as_ref()) {
                    take(stretch.clone(), update);
                }
            }
        };
        let matrix = &self.weights.linears[linear.0];
        cpu.multiply(Product { input, rows: rows.len(), matrix, updates: Some((updates, reduced)) }, target);
        if let Output::InputGate(layer) = output {
            let own_input = (&*layer_inputs, layer * self.decoder.layer_input_width());
            cpu.pack_gated(input_gates, own_input, rows.len(), activation, &mut self.workspace.gated);
        }
        Ok(())
    }

    fn finish_layer_inputs(&mut self, inputs: &LayerInputs) -> Result<()> {
        let (norm, width) = (self.norm(inputs.norm), inputs.width as f32);
        let table = self.weights.layer_table.as_ref().expect("it is loaded with the layers' inputs");
        let (projection_scale, table_scale) = ((self.decoder.hidden as f32).sqrt().recip(), width.sqrt());
        let Workspace { cpu, layer_inputs, table_rows, .. } = self.workspace;
        cpu.each_row_mut(table_rows, self.rows.len(), |index, row| table.row(self.rows[index].token(self.runs), row));
        cpu.each_row_mut(layer_inputs, self.rows.len(), |index, row| {
            for (part, embedded) in row.chunks_mut(inputs.width).zip(table_rows.row(index).chunks(inputs.width)) {
                multiply_all(part, projection_scale);
                let factor =
                    (part.iter().map(|value| value * value).sum::<f32>() / width + norm.epsilon).sqrt().recip();
                for (value, (gain, embedded)) in part.iter_mut().zip(norm.gain.iter().zip(embedded)) {
                    *value = (*value * factor * gain + embedded * table_scale) * FRAC_1_SQRT_2;
                }
            }
        });
        Ok(())
    }

    fn store(&mut self, attention: &Attention) -> Result<()> {
        let norms = [attention.query_norm, attention.key_norm, attention.value_norm];
        let norms = norms.map(|norm| norm.map(|norm| self.norm(norm)));
        let (rotary, rows) = (&self.decoder.rotaries[attention.rotary.0], &self.rows[..]);
        let Workspace { cpu, pool, caches, angles, qkv, .. } = self.workspace;
        let rotation = Rotation {
            projected: attention.projected,
            angles: &angles[attention.rotary.0],
            norms,
            query_scale: &|row| rotary.query_scale(rows[row].position),
            score_divisor: attention.score_divisor as f32,
            key_offsets: &self.key_offsets[attention.pool.0][attention.pool_layer],
        };
        let (runs, layout) = (self.runs, self.layout);
        let (plan, layer) = (&mut caches[attention.pool.0].plan, layout.layer(attention));
        if layout.window_blocks() > 0 {
            plan.place(&|run| layout.table(&runs[run], layout.places[layer].window_block));
        }
        cpu.store(plan, qkv, rotation, pool, layer);
        Ok(())
    }

    fn keep_rows_with_logits(&mut self) -> bool {
        let Workspace { streams, qkv, layer_inputs, angles, .. } = self.workspace;
        let wanted = self.rows.iter().enumerate().filter(|(_, row)| row.wants_logits(self.runs));
        for (to, (from, _)) in wanted.enumerate().filter(|(to, (from, _))| to != from) {
            for rows in angles.iter_mut().chain([&mut streams[RESIDUAL], qkv, layer_inputs]) {
                rows.copy_row(from, to);
            }
        }
        self.rows.retain(|row| row.wants_logits(self.runs));
        self.plan();
        !self.rows.is_empty()
    }

    fn attend(&mut self, attention: &Attention) -> Result<()> {
        let (runs, layout) = (self.runs, self.layout);
        let layer = layout.layer(attention);
        let Workspace { cpu, pool, caches, qkv, attended_packed, .. } = self.workspace;
        let Cache { plan, attended } = &mut caches[attention.pool.0];
        let context = Context {
            pool,
            layer,
            tables: &|run| layout.table(&runs[run], layout.places[layer].window_block),
            window: attention.window,
            sinks: attention.sinks.map_or(&[], |sinks| &self.weights.vectors[sinks.0]),
            queries: qkv,
        };
        cpu.attend(plan, context, attended);
        if attention.is_gated {
            cpu.gate_by_sigmoid(attended, self.rows.len(), (qkv, self.decoder.heads(attention).width()));
        }
        cpu.pack(attended, 0..self.rows.len(), None, attended_packed);
        Ok(())
    }

    fn recur(&mut self, recurrence: &Recurrence) -> Result<()> {
        let Workspace { cpu, pool, qkv, recurrent, attended_packed, .. } = self.workspace;
        let recurrent = recurrent.as_mut().expect("it is set aside for a decoder with such layers");
        cpu.recur(
            &recurrent.plan,
            with_weights(recurrence, self.decoder, self.weights),
            qkv,
            pool,
            &mut recurrent.rows,
        );
        cpu.pack(&recurrent.rows.results, 0..self.rows.len(), None, attended_packed);
        Ok(())
    }

    fn route(&mut self, experts: ExpertsId, norm: NormId) -> Result<()> {
        let (norm, rows, described) = (self.norm(norm), self.rows.len(), &self.decoder.experts[experts.0]);
        let PackedExperts { router, router_bias, .. } = &self.weights.experts[experts.0];
        let Workspace { cpu, streams, router_logits, routing, .. } = self.workspace;
        cpu.router_logits(&streams[RESIDUAL], rows, norm, router, router_logits);
        for row in 0..rows {
            for (logit, bias) in router_logits.row_mut(row).iter_mut().zip(router_bias) {
                *logit += bias;
            }
        }
        let logits = |row| &router_logits.row(row)[..described.count];
        routing.choose_on(cpu, rows, logits, &described.rule, &self.weights.vectors);
        Ok(())
    }

    fn experts(&mut self, experts: ExpertsId, to: Stream, scale: f32) -> Result<()> {
        let (top_k, activation) = (self.decoder.experts[experts.0].rule.top_k, self.decoder.activation);
        let Workspace { cpu, streams, normal, routing, mixture, .. } = self.workspace;
        let routed = Routed { input: normal, choices: &routing.choices, top_k, activation };
        cpu.mix(mixture, &self.weights.experts[experts.0].experts, routed, scale, &mut streams[to as usize]);
        Ok(())
    }

    fn add_normalized(&mut self, from: Stream, norm: NormId, to: Stream) -> Result<()> {
        let norm = self.norm(norm);
        let Workspace { cpu, streams, .. } = self.workspace;
        let [from, to] = streams.get_disjoint_mut([from as usize, to as usize]).expect("no stream is added to itself");
        cpu.add_normalized(from, self.rows.len(), norm, to);
        Ok(())
    }

    fn add_gated(&mut self, from: Stream, to: Stream) -> Result<()> {
        let Workspace { cpu, streams, qkv, .. } = self.workspace;
        let [from, to] = streams.get_disjoint_mut([from as usize, to as usize]).expect("no stream is added to itself");
        cpu.add_gated(from, self.rows.len(), qkv, to);
        Ok(())
    }

    fn scale_residual(&mut self, scale: VectorId) -> Result<()> {
        let Workspace { cpu, streams, .. } = self.workspace;
        multiply_rows(cpu, &mut streams[RESIDUAL], self.rows.len(), self.weights.vectors[scale.0][0]);
        Ok(())
    }

    fn logits(&mut self, norm: NormId, scale: f32, cap: Option<f32>) -> Result<()> {
        for first in (0..self.rows.len()).step_by(LOGIT_ROWS) {
            let rows = first..self.rows.len().min(first + LOGIT_ROWS);
            self.normalize_rows(Some(norm), rows.clone());
            let Workspace { cpu, normal, logits, .. } = self.workspace;
            let product = Product { input: normal, rows: rows.len(), matrix: self.weights.head(), updates: None };
            cpu.multiply(product, kernels::Output::Replace(logits));
            multiply_rows(cpu, logits, rows.len(), scale);
            if let Some(cap) = cap {
                cpu.soft_cap(logits, rows.len(), cap);
            }
            (self.sink)(cpu, &self.rows[rows], logits);
        }
        Ok(())
    }
}

fn multiply_rows(cpu: &mut Cpu, rows: &mut Rows, count: usize, scale: f32) {
    if scale != 1.0 {
        cpu.each_row_mut(rows, count, |_, row| multiply_all(row, scale));
    }
}

fn multiply_all(values: &mut [f32], scale: f32) {
    if scale != 1.0 {
        values.iter_mut().for_each(|value| *value *= scale);
    }
}
