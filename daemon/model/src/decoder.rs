//! A decoder as data: what a family makes of `config.json`, and what every back end loads and runs.
//!
//! Layers name their weights by an index into the decoder's lists. A back end keeps lists in the same order.

use kvlodge_kernels::KvDtype;

#[derive(Clone, Debug)]
pub(crate) struct Decoder {
    pub vocabulary: usize,
    pub max_context: usize,
    pub hidden: usize,
    /// The same in every layer, so that the pool has one shape.
    pub heads: Heads,
    pub embedding: Linear,
    /// What the first layer's input is multiplied by.
    pub embedding_scale: f32,
    pub layers: Vec<Layer>,
    pub final_norm: NormId,
    pub head: Linear,
    /// Whether the configuration says that the embedding is also the head.
    pub is_tied: bool,
    pub logit_scale: f32,

    pub norms: Vec<Norm>,
    pub rotaries: Vec<Rotary>,
    /// Those of the layers that every row goes through. An adapter may change any of them.
    pub linears: Vec<Linear>,
    pub experts: Vec<Experts>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct NormId(pub usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct RotaryId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinearId(pub usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertsId(pub usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Heads {
    pub queries: usize,
    /// Of keys, and as many of values.
    pub kv: usize,
    pub size: usize,
}

/// Each of its two parts reads the normalised residual, and adds its result to the residual.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub mixer_norm: NormId,
    pub mixer: Mixer,
    pub feed_forward_norm: NormId,
    pub feed_forward: FeedForward,
    /// What each part's result is multiplied by before it is added.
    pub residual_scale: f32,
}

/// The part of a layer through which a position learns of earlier ones.
#[derive(Clone, Debug)]
pub(crate) enum Mixer {
    Attention(Attention),
}

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    /// Gives the query heads, then the key heads, then the value heads.
    pub qkv: LinearId,
    /// For each query head and each key head, before it is rotated.
    pub head_norms: Option<[NormId; 2]>,
    pub rotary: RotaryId,
    /// What the product of a query and a key is divided by.
    pub score_divisor: f64,
    /// How many positions a token attends to, its own included.
    pub window: usize,
    pub output: LinearId,
}

#[derive(Clone, Debug)]
pub(crate) enum FeedForward {
    Dense(Mlp),
    /// Every row also goes through `shared`.
    Experts {
        routed: ExpertsId,
        shared: Option<Mlp>,
    },
}

/// `down(silu(gate(x)) * up(x))`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mlp {
    pub gate_up: LinearId,
    pub down: LinearId,
}

/// Each row goes through the `top_k` MLPs to which the router gives the greatest logits, weighted by their softmax.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    pub count: usize,
    pub top_k: usize,
    pub router: Linear,
    /// The tensors of these two hold all experts, along a first dimension of `count`.
    pub gate_up: Linear,
    pub down: Linear,
}

/// An RMS norm.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    /// The name in transformers, without `.weight`.
    pub module: String,
    pub width: usize,
    pub epsilon: f32,
}

/// One product: the modules that take the same input, one below the other.
#[derive(Clone, Debug)]
pub(crate) struct Linear {
    pub modules: Vec<Module>,
    pub inputs: usize,
    pub has_bias: bool,
    /// Whether the first half of the outputs gates the second.
    pub is_gated: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Module {
    /// The name in transformers, without `.weight`.
    pub name: String,
    pub outputs: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    /// Radians a position, for each pair of a head's values.
    pub frequencies: Vec<f32>,
}

impl Decoder {
    pub fn kv_bytes_per_token(&self, dtype: KvDtype) -> usize {
        self.layers.len() * self.heads.kv * dtype.slot_bytes(self.heads.size)
    }

    /// The values in all matrices, with a tied head counted once.
    pub fn parameters(&self) -> u64 {
        let of_experts = |experts: &Experts| {
            experts.router.parameters()
                + experts.count as u64 * (experts.gate_up.parameters() + experts.down.parameters())
        };
        let tables = self.embedding.parameters() + if self.is_tied { 0 } else { self.head.parameters() };
        let in_layers = self.linears.iter().map(Linear::parameters).chain(self.experts.iter().map(of_experts));
        in_layers.fold(tables, u64::saturating_add)
    }

    /// The widest middle of an MLP that every row goes through, or 0.
    pub fn widest_mlp(&self) -> usize {
        self.linears.iter().filter(|linear| linear.is_gated).map(|linear| linear.outputs() / 2).max().unwrap_or(0)
    }

    /// The widest middle of an expert, or 0.
    pub fn widest_expert(&self) -> usize {
        self.experts.iter().map(|experts| experts.down.inputs).max().unwrap_or(0)
    }

    pub fn windows(&self) -> Vec<usize> {
        self.layers.iter().map(|Layer { mixer: Mixer::Attention(attention), .. }| attention.window).collect()
    }
}

impl Linear {
    /// Takes each module's name and outputs.
    pub fn new(inputs: usize, modules: impl IntoIterator<Item = (String, usize)>) -> Self {
        let modules = modules.into_iter().map(|(name, outputs)| Module { name, outputs }).collect();
        Self { modules, inputs, has_bias: false, is_gated: false }
    }

    pub fn with_bias(self, has_bias: bool) -> Self {
        Self { has_bias, ..self }
    }

    pub fn gated(self) -> Self {
        Self { is_gated: true, ..self }
    }

    pub fn outputs(&self) -> usize {
        self.first_output(self.modules.len())
    }

    /// Of one of the modules.
    pub fn first_output(&self, module: usize) -> usize {
        self.modules[..module].iter().map(|module| module.outputs).sum()
    }

    pub fn parameters(&self) -> u64 {
        (self.outputs() as u64).saturating_mul(self.inputs as u64)
    }
}

impl Rotary {
    /// Fills one head's length with the cosines, then the sines, of a position.
    pub fn angles(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
            let angle = (position as f32 * frequency).sin_cos();
            *sine = angle.0;
            *cosine = angle.1;
        }
    }
}
