//! The decoder's operations on the CPU kernels.

use std::ops::Range;

use kvlodge_backend::{LogitSink, Run};
use kvlodge_kernels::{self as kernels, Context, Norm, Product, Rotation, Routed, Update, Updates};

use super::CpuAdapter;
use super::weights::{PackedExperts, Packer};
use super::workspace::{LOGIT_ROWS, Workspace};
use crate::decoder::{Attention, Decoder, ExpertsId, LinearId, NormId};
use crate::error::Result;
use crate::forward::{Input, Ops, Output};
use crate::step::{self, Origin, Row};
use crate::weights::Loaded;

pub(super) struct Pass<'a, 's> {
    pub decoder: &'a Decoder,
    pub weights: &'a Loaded<Packer>,
    pub key_offsets: &'a [Vec<f32>],
    pub workspace: &'a mut Workspace,
    pub runs: &'a [Run],
    pub rows: &'a mut Vec<Row>,
    pub sink: &'a mut LogitSink<'s>,
}

impl<'a> Pass<'a, '_> {
    fn plan(&mut self) {
        let (runs, Workspace { attention, adapted, .. }) = (self.runs, &mut *self.workspace);
        attention.plan(&mut self.rows.iter().map(|row| (row.run, row.position)), &|run| &runs[run].blocks);
        adapted.clear();
        adapted.extend(step::adapted::<CpuAdapter>(self.rows, runs).map(|(rows, _)| rows));
    }

    fn norm(&self, norm: NormId) -> Norm<'a> {
        Norm { gain: &self.weights.norms[norm.0], epsilon: self.decoder.norms[norm.0].epsilon }
    }

    fn normalize_rows(&mut self, norm: NormId, rows: Range<usize>) {
        let norm = self.norm(norm);
        let Workspace { cpu, residual, normal, .. } = &mut *self.workspace;
        cpu.pack(residual, rows, Some(norm), normal);
    }
}

impl Ops for Pass<'_, '_> {
    fn embed(&mut self, scale: f32) -> Result<()> {
        for (index, row) in self.rows.iter().enumerate() {
            let residual = self.workspace.residual.row_mut(index);
            match row.origin(self.runs, residual.len()) {
                Origin::Token(token) => self.weights.embedding.row(token, residual),
                Origin::Embedded(values) => residual.copy_from_slice(values),
            }
            multiply_all(residual, scale);
            for (rotary, angles) in self.decoder.rotaries.iter().zip(&mut self.workspace.angles) {
                rotary.angles(row.position, angles.row_mut(index));
            }
        }
        self.plan();
        Ok(())
    }

    fn normalize(&mut self, norm: NormId) -> Result<()> {
        self.normalize_rows(norm, 0..self.rows.len());
        Ok(())
    }

    fn linear(&mut self, linear: LinearId, input: Input, output: Output) -> Result<()> {
        let Workspace { cpu, residual, qkv, normal, attended_packed, gated, reduced, adapted, .. } = self.workspace;
        let mut gated = Some(gated);
        let output = match output {
            Output::Qkv => kernels::Output::Replace(qkv),
            Output::Gated => kernels::Output::Gate(gated.take().expect("it is set above")),
            Output::Residual(scale) => kernels::Output::Add(residual, scale),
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
        cpu.multiply(Product { input, rows: rows.len(), matrix, updates: Some((updates, reduced)) }, output);
        Ok(())
    }

    fn store(&mut self, layer: usize, attention: &Attention) -> Result<()> {
        let norms = attention.head_norms.map(|norms| norms.map(|norm| self.norm(norm)));
        let Workspace { cpu, pool, attention: plan, angles, qkv, .. } = self.workspace;
        let rotation = Rotation {
            angles: &angles[attention.rotary.0],
            norms,
            score_divisor: attention.score_divisor as f32,
            key_offsets: &self.key_offsets[layer],
        };
        cpu.store(plan, qkv, rotation, pool, layer);
        Ok(())
    }

    fn keep_rows_with_logits(&mut self) -> bool {
        let wanted = self.rows.iter().enumerate().filter(|(_, row)| row.wants_logits(self.runs));
        for (to, (from, _)) in wanted.enumerate().filter(|(to, (from, _))| to != from) {
            self.workspace.residual.copy_row(from, to);
            self.workspace.qkv.copy_row(from, to);
        }
        self.rows.retain(|row| row.wants_logits(self.runs));
        self.plan();
        !self.rows.is_empty()
    }

    fn attend(&mut self, layer: usize, attention: &Attention) -> Result<()> {
        let (runs, window) = (self.runs, attention.window);
        let Workspace { cpu, pool, attention: plan, qkv, attended, attended_packed, .. } = self.workspace;
        cpu.attend(plan, Context { pool, layer, tables: &|run| &runs[run].blocks, window, queries: qkv }, attended);
        cpu.pack(attended, 0..self.rows.len(), None, attended_packed);
        Ok(())
    }

    fn experts(&mut self, experts: ExpertsId, norm: NormId, scale: f32) -> Result<()> {
        let (norm, rows, described) = (self.norm(norm), self.rows.len(), &self.decoder.experts[experts.0]);
        let PackedExperts { router, experts } = &self.weights.experts[experts.0];
        let Workspace { cpu, residual, normal, router_logits, routing, mixture, .. } = self.workspace;
        cpu.router_logits(residual, rows, norm, router, router_logits);
        routing.choose((0..rows).map(|row| &router_logits.row(row)[..described.count]), described.top_k);
        let routed = Routed { input: normal, choices: &routing.choices, top_k: described.top_k };
        cpu.mix(mixture, experts, routed, scale, residual);
        Ok(())
    }

    fn logits(&mut self, norm: NormId, scale: f32) -> Result<()> {
        for first in (0..self.rows.len()).step_by(LOGIT_ROWS) {
            let rows = first..self.rows.len().min(first + LOGIT_ROWS);
            self.normalize_rows(norm, rows.clone());
            let Workspace { cpu, normal, logits, .. } = self.workspace;
            let product = Product { input: normal, rows: rows.len(), matrix: self.weights.head(), updates: None };
            cpu.multiply(product, kernels::Output::Replace(logits));
            for (index, row) in self.rows[rows].iter().enumerate() {
                multiply_all(logits.row_mut(index), scale);
                (self.sink)(row.run, row.position, logits.row(index));
            }
        }
        Ok(())
    }
}

fn multiply_all(values: &mut [f32], scale: f32) {
    if scale != 1.0 {
        values.iter_mut().for_each(|value| *value *= scale);
    }
}
