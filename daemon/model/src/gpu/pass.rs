//! Takes rows through the layers, without waiting for the GPU.

use candle_core::{DType, Result, Tensor};
use kvlodge_backend::Run;
use kvlodge_cuda::{Batch, Ops, Pool, Rotation, Scratch, Stretch, Write};

use super::resident::Resident;
use super::{GPU_STEP_TOKENS, GpuAdapter, heads};
use crate::architecture::Architecture;
use crate::peft::LARGEST_RANK;
use crate::stage::Stage;
use crate::step::{self, Input, Row};

/// The most rows of logits that are held at a time.
const LOGIT_ROWS: usize = 256;
const PARTIALS: usize = 2 * GPU_STEP_TOKENS;

/// Takes some rows and their logits, which last until it returns.
pub(super) type TakeLogits<'a> = dyn FnMut(&[Row], &Tensor) -> Result<()> + 'a;

#[derive(Clone, Copy)]
enum Buffer {
    Hidden,
    Normal,
    Qkv,
    Queries,
    Attended,
    GateUp,
    Gated,
    /// What an adapter reduces a stage's input to.
    Reduced,
    /// A column of ones, whose product with a bias adds it to every row.
    Ones,
    Logits,
}

/// Everything large that a step writes, set aside once.
pub(super) struct Workspace {
    /// One for each [`Buffer`].
    buffers: Vec<Tensor>,
    pub scratch: Scratch,
}

impl Workspace {
    /// In the order of [`Buffer`].
    fn shapes(architecture: &Architecture) -> [([usize; 2], DType); 10] {
        let &Architecture { hidden, intermediate, heads, kv_heads, head_size, vocabulary, .. } = architecture;
        let rows = |width| [GPU_STEP_TOKENS, width];
        [
            (rows(hidden), DType::F32),
            (rows(hidden), DType::BF16),
            (rows((heads + 2 * kv_heads) * head_size), DType::F32),
            (rows(heads * head_size), DType::BF16),
            (rows(heads * head_size), DType::BF16),
            (rows(2 * intermediate), DType::BF16),
            (rows(intermediate), DType::BF16),
            (rows(Stage::Qkv.projections().len() * LARGEST_RANK), DType::BF16),
            (rows(1), DType::BF16),
            ([LOGIT_ROWS, vocabulary], DType::F32),
        ]
    }

    pub fn bytes(architecture: &Architecture) -> u64 {
        let buffers = Self::shapes(architecture).map(|([rows, width], dtype)| rows * width * dtype.size_in_bytes());
        let scratch = Scratch::bytes(heads(architecture), PARTIALS, LOGIT_ROWS, architecture.vocabulary);
        // Portable operations make copies of the widest rows in f32.
        (buffers.iter().sum::<usize>() + scratch + 5 * buffers[Buffer::GateUp as usize]) as u64
    }

    pub fn new(ops: &Ops, architecture: &Architecture) -> Result<Self> {
        let zeros = |(shape, dtype): &([usize; 2], DType)| Tensor::zeros(shape, *dtype, ops.gpu().device());
        let mut buffers = Self::shapes(architecture).iter().map(zeros).collect::<Result<Vec<_>>>()?;
        buffers[Buffer::Ones as usize] = buffers[Buffer::Ones as usize].ones_like()?;
        Ok(Self { buffers, scratch: Scratch::new(ops, PARTIALS, LOGIT_ROWS, architecture.vocabulary)? })
    }

    fn rows(&self, buffer: Buffer, count: usize) -> Result<Tensor> {
        self.buffers[buffer as usize].narrow(0, 0, count)
    }
}

pub(super) struct Pass<'a> {
    pub architecture: &'a Architecture,
    pub ops: &'a Ops,
    pub weights: &'a Resident,
    pub workspace: &'a Workspace,
    pub runs: &'a [Run],
    pub rows: &'a [Row],
}

impl Pass<'_> {
    pub fn run(&self, pool: &Pool, take: &mut TakeLogits) -> Result<()> {
        let (ops, Architecture { windows, epsilon, .. }) = (self.ops, self.architecture);
        let stretch =
            |rows: &[Row]| Stretch { start: rows[0].position, len: rows.len(), table: &self.runs[rows[0].run].blocks };
        let stretches: Vec<_> = self.rows.chunk_by(|a, b| a.run == b.run).map(stretch).collect();
        let batch = Batch::new(ops, pool, &self.workspace.scratch, &stretches, windows)?;
        let buffer = |which| self.workspace.rows(which, self.rows.len());
        let (hidden, normal, qkv) = (&buffer(Buffer::Hidden)?, &buffer(Buffer::Normal)?, &buffer(Buffer::Qkv)?);
        let (queries, attended) = (&buffer(Buffer::Queries)?, &buffer(Buffer::Attended)?);
        let (gate_up, gated, ones) = (&buffer(Buffer::GateUp)?, &buffer(Buffer::Gated)?, &buffer(Buffer::Ones)?);
        let adapted: Vec<_> = step::adapted::<GpuAdapter>(self.rows, self.runs).collect();

        self.embed(hidden)?;
        for (index, layer) in self.weights.layers.iter().enumerate() {
            let project = |stage: Stage, input: &Tensor, out: &Tensor, write| {
                let linear = &layer.stages[stage as usize];
                ops.multiply(input, &linear.weight, out, write)?;
                linear.bias.iter().try_for_each(|bias| ops.multiply(ones, bias, out, Write::Add))?;
                adapted.iter().try_for_each(|(rows, adapter)| {
                    let Some(update) = &adapter.updates[index][stage as usize] else { return Ok(()) };
                    self.adapt(
                        update,
                        &input.narrow(0, rows.start, rows.len())?,
                        &out.narrow(0, rows.start, rows.len())?,
                    )
                })
            };
            let (frequencies, gains) = (&self.weights.frequencies, layer.head_gains.as_ref());
            ops.normalize(hidden, &layer.attention_gain, *epsilon, normal)?;
            project(Stage::Qkv, normal, qkv, Write::Replace)?;
            ops.rotate_and_store(&batch, index, qkv, &Rotation { frequencies, gains, epsilon: *epsilon }, queries)?;
            ops.attend(&batch, index, windows[index], queries, attended)?;
            project(Stage::Output, attended, hidden, Write::Add)?;
            ops.normalize(hidden, &layer.feed_forward_gain, *epsilon, normal)?;
            project(Stage::GateUp, normal, gate_up, Write::Replace)?;
            ops.activate(gate_up, gated)?;
            project(Stage::Down, gated, hidden, Write::Add)?;
        }
        self.give_logits(hidden, take)
    }

    fn embed(&self, hidden: &Tensor) -> Result<()> {
        let (device, width) = (hidden.device(), self.architecture.hidden);
        let tokens = self.rows.iter().map(|row| self.runs[row.run].tokens[row.position - self.runs[row.run].start]);
        let looked_up = self.weights.embedding.index_select(&Tensor::from_iter(tokens, device)?, 0)?;
        hidden.slice_set(&looked_up.to_dtype(DType::F32)?, 0, 0)?;
        let embedded = |(index, row): (usize, &Row)| match row.input(self.runs, width) {
            Input::Embedded(values) => Some((index, values)),
            Input::Token(_) => None,
        };
        let embedded: Vec<_> = self.rows.iter().enumerate().filter_map(embedded).collect();
        embedded.chunk_by(|a, b| a.0 + 1 == b.0).try_for_each(|rows| {
            let values = Tensor::from_iter(rows.iter().flat_map(|(_, values)| *values).copied(), device)?;
            hidden.slice_set(&values.reshape((rows.len(), width))?, 0, rows[0].0)
        })
    }

    fn adapt(&self, [down, up]: &[Tensor; 2], input: &Tensor, out: &Tensor) -> Result<()> {
        let (rows, ranks) = (input.dim(0)?, down.dim(0)?);
        let reduced = self.workspace.buffers[Buffer::Reduced as usize].flatten_all()?;
        let reduced = reduced.narrow(0, 0, rows * ranks)?.reshape((rows, ranks))?;
        self.ops.multiply(input, down, &reduced, Write::Replace)?;
        self.ops.multiply(&reduced, up, out, Write::Add)
    }

    fn give_logits(&self, hidden: &Tensor, take: &mut TakeLogits) -> Result<()> {
        let wanted: Vec<_> = (0..self.rows.len()).filter(|&index| self.rows[index].wants_logits(self.runs)).collect();
        for wanted in wanted.chunks(LOGIT_ROWS) {
            let (first, count) = (wanted[0], wanted.len());
            let chosen = if wanted[count - 1] == first + count - 1 {
                hidden.narrow(0, first, count)?
            } else {
                hidden
                    .index_select(&Tensor::from_iter(wanted.iter().map(|&index| index as u32), hidden.device())?, 0)?
            };
            let (normal, logits) =
                (self.workspace.rows(Buffer::Normal, count)?, self.workspace.rows(Buffer::Logits, count)?);
            self.ops.normalize(&chosen, &self.weights.final_gain, self.architecture.epsilon, &normal)?;
            self.ops.multiply(&normal, &self.weights.head, &logits, Write::Replace)?;
            take(&wanted.iter().map(|&index| self.rows[index]).collect::<Vec<_>>(), &logits)?;
        }
        Ok(())
    }
}
