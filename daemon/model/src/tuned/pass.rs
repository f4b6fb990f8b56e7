//! Takes rows through the layers.

use std::ops::Range;

use kvlodge_backend::{LogitSink, Run, Shape};
use kvlodge_kernels::{
    Attention, Context, Cpu, Error, Heads, KvPool, Norm, Operand, Output, Product, Rotation, Rows, Update, Updates,
};

use super::TunedAdapter;
use super::packed::Packed;
use crate::architecture::Architecture;
use crate::peft::LARGEST_RANK;
use crate::stage::Stage;
use crate::step::{self, Input, PASS_ROWS, Row};

/// The most rows of logits that are held at a time.
const LOGIT_ROWS: usize = 48;

/// Everything that a step writes, set aside once.
pub(super) struct Workspace {
    pub cpu: Cpu,
    pub pool: KvPool,
    attention: Attention,
    angles: Rows,
    hidden: Rows,
    qkv: Rows,
    attended: Rows,
    logits: Rows,
    normal: Operand,
    attended_packed: Operand,
    gated: Operand,
    /// What adapters reduce a stage's input to.
    reduced: Operand,
    /// Stretches of rows that share an adapter.
    adapted: Vec<Range<usize>>,
}

impl Workspace {
    pub fn new(mut cpu: Cpu, architecture: &Architecture, shape: Shape) -> Result<Self, Error> {
        let heads = Heads { queries: architecture.heads, kv: architecture.kv_heads, size: architecture.head_size };
        let packing = cpu.packing();
        let operand = |width| Operand::new(packing, PASS_ROWS, width);
        Ok(Self {
            attention: Attention::new(&cpu, heads, shape.block_size, PASS_ROWS)?,
            pool: KvPool::new(&mut cpu, heads, architecture.layers(), shape.blocks * shape.block_size)?,
            cpu,
            angles: Rows::new(PASS_ROWS, heads.size)?,
            hidden: Rows::new(PASS_ROWS, architecture.hidden)?,
            qkv: Rows::new(PASS_ROWS, heads.width())?,
            attended: Rows::new(PASS_ROWS, heads.queries * heads.size)?,
            logits: Rows::new(LOGIT_ROWS, architecture.vocabulary)?,
            normal: operand(architecture.hidden)?,
            attended_packed: operand(heads.queries * heads.size)?,
            gated: operand(architecture.intermediate)?,
            reduced: operand(Stage::Qkv.projections().len() * LARGEST_RANK)?,
            adapted: Vec::with_capacity(PASS_ROWS),
        })
    }
}

pub(super) struct Pass<'a> {
    pub architecture: &'a Architecture,
    pub weights: &'a Packed,
    pub workspace: &'a mut Workspace,
    pub runs: &'a [Run],
    pub rows: &'a mut Vec<Row>,
}

impl<'a> Pass<'a> {
    pub fn run(mut self, sink: &mut LogitSink) {
        self.embed();
        self.plan();
        for layer in 0..self.weights.layers.len() {
            self.store(layer);
            // Of other rows, the last layer's keys and values are all that is needed.
            if layer + 1 == self.weights.layers.len() && !self.keep_rows_with_logits() {
                return;
            }
            self.attend(layer);
            self.feed_forward(layer);
        }
        self.give_logits(sink);
    }

    fn embed(&mut self) {
        for (index, row) in self.rows.iter().enumerate() {
            let hidden = self.workspace.hidden.row_mut(index);
            match row.input(self.runs, hidden.len()) {
                Input::Token(token) => self.weights.embedding.row(token, hidden),
                Input::Embedded(values) => hidden.copy_from_slice(values),
            }
            self.architecture.rotary.angles(row.position, self.workspace.angles.row_mut(index));
        }
    }

    fn plan(&mut self) {
        let (runs, Workspace { attention, adapted, .. }) = (self.runs, &mut *self.workspace);
        attention.plan(&mut self.rows.iter().map(|row| (row.run, row.position)), &|run| &runs[run].blocks);
        adapted.clear();
        adapted.extend(step::adapted::<TunedAdapter>(self.rows, runs).map(|(rows, _)| rows));
    }

    /// Says whether there are any.
    fn keep_rows_with_logits(&mut self) -> bool {
        let wanted = self.rows.iter().enumerate().filter(|(_, row)| row.wants_logits(self.runs));
        for (to, (from, _)) in wanted.enumerate().filter(|(to, (from, _))| to != from) {
            self.workspace.hidden.copy_row(from, to);
            self.workspace.qkv.copy_row(from, to);
        }
        self.rows.retain(|row| row.wants_logits(self.runs));
        self.plan();
        !self.rows.is_empty()
    }

    fn norm(&self, gain: &'a [f32]) -> Norm<'a> {
        Norm { gain, epsilon: self.architecture.epsilon }
    }

    fn normalize(&mut self, gain: &'a [f32], rows: Range<usize>) {
        let norm = self.norm(gain);
        let Workspace { cpu, hidden, normal, .. } = &mut *self.workspace;
        cpu.pack(hidden, rows, Some(norm), normal);
    }

    fn project(&mut self, layer: usize, stage: Stage) {
        let Workspace { cpu, hidden, qkv, normal, attended_packed, gated, reduced, adapted, .. } = &mut *self.workspace;
        let (input, output) = match stage {
            Stage::Qkv => (&*normal, Output::Replace(qkv)),
            Stage::Output => (&*attended_packed, Output::Add(hidden)),
            Stage::GateUp => (&*normal, Output::Gate(gated)),
            Stage::Down => (&*gated, Output::Add(hidden)),
        };
        let (rows, runs) = (&self.rows[..], self.runs);
        let updates: Updates = &|take: &mut dyn FnMut(Range<usize>, &Update)| {
            for stretch in adapted.iter() {
                let adapter = rows[stretch.start].adapter::<TunedAdapter>(runs);
                if let Some(update) = adapter.and_then(|adapter| adapter.updates[layer][stage as usize].as_ref()) {
                    take(stretch.clone(), update);
                }
            }
        };
        let matrix = &self.weights.layers[layer].matrices[stage as usize];
        cpu.multiply(Product { input, rows: rows.len(), matrix, updates: Some((updates, reduced)) }, output);
    }

    fn store(&mut self, layer: usize) {
        let gains = &self.weights.layers[layer].gains;
        self.normalize(&gains.attention, 0..self.rows.len());
        self.project(layer, Stage::Qkv);
        let norms = gains.heads.as_ref().map(|gains| gains.each_ref().map(|gain| self.norm(gain)));
        let Workspace { cpu, pool, attention, angles, qkv, .. } = &mut *self.workspace;
        cpu.store(attention, qkv, Rotation { angles, norms }, pool, layer);
    }

    fn attend(&mut self, layer: usize) {
        let (runs, window) = (self.runs, self.architecture.windows[layer]);
        let Workspace { cpu, pool, attention, qkv, attended, attended_packed, .. } = &mut *self.workspace;
        cpu.attend(
            attention,
            Context { pool, layer, tables: &|run| &runs[run].blocks, window, queries: qkv },
            attended,
        );
        cpu.pack(attended, 0..self.rows.len(), None, attended_packed);
        self.project(layer, Stage::Output);
    }

    fn feed_forward(&mut self, layer: usize) {
        self.normalize(&self.weights.layers[layer].gains.feed_forward, 0..self.rows.len());
        self.project(layer, Stage::GateUp);
        self.project(layer, Stage::Down);
    }

    fn give_logits(&mut self, sink: &mut LogitSink) {
        let matrix = self.weights.head.as_ref().unwrap_or(&self.weights.embedding);
        for first in (0..self.rows.len()).step_by(LOGIT_ROWS) {
            let rows = first..self.rows.len().min(first + LOGIT_ROWS);
            self.normalize(&self.weights.final_gain, rows.clone());
            let Workspace { cpu, normal, logits, .. } = &mut *self.workspace;
            cpu.multiply(Product { input: normal, rows: rows.len(), matrix, updates: None }, Output::Replace(logits));
            for (index, row) in self.rows[rows].iter().enumerate() {
                sink(row.run, row.position, logits.row(index));
            }
        }
    }
}
