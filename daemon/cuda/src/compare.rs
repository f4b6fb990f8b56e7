//! Runs each fused kernel and its portable form on the same small batch.

use candle_core::{DType, Result, Tensor};
use kvlodge_backend::{Adjustment, BlockId, Draw, Pick, Picked};

use kvlodge_kernels::{Activation, Projected};

use crate::{
    Adapted, AdaptedProduct, Batch, Columns, Experts, ExpertsScratch, ExpertsShape, Gpu, Heads, Kernel, LowRank, Ops,
    Pool, Rotation, Routed, Rule, Scratch, Stretch, Write,
};

/// The two forms round to bf16 at different points, and one step of bf16 is up to 0.008 of a value.
const TOLERANCE: f32 = 0.02;
const LAYERS: usize = 2;
const VOCABULARY: usize = 3001;
/// For each stretch: how many positions it shares with the first, its start, and its length. They make a prompt of
/// several tiles and stages, streams on prefixes of two depths, a context that is split, and a first token.
const STRETCHES: [[usize; 3]; 7] =
    [[0, 471, 1], [320, 325, 3], [320, 320, 1], [130, 163, 1], [130, 141, 2], [0, 401, 70], [0, 0, 1]];
const ACTIVATIONS: [Activation; 3] =
    [Activation::Silu, Activation::Gelu, Activation::Clamped { alpha: 1.7, limit: 3.0 }];
const WINDOWS: [usize; 2] = [usize::MAX, 50];

#[derive(Clone, Debug, PartialEq)]
pub enum Verdict {
    /// The greatest difference, over the size of the value and of a usual one.
    Agrees(f32),
    Differs(f32),
    Fails(String),
    /// There is no fused form for this shape.
    Unsuited,
}

impl Verdict {
    /// Whether a fused form exists and must not be used.
    pub fn is_fault(&self) -> bool {
        matches!(self, Self::Differs(_) | Self::Fails(_))
    }
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        match self {
            Self::Agrees(error) => write!(f, "agrees within {error:.4}"),
            Self::Differs(error) => write!(f, "differs by {error:.4}, and {TOLERANCE} is allowed"),
            Self::Fails(problem) => write!(f, "{problem}"),
            Self::Unsuited => write!(f, "has no fused form for this shape"),
        }
    }
}

/// The shape of a model, on generated values.
#[derive(Clone, Copy, Debug)]
pub struct Comparison {
    pub heads: Heads,
    pub hidden: usize,
    pub intermediate: usize,
    pub block_size: usize,
}

impl Comparison {
    /// An error means that the portable form cannot run either.
    pub fn run(&self, gpu: &Gpu, kernel: Kernel) -> Result<Verdict> {
        if !kernel.suits(self.heads) {
            return Ok(Verdict::Unsuited);
        }
        let outputs = |fused: &[Kernel]| self.outputs(&Ops::new(gpu, fused)?, kernel);
        let expected = outputs(&[])?;
        Ok(match outputs(&[kernel]).map(|got| distance(&expected, &got)) {
            Ok(error) if error <= TOLERANCE => Verdict::Agrees(error),
            Ok(error) => Verdict::Differs(error),
            Err(error) => Verdict::Fails(error.to_string()),
        })
    }

    fn outputs(&self, ops: &Ops, kernel: Kernel) -> Result<Vec<f32>> {
        let values = |seed, shape: &[usize], dtype| generated(ops, seed, shape, dtype);
        let outputs = match kernel {
            Kernel::Multiply => {
                let input = values(1, &[5, self.hidden], DType::BF16)?;
                let weight = values(2, &[72, self.hidden], DType::BF16)?;
                let outs = vec![values(3, &[5, 72], DType::F32)?, values(3, &[5, 72], DType::BF16)?];
                for (out, write) in outs.iter().flat_map(|out| [(out, Write::Replace(0.75)), (out, Write::Add(0.5))]) {
                    ops.multiply(&input, &weight, out, write)?;
                }
                outs
            }
            Kernel::Norm => {
                let out = values(1, &[3, self.hidden], DType::BF16)?;
                let rows = values(2, out.dims(), DType::F32)?;
                let gain = values(3, &[self.hidden], DType::F32)?;
                let sums = values(4, out.dims(), DType::F32)?;
                ops.normalize(&rows, &gain, 0.1, &out)?;
                ops.add_normalized(&rows, &gain, 0.1, &sums)?;
                vec![out, rows, sums]
            }
            Kernel::Activation => {
                let gates = (values(2, &[3, self.intermediate + 8], DType::BF16)? * 6.0)?;
                let ups = (values(3, &[3, self.intermediate + 24], DType::BF16)? * 6.0)?;
                let activated = |activation| {
                    let out = values(1, &[3, self.intermediate], DType::BF16)?;
                    ops.activate(activation, &gates, Columns { matrix: &ups, first: 16 }, &out)?;
                    Ok(out)
                };
                ACTIVATIONS.into_iter().map(activated).collect::<Result<_>>()?
            }
            Kernel::Copy => {
                let pool = self.pool(ops, 5)?;
                ops.copy(&pool, &[(0, 3, self.block_size), (0, 1, self.block_size / 2), (3, 2, 1), (4, 0, 1)])?;
                vec![pool.lines]
            }
            Kernel::Rotary => self.paged(ops, kernel, 1)?,
            // A large GPU gets these contexts in pieces of one stage. With no room for partial results, they stay whole.
            Kernel::Attention => [self.paged(ops, kernel, 1024)?, self.paged(ops, kernel, 1)?].concat(),
            Kernel::Adapters => self.adapted(ops)?,
            Kernel::Experts => mixed(ops)?,
            Kernel::Sampling => return sampled(ops),
        };
        let read = |tensor: &Tensor| tensor.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>();
        Ok(outputs.iter().map(read).collect::<Result<Vec<_>>>()?.concat())
    }

    fn pool(&self, ops: &Ops, blocks: usize) -> Result<Pool> {
        let pool = Pool::new(ops.gpu.device(), self.heads, LAYERS, blocks, self.block_size)?;
        Ok(Pool { lines: generated(ops, 4, pool.lines.dims(), DType::BF16)?, ..pool })
    }

    fn paged(&self, ops: &Ops, kernel: Kernel, partials: usize) -> Result<Vec<Tensor>> {
        let Heads { queries: heads, size, .. } = self.heads;
        let tables = self.tables();
        let stretches: Vec<_> =
            STRETCHES.iter().zip(&tables).map(|(&[_, start, len], table)| Stretch { start, len, table }).collect();
        let pool = self.pool(ops, tables.iter().flatten().fold(0, |count, &block| count.max(block as usize + 1)))?;
        let scratch = Scratch::new(ops, self.heads, partials, 1, 1)?;
        let batch = Batch::new(ops, &pool, &scratch, &stretches, &WINDOWS)?;
        let (rows, values) = (batch.rows.len(), |seed, shape: &[usize], dtype| generated(ops, seed, shape, dtype));
        if kernel == Kernel::Rotary {
            return rotated(ops, &batch);
        }
        let outs = vec![values(1, &[rows, heads * size], DType::BF16)?, values(2, &[rows, heads * size], DType::BF16)?];
        // What follows a sequence's end is left over from others, and must not matter.
        let leftover = Tensor::full(half::bf16::NAN, (1, self.heads.line_width()), ops.gpu.device())?;
        for stretch in stretches.iter().filter(|stretch| !stretch.positions().end.is_multiple_of(self.block_size)) {
            pool.lines.slice_set(&leftover, 0, pool.line(stretch.table, stretch.positions().end))?;
        }
        // Large queries give a few keys most of the weight, so that each key matters to some.
        let queries = (values(3, &[rows, heads * size], DType::BF16)? * 8.0)?;
        let sinks = (values(4, &[heads], DType::F32)? + 6.0)?;
        for (layer, (window, sinks)) in WINDOWS.into_iter().zip([Some(&sinks), None]).enumerate() {
            ops.attend(&batch, layer, window, sinks, &queries, &outs[layer])?;
        }
        Ok(outs)
    }

    /// Adapters of several ranks, one with none for this product, and rows without any.
    fn adapted(&self, ops: &Ops) -> Result<Vec<Tensor>> {
        const ROWS: usize = 30;
        const OUTPUTS: usize = 296;
        let inputs = self.hidden.next_multiple_of(8);
        let values = |seed, shape: &[usize], dtype| generated(ops, seed, shape, dtype);
        let adapter = |ranks: usize| {
            let down = (values(ranks as u64, &[ranks, inputs], DType::BF16)? / (inputs as f64).sqrt())?;
            let up = values(ranks as u64 + 1, &[OUTPUTS, ranks], DType::BF16)?;
            LowRank::new(&ops.gpu, vec![None, Some([down, up])])
        };
        let adapters = [adapter(8)?, adapter(40)?, LowRank::new(&ops.gpu, vec![None, None])?];
        let adapted = Adapted::new(ops, [1..3, 3..24, 25..29].into_iter().zip(&adapters))?;
        let input = &values(1, &[ROWS, inputs], DType::BF16)?;
        let reduced = &values(2, &[ROWS * 40], DType::BF16)?;
        let outs = vec![values(3, &[ROWS, OUTPUTS], DType::F32)?, values(4, &[ROWS, OUTPUTS], DType::BF16)?];
        for out in &outs {
            ops.adapt(&adapted, &AdaptedProduct { index: 1, input, out, scale: 0.75, reduced })?;
        }
        Ok(outs)
    }

    /// The stretches take blocks in turn, so that none has two neighbours.
    fn tables(&self) -> Vec<Vec<BlockId>> {
        let mut tables = vec![Vec::new(); STRETCHES.len()];
        let mut free = 0..;
        for first in (0..=STRETCHES[0][1]).step_by(self.block_size) {
            for (index, [shared, start, len]) in STRETCHES.into_iter().enumerate() {
                let block = match first {
                    _ if first >= start + len => None,
                    _ if first + self.block_size <= shared => tables[0].last().copied(),
                    _ => free.next(),
                };
                tables[index].extend(block);
            }
        }
        tables
    }
}

/// Plainly, and with all that a model can add. The last stores nothing.
fn rotated(ops: &Ops, batch: &Batch) -> Result<Vec<Tensor>> {
    let Heads { queries: heads, kv, size } = batch.pool.heads;
    let values = |seed, shape: &[usize]| generated(ops, seed, shape, DType::F32);
    let frequencies = values(1, &[size / 2])?;
    let gains = [values(2, &[size])?, values(3, &[size])?, values(4, &[size])?];
    let plain = Rotation {
        projected: Projected::QueriesKeysValues,
        frequencies: &frequencies,
        amplitude: 1.0,
        gains: [None; 3],
        epsilon: 0.1,
        query_scale: 0.75,
        growth_rate: 0.0,
        growth_period: 1,
    };
    let full = Rotation {
        projected: Projected::QueriesKeys,
        frequencies: &frequencies.narrow(0, 0, size.div_ceil(8))?,
        amplitude: 1.25,
        gains: gains.each_ref().map(Some),
        growth_rate: 0.5,
        growth_period: 100,
        ..plain
    };
    let alone = Rotation { projected: Projected::Queries, ..plain };

    let mut outs = vec![batch.pool.lines.clone()];
    for (layer, given, rotation) in [(0, heads + 2 * kv, plain), (1, heads + kv, full), (0, heads, alone)] {
        let queries = generated(ops, 5, &[batch.rows.len(), heads * size], DType::BF16)?;
        ops.rotate_and_store(batch, layer, &values(6, &[batch.rows.len(), given * size])?, &rotation, &queries)?;
        outs.push(queries);
    }
    Ok(outs)
}

/// A real model's experts would take too long to generate. Here one is chosen by every row, and some by none.
fn mixed(ops: &Ops) -> Result<Vec<Tensor>> {
    const ROWS: usize = 85;
    let shape @ ExpertsShape { count, top_k, hidden, width } =
        ExpertsShape { count: 35, top_k: 3, hidden: 264, width: 72 };
    let values = |seed, shape: &[usize], dtype| generated(ops, seed, shape, dtype);
    let plain = Experts {
        gate_up: (values(1, &[count, 2 * width, hidden], DType::BF16)? * 0.25)?,
        down: values(2, &[count, hidden, width], DType::BF16)?,
        gate_up_biases: None,
        down_biases: None,
    };
    let biased = Experts {
        gate_up_biases: Some(values(6, &[count, 2 * width], DType::F32)?),
        down_biases: Some(values(7, &[count, hidden], DType::F32)?),
        ..plain.clone()
    };
    let favour = (0..count).map(|expert| if expert == 33 { 2.0 } else { -((expert % 4) as f32) });
    let logits = values(3, &[ROWS, count], DType::F32)?.broadcast_add(&Tensor::from_iter(favour, ops.gpu.device())?)?;
    let input = values(4, &[ROWS, hidden], DType::BF16)?;
    let of_each = (values(8, &[count], DType::F32)? + 1.0)?;
    let softmax = Rule { top_k, by_sigmoid: false, selection_biases: None, is_normalized: true, scales: None };
    // The later ones take few rows, which keeps the emulator quick.
    let cases = [
        (ROWS, &plain, softmax),
        (2, &plain, Rule { is_normalized: false, scales: Some(&of_each), ..softmax }),
        (3, &biased, Rule { by_sigmoid: true, selection_biases: Some(&of_each), ..softmax }),
    ];

    let scratch = ExpertsScratch::new(ops, shape, ROWS)?;
    let mut outs = Vec::new();
    for ((rows, experts, rule), activation) in cases.into_iter().zip(ACTIVATIONS) {
        let residual = values(5, &[rows, hidden], DType::F32)?;
        let input = &input.narrow(0, 0, rows)?;
        let logits = &logits.narrow(0, 0, rows)?;
        ops.mix(experts, &Routed { input, logits, rule, activation, residual: &residual, scale: 0.75 }, &scratch)?;
        outs.push(residual);
    }
    Ok(outs)
}

/// A token counts as its bits, so that a wrong one is far from the right one.
fn sampled(ops: &Ops) -> Result<Vec<f32>> {
    let logits = (generated(ops, 1, &[8, VOCABULARY], DType::F32)?.sqr()?.sqr()?.sqr()? * 12.0)?;
    let adjust = |token: u32| Adjustment { token, is_repeated: token.is_multiple_of(3), shift: (token % 7) as f32 };
    let adjustments: Vec<_> = (0..VOCABULARY as u32).step_by(2).map(adjust).collect();
    let mask = |word: u32| Some(vec![word; VOCABULARY.div_ceil(32)]);
    let random = |uniform| Draw { temperature: 0.8, uniform, ..Draw::default() };
    let draws = [
        Draw::default(),
        Draw { allowed: mask(0), ..Draw::default() },
        Draw { adjustments, repetition_penalty: 1.5, ..Draw::default() },
        Draw { allowed: mask(0x0105_0300), ..random(1 << 30) },
        Draw { top_k: 7, ..random(15 << 28) },
        Draw { top_p: 0.3, ..random(13 << 28) },
        Draw { min_p: 0.4, ..random(1 << 31) },
    ];
    let given = Pick { given: Some(77), top: Some(0), ..Pick::default() };
    let picks: Vec<_> =
        draws.into_iter().map(|draw| Pick { given: None, top: Some(2), draw }).chain([given]).map(Some).collect();
    let picked = ops
        .pick(&logits, &picks, &Scratch::new(ops, Heads { queries: 1, kv: 1, size: 1 }, 1, picks.len(), VOCABULARY)?)?
        .wait()?;
    let scored = |Picked { token, score }| {
        score.into_iter().flat_map(move |score| [vec![(token, score.logprob)], score.top].concat())
    };
    let numbers = |(token, logprob): (u32, f32)| (0..12).map(move |bit| (token >> bit & 1) as f32).chain([logprob]);
    Ok(picked.into_iter().flatten().flat_map(scored).flat_map(numbers).collect())
}

/// Evenly spread from -1 to 1.
fn generated(ops: &Ops, seed: u64, shape: &[usize], dtype: DType) -> Result<Tensor> {
    let value = |index: u64| {
        let mixed = (index + (seed << 40)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        ((mixed ^ (mixed >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as i32 as f32 / 2f32.powi(31)
    };
    Tensor::from_iter((0..shape.iter().product::<usize>() as u64).map(value), ops.gpu.device())?
        .reshape(shape)?
        .to_dtype(dtype)
}

/// Not a number, if any value is not.
fn distance(expected: &[f32], got: &[f32]) -> f32 {
    let usual = (expected.iter().map(|value| value * value).sum::<f32>() / expected.len() as f32).sqrt();
    let differences =
        expected.iter().zip(got).map(|(expected, got)| ((expected - got) / (expected.abs() + usual)).abs());
    differences.max_by(f32::total_cmp).filter(|_| expected.len() == got.len()).unwrap_or(f32::INFINITY)
}
