//! Low-rank updates of a decoder's products.

use crate::decoder::{Decoder, LinearId, Module};

/// Working memory is set aside for this rank before any adapter is known.
pub(crate) const LARGEST_RANK: usize = 512;

/// One adapted module.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub linear: LinearId,
    /// Which of that product's modules.
    pub module: usize,
    pub rank: usize,
    pub scale: f32,
}

impl Target {
    pub fn module(self, decoder: &Decoder) -> &Module {
        &decoder.linears[self.linear.0].modules[self.module]
    }

    /// The shapes of `down` and `up`.
    pub fn shapes(self, decoder: &Decoder) -> [[usize; 2]; 2] {
        [[self.rank, decoder.linears[self.linear.0].inputs], [self.module(decoder).outputs, self.rank]]
    }
}

/// Adds `up · down · x` to a module's product with `x`.
pub(crate) struct Update {
    pub target: Target,
    /// `rank` rows of the module's inputs.
    pub down: Vec<f32>,
    /// A row of `rank` for each output, with the scale applied.
    pub up: Vec<f32>,
}

/// The updates of one product's modules as one update, with their ranks side by side.
pub(crate) struct FusedUpdate {
    pub ranks: usize,
    /// `ranks` rows of the product's inputs.
    pub down: Vec<f32>,
    /// A row of `ranks` for each of the product's outputs.
    pub up: Vec<f32>,
}

/// For each of the decoder's products, the sum of its modules' ranks, rounded up to a multiple of `step`.
pub(crate) fn fused_ranks(decoder: &Decoder, targets: impl IntoIterator<Item = Target>, step: usize) -> Vec<usize> {
    let mut ranks = vec![0; decoder.linears.len()];
    for target in targets {
        ranks[target.linear.0] += target.rank;
    }
    ranks.into_iter().map(|ranks| ranks.next_multiple_of(step)).collect()
}

/// The most that [`fused_ranks`] can give.
pub(crate) fn most_fused_ranks(decoder: &Decoder) -> usize {
    decoder.linears.iter().map(|linear| linear.modules.len()).max().unwrap_or(1) * LARGEST_RANK
}

/// For each of the decoder's products in turn, its update if it has one. Zeros fill it up to its [`fused_ranks`].
pub(crate) fn fuse(decoder: &Decoder, updates: &[Update], step: usize) -> impl Iterator<Item = Option<FusedUpdate>> {
    let all_ranks = fused_ranks(decoder, updates.iter().map(|update| update.target), step);
    decoder.linears.iter().zip(all_ranks).enumerate().map(move |(index, (linear, ranks))| {
        if ranks == 0 {
            return None;
        }
        let mut fused = FusedUpdate { ranks, down: Vec::new(), up: vec![0.0; linear.outputs() * ranks] };
        let mut first_rank = 0;
        for Update { target, down, up } in updates.iter().filter(|update| update.target.linear == LinearId(index)) {
            let rows = fused.up.chunks_mut(ranks).skip(linear.first_output(target.module));
            for (row, values) in rows.zip(up.chunks(target.rank)) {
                row[first_rank..first_rank + target.rank].copy_from_slice(values);
            }
            fused.down.extend(down);
            first_rank += target.rank;
        }
        fused.down.resize(ranks * linear.inputs, 0.0);
        Some(fused)
    })
}
