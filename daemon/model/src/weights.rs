//! A decoder's tensors by their role.

use crate::architecture::{Architecture, Projection};
use crate::error::Result;
use crate::tensors::Source;

/// A matrix that has not been read yet.
pub(crate) struct Stored {
    pub name: String,
    /// Outputs and inputs.
    pub shape: [usize; 2],
}

/// The gains of one layer's RMS norms.
pub(crate) struct Gains {
    pub attention: Vec<f32>,
    pub feed_forward: Vec<f32>,
    /// For query heads and key heads.
    pub heads: Option<[Vec<f32>; 2]>,
}

#[derive(Clone, Copy)]
pub(crate) struct Weights<'a> {
    pub architecture: &'a Architecture,
    pub source: &'a dyn Source,
}

impl Weights<'_> {
    /// Checks every matrix, so that no memory is set aside for a shape that the files do not have.
    pub fn check(&self) -> Result<()> {
        let layers = 0..self.architecture.layers();
        let projections = layers.flat_map(|layer| Projection::ALL.map(|which| self.projection(layer, which)));
        let mut all = projections.chain([self.embedding()]).chain(self.head());
        all.try_for_each(|matrix| self.source.check(&matrix.name, &matrix.shape))
    }

    pub fn embedding(&self) -> Stored {
        let Architecture { prefix, vocabulary, hidden, .. } = *self.architecture;
        Stored { name: format!("{prefix}.embed_tokens.weight"), shape: [vocabulary, hidden] }
    }

    /// None when the embedding is also the head.
    pub fn head(&self) -> Option<Stored> {
        (!self.architecture.tied).then(|| Stored { name: "lm_head.weight".into(), ..self.embedding() })
    }

    pub fn projection(&self, layer: usize, projection: Projection) -> Stored {
        let name = format!("{}.weight", self.architecture.module(layer, projection));
        Stored { name, shape: self.architecture.shape(projection) }
    }

    pub fn bias(&self, layer: usize, projection: Projection) -> Result<Option<Vec<f32>>> {
        let name = format!("{}.bias", self.architecture.module(layer, projection));
        let read = || self.source.whole(&name, &self.architecture.shape(projection)[..1]);
        self.architecture.biased.contains(&projection).then(read).transpose()
    }

    pub fn gains(&self, layer: usize) -> Result<Gains> {
        let Architecture { prefix, hidden, head_size, head_norms, .. } = *self.architecture;
        let read = |module: &str, len| self.source.whole(&format!("{prefix}.layers.{layer}.{module}.weight"), &[len]);
        let head = |module| read(module, head_size);
        Ok(Gains {
            attention: read("input_layernorm", hidden)?,
            feed_forward: read("post_attention_layernorm", hidden)?,
            heads: if head_norms { Some([head("self_attn.q_norm")?, head("self_attn.k_norm")?]) } else { None },
        })
    }

    pub fn final_gain(&self) -> Result<Vec<f32>> {
        self.source.whole(&format!("{}.norm.weight", self.architecture.prefix), &[self.architecture.hidden])
    }
}
