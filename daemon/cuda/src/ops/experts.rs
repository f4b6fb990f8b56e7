//! Mixtures of experts.

use candle_core::{D, DType, Result, Tensor, bail};
use candle_nn::ops::softmax_last_dim;

use super::{Kernel, Ops, Write, expect, store};
use crate::driver::{Launch, int};

const ROUTE_THREADS: usize = 128;
const WARP: usize = 32;
/// Choices of one expert that go through its weights together.
const GROUP_CHOICES: usize = 64;
/// Three stages of a group's rows and 128 rows of weights, 64 columns at a time.
const PRODUCT_SHARED_BYTES: usize = 3 * (GROUP_CHOICES + 128) * 64 * 2;
const MOST_EXPERTS: usize = 4096;

/// Both have a matrix in bf16 for each expert.
pub struct Experts {
    /// The gates' rows, and then as many for the values.
    pub gate_up: Tensor,
    pub down: Tensor,
}

#[derive(Clone, Copy)]
pub struct ExpertsShape {
    pub count: usize,
    pub top_k: usize,
    pub hidden: usize,
    /// Of an expert's middle.
    pub width: usize,
}

impl ExpertsShape {
    /// Each expert that is chosen can leave one group short.
    fn most_groups(self, rows: usize) -> usize {
        let choices = rows * self.top_k;
        choices.min(choices / GROUP_CHOICES + self.count)
    }

    /// Of the choices, their order, their groups, and what the experts' two products give.
    fn buffers(self, rows: usize) -> [(usize, DType); 5] {
        let choices = rows * self.top_k;
        [
            (2 * choices, DType::U32),
            (choices, DType::U32),
            (3 * self.most_groups(rows), DType::U32),
            (choices * self.width, DType::BF16),
            (choices * self.hidden, DType::F32),
        ]
    }

    fn suits_kernels(self) -> bool {
        self.hidden.is_multiple_of(8)
            && self.width.is_multiple_of(8)
            && self.top_k <= WARP
            && self.count <= MOST_EXPERTS
    }
}

/// Working memory for experts that are no larger than a shape in any respect.
pub struct ExpertsScratch(Vec<Tensor>);

impl ExpertsScratch {
    pub fn new(ops: &Ops, largest: ExpertsShape, rows: usize) -> Result<Self> {
        let zeros = |(len, dtype): (usize, DType)| Tensor::zeros(len, dtype, ops.gpu.device());
        Ok(Self(largest.buffers(rows).into_iter().map(zeros).collect::<Result<_>>()?))
    }

    pub fn bytes(largest: ExpertsShape, rows: usize) -> usize {
        largest.buffers(rows).iter().map(|(len, dtype)| len * dtype.size_in_bytes()).sum()
    }
}

/// Rows on their way through experts.
pub struct Routed<'a> {
    /// In bf16.
    pub input: &'a Tensor,
    /// The router's, in f32. The `top_k` greatest of a row choose its experts, and their softmax weighs them.
    pub logits: &'a Tensor,
    pub top_k: usize,
    /// In f32. It gets `scale` times the mixture added.
    pub residual: &'a Tensor,
    pub scale: f32,
}

impl Ops {
    pub fn mix(&self, experts: &Experts, routed: &Routed, scratch: &ExpertsScratch) -> Result<()> {
        let Routed { input, logits, top_k, residual, scale } = *routed;
        let (count, hidden, width) = experts.down.dims3()?;
        let rows = input.dim(0)?;
        expect(&experts.gate_up, DType::BF16, &[count, 2 * width, hidden])?;
        expect(&experts.down, DType::BF16, &[count, hidden, width])?;
        expect(input, DType::BF16, &[rows, hidden])?;
        expect(logits, DType::F32, &[rows, count])?;
        expect(residual, DType::F32, &[rows, hidden])?;
        if top_k == 0 || top_k > count {
            bail!("cannot choose {top_k} of {count} experts");
        }
        let shape = ExpertsShape { count, top_k, hidden, width };
        if !self.is_fused(Kernel::Experts) || !shape.suits_kernels() {
            return self.mix_portably(experts, routed);
        }
        // The kernels number these in 32 bits.
        int(count * hidden.max(2 * width))?;
        int(rows * hidden.max(count))?;

        let lengths = shape.buffers(rows);
        let [choices, order, groups, gated, results] =
            std::array::from_fn(|index| scratch.0[index].narrow(0, 0, lengths[index].0));
        let [choices, order, groups, gated, results] = [&choices?, &order?, &groups?, &gated?, &results?];
        let for_threads = |kernel, threads: usize| Launch {
            kernel,
            blocks: threads.div_ceil(ROUTE_THREADS),
            threads: ROUTE_THREADS as u32,
            shared_bytes: 0,
        };
        let for_groups = |kernel, blocks: usize| Launch {
            kernel,
            blocks: shape.most_groups(rows) * blocks,
            threads: 128,
            shared_bytes: PRODUCT_SHARED_BYTES,
        };
        let choose = for_threads("choose_experts", rows * WARP);
        let group =
            Launch { kernel: "group_choices", blocks: 1, threads: 512, shared_bytes: 2 * count * size_of::<u32>() };
        let first = for_groups("experts_gated", width.div_ceil(64));
        let second = for_groups("experts_down", hidden.div_ceil(128));
        let mix = for_threads("mix_experts", rows * hidden / 4);
        // SAFETY: the sizes and types are checked above, and whatever the logits are, each choice names an expert.
        unsafe {
            self.gpu.launch(choose, &[logits, choices], &[rows, count, top_k], &[])?;
            self.gpu.launch(group, &[choices, order, groups], &[count], &[])?;
            self.gpu.launch(first, &[input, &experts.gate_up, order, groups, gated], &[hidden, width, top_k], &[])?;
            self.gpu.launch(second, &[gated, &experts.down, order, groups, results], &[hidden, width], &[])?;
            self.gpu.launch(mix, &[choices, results, residual], &[rows, hidden, top_k], &[scale])
        }
    }

    /// Waits for the choices, and then takes one expert after another.
    fn mix_portably(&self, experts: &Experts, routed: &Routed) -> Result<()> {
        let Routed { input, logits, top_k, residual, scale } = *routed;
        let (count, hidden, width) = experts.down.dims3()?;
        let device = input.device();
        let logits = logits.force_contiguous()?;
        let chosen = logits.arg_sort_last_dim(false)?.narrow(D::Minus1, 0, top_k)?.force_contiguous()?.flatten_all()?;
        let weights = softmax_last_dim(&logits.gather(&chosen.reshape(((), top_k))?, D::Minus1)?)?.flatten_all()?;
        let mut members = vec![Vec::new(); count];
        for (choice, expert) in (0u32..).zip(chosen.to_vec1::<u32>()?) {
            // Logits that are not numbers sort to no purpose.
            members[(expert as usize).min(count - 1)].push(choice);
        }

        let mut sum = residual.force_contiguous()?;
        for (expert, choices) in members.iter().enumerate().filter(|(_, choices)| !choices.is_empty()) {
            let rows = Tensor::from_iter(choices.iter().map(|choice| choice / top_k as u32), device)?;
            let gate_up = Tensor::zeros((choices.len(), 2 * width), DType::BF16, device)?;
            let gated = Tensor::zeros((choices.len(), width), DType::BF16, device)?;
            let results = Tensor::zeros((choices.len(), hidden), DType::F32, device)?;
            let own_rows = input.index_select(&rows, 0)?;
            self.multiply(&own_rows, &experts.gate_up.get(expert)?, &gate_up, Write::Replace(1.0))?;
            self.activate(&gate_up, &gated)?;
            self.multiply(&gated, &experts.down.get(expert)?, &results, Write::Replace(scale))?;
            let own_weights = weights.index_select(&Tensor::new(&choices[..], device)?, 0)?;
            sum = sum.index_add(&rows, &results.broadcast_mul(&own_weights.unsqueeze(1)?)?, 0)?;
        }
        store(residual, &sum)
    }
}
