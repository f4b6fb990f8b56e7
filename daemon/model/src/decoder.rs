//! A decoder as data: what a family makes of `config.json`, and what every back end loads and runs.
//!
//! Layers name their weights by an index into the decoder's lists. A back end keeps lists in the same order.

use std::ops::Range;

use kvlodge_kernels::KvDtype;
pub(crate) use kvlodge_kernels::{Activation, Heads, Projected};

use crate::recurrence::Recurrence;

#[derive(Clone, Debug)]
pub(crate) struct Decoder {
    pub vocabulary: usize,
    pub max_context: usize,
    pub hidden: usize,
    /// Of every gate. It is one of:
    /// - `Silu`: `silu(gate) * up`
    /// - `Gelu`: `gelu(gate) * up`, in the approximation by `tanh`
    /// - `Clamped { alpha, limit }`: `g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)`, `g = min(gate, limit)`
    /// - `SquaredRelu`: `max(gate, 0) * up`, where one product gives the values that are both
    pub activation: Activation,
    pub embedding: Linear,
    /// What the first layer's input is multiplied by.
    pub embedding_scale: f32,
    pub layer_inputs: Option<LayerInputs>,
    pub layers: Vec<Layer>,
    pub final_norm: NormId,
    pub head: Linear,
    /// Whether the configuration says that the embedding is also the head.
    pub is_tied: bool,
    pub logit_scale: f32,
    /// After its scale, a logit becomes `cap * tanh(logit / cap)`.
    pub logit_cap: Option<f32>,
    /// Parts of tensors' names, each with what some checkpoints have in its place.
    pub aliases: &'static [(&'static str, &'static str)],

    /// One for each shape of heads. A block has the same slots in all, and is exported pool after pool.
    pub pools: Vec<Pool>,
    pub norms: Vec<Norm>,
    pub vectors: Vec<Vector>,
    pub rotaries: Vec<Rotary>,
    /// Those that every row goes through, but for the head. An adapter may change any of them.
    pub linears: Vec<Linear>,
    pub experts: Vec<Experts>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct PoolId(pub usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct NormId(pub usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct VectorId(pub usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct RotaryId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LinearId(pub usize);

#[derive(Clone, Copy, Debug)]
pub(crate) struct ExpertsId(pub usize);

/// The keys and values of the layers that have one shape of heads.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pool {
    pub heads: Heads,
    /// Those that write to it.
    pub layers: usize,
}

/// Each of its parts reads the residual, and adds its result to the residual.
#[derive(Clone, Debug)]
pub(crate) struct Layer {
    pub mixer_norms: Norms,
    pub mixer: Mixer,
    pub feed_forward_norms: Norms,
    pub feed_forward: FeedForward,
    pub input_gate: Option<InputGate>,
    /// What a part's result is multiplied by before it is added, unless a norm comes after the part.
    pub residual_scale: f32,
    /// One value, which multiplies the whole residual at the end of the layer.
    pub output_scale: Option<VectorId>,
}

/// Of a part's input and of its result.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Norms {
    pub before: NormId,
    pub after: Option<NormId>,
}

/// The part of a layer through which a position learns of earlier ones.
#[derive(Clone, Debug)]
pub(crate) enum Mixer {
    Attention(Attention),
    Recurrent(Recurrence),
    /// The layer has only its feed-forward part.
    None,
}

#[derive(Clone, Debug)]
pub(crate) struct Attention {
    pub qkv: LinearId,
    /// Which heads `qkv` gives.
    pub projected: Projected,
    /// It gives the shape of the heads.
    pub pool: PoolId,
    /// Which of the pool's layers is attended to.
    pub pool_layer: usize,
    /// For each query head, before it is rotated.
    pub query_norm: Option<NormId>,
    /// For each key head, before it is rotated.
    pub key_norm: Option<NormId>,
    pub value_norm: Option<NormId>,
    pub rotary: RotaryId,
    /// What the product of a query and a key is divided by.
    pub score_divisor: f64,
    /// How many positions a token attends to, its own included.
    pub window: usize,
    /// For each query head, one more score in its softmax, whose value is zero. It is not divided by anything.
    pub sinks: Option<VectorId>,
    /// Whether `qkv` ends with a gate for each value of the result, which is multiplied by its sigmoid.
    pub is_gated: bool,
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
    /// Every row also goes through `shared`, whose result is multiplied by the sigmoid of `gate`'s one output.
    GatedShared {
        routed: ExpertsId,
        shared: Mlp,
        gate: LinearId,
    },
    /// The sum of an MLP and experts, each under a norm of its own. The router and the experts also normalise the
    /// residual in their own ways.
    NormalizedSum {
        dense: Mlp,
        after_dense: NormId,
        router_norm: NormId,
        routed: ExpertsId,
        routed_norms: [NormId; 2],
    },
    /// The layer has only its mixer.
    None,
}

/// `down(activation(gate(x), up(x)))`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mlp {
    pub gate_up: LinearId,
    pub down: LinearId,
}

/// Each layer has an input of its own for each row, of `width` values: its part of
/// `(norm(projection(x) / sqrt(hidden)) + table[token] * sqrt(width)) / sqrt(2)`, where `x` is the first layer's input.
#[derive(Clone, Debug)]
pub(crate) struct LayerInputs {
    pub width: usize,
    /// A row for each token, with all layers' parts side by side.
    pub table: Linear,
    pub projection: LinearId,
    /// For each layer's part alone.
    pub norm: NormId,
}

/// `norm(down(activation(gate(residual), the layer's input)))`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct InputGate {
    pub gate: LinearId,
    pub down: LinearId,
    pub norm: NormId,
}

/// MLPs, of which each row goes through a few.
#[derive(Clone, Debug)]
pub(crate) struct Experts {
    pub count: usize,
    pub router: Linear,
    pub rule: Rule,
    /// These two have the shape of one expert. `layout` says what their modules' names mean.
    pub gate_up: Linear,
    pub down: Linear,
    pub layout: ExpertsLayout,
}

/// How a row's logits from the router become its experts and their weights:
///
/// 1. Each expert gets a score.
/// 2. The `top_k` with the greatest `score + selection_bias` are chosen. Of equal ones, the first expert wins.
/// 3. Each one's weight is its score, divided by the sum of the chosen scores if `is_normalized`.
/// 4. That is multiplied by `scale`, and by the expert's own of `expert_scales`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Rule {
    pub scores: Scores,
    pub top_k: usize,
    /// Only with [`Scores::Sigmoid`].
    pub selection_bias: Option<VectorId>,
    pub is_normalized: bool,
    pub scale: f32,
    pub expert_scales: Option<VectorId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scores {
    /// Over all experts.
    Softmax,
    Sigmoid,
}

/// How a checkpoint stores experts. Only the search for tensors reads this.
#[derive(Clone, Debug)]
pub(crate) enum ExpertsLayout {
    /// `MODULE.weight` holds all experts, along a first dimension.
    Stacked,
    /// Each expert has `PARENT.INDEX.MODULE.weight`. Or `PARENT.gate_up_proj` and `PARENT.down_proj` hold all, with
    /// `up_proj` for the first if it has no gate.
    Listed { parent: String },
    /// `MODULE` holds all experts' matrices, transposed unless they are in MXFP4, and `MODULE_bias` their biases.
    /// Gates and ups alternate.
    Interleaved,
}

/// An RMS norm. A back end is given its gain ready to use.
#[derive(Clone, Debug)]
pub(crate) struct Norm {
    /// The gain is `offset + scale * tensor`, or `offset` if there is no tensor.
    pub tensor: Option<String>,
    pub offset: f32,
    pub scale: f32,
    pub width: usize,
    pub epsilon: f32,
}

/// A tensor of one dimension, which a back end loads as it does a gain.
#[derive(Clone, Debug)]
pub(crate) struct Vector {
    pub tensor: String,
    pub len: usize,
    /// A convolution's weights have the shape `[len, 1, taps]`, and are loaded as `len` values for each tap in turn.
    pub taps: Option<usize>,
}

/// One product: the modules that take the same input, one below the other.
#[derive(Clone, Debug)]
pub(crate) struct Linear {
    pub modules: Vec<Module>,
    pub inputs: usize,
    pub has_bias: bool,
    /// Whether the first half of the outputs gates the second.
    pub is_gated: bool,
    /// All of the modules' outputs, in the order in which the product gives them. If empty, that is their own.
    pub order: Vec<Columns>,
}

/// `count` stretches of `width` outputs, each `stride` after the one before.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Columns {
    first: usize,
    width: usize,
    count: usize,
    stride: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct Module {
    /// The name in transformers, without `.weight`.
    pub name: String,
    pub outputs: usize,
}

/// With `n` frequencies, a head's values `i` and `n + i` turn as a pair. Those from `2n` on stay as they are.
#[derive(Clone, Debug)]
pub(crate) struct Rotary {
    /// Radians a position.
    pub frequencies: Vec<f32>,
    /// What the cosines and the sines are multiplied by.
    pub amplitude: f32,
    pub query_growth: Option<QueryGrowth>,
    /// Only [`crate::Config::for_context`] reads this.
    pub short: Option<ShortContext>,
}

/// LongRoPE's frequencies for a context of at most `tokens`.
#[derive(Clone, Debug)]
pub(crate) struct ShortContext {
    pub tokens: usize,
    pub frequencies: Vec<f32>,
}

/// All of a query is multiplied by `1 + rate * ln(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct QueryGrowth {
    pub rate: f32,
    pub period: usize,
}

impl Decoder {
    pub fn kv_bytes_per_token(&self, dtype: KvDtype) -> usize {
        self.pools.iter().map(|pool| pool.bytes_per_token(dtype)).sum()
    }

    /// The values in all matrices, with a tied head counted once.
    pub fn parameters(&self) -> u64 {
        let of_experts = |experts: &Experts| {
            experts.router.parameters()
                + experts.count as u64 * (experts.gate_up.parameters() + experts.down.parameters())
        };
        let tables = self.embedding.parameters() + if self.is_tied { 0 } else { self.head.parameters() };
        let linears = self.linears.iter().chain(self.layer_inputs.as_ref().map(|inputs| &inputs.table));
        linears.map(Linear::parameters).chain(self.experts.iter().map(of_experts)).fold(tables, u64::saturating_add)
    }

    /// The widest middle of an MLP or an input gate that every row goes through, or 0.
    pub fn widest_mlp(&self) -> usize {
        let mlps = self.layers.iter().filter_map(|layer| layer.feed_forward.mlp());
        mlps.map(|mlp| self.linears[mlp.down.0].inputs).fold(self.layer_input_width(), usize::max)
    }

    /// The most outputs of a mixer's first product.
    pub fn widest_mixer_input(&self) -> usize {
        // Values that are the keys again need room too.
        let of_attention =
            |attention: &Attention| self.heads(attention).width().max(self.linears[attention.qkv.0].outputs());
        let of_recurrences = self.recurrences().map(|recurrence| self.linears[recurrence.input.0].outputs());
        self.attentions().map(of_attention).chain(of_recurrences).max().unwrap_or(0)
    }

    /// The most inputs of a mixer's last product.
    pub fn widest_mixer_result(&self) -> usize {
        let of_attentions = self.attentions().map(|attention| self.linears[attention.output.0].inputs);
        of_attentions.chain(self.recurrences().map(Recurrence::width)).max().unwrap_or(0)
    }

    /// Of one sequence's recurrent state.
    pub fn state_bytes(&self) -> usize {
        self.recurrences().last().map_or(0, |recurrence| recurrence.state().end) * size_of::<f32>()
    }

    /// The widest middle of an expert, or 0.
    pub fn widest_expert(&self) -> usize {
        self.experts.iter().map(|experts| experts.down.inputs).max().unwrap_or(0)
    }

    /// Of one layer's input, or 0.
    pub fn layer_input_width(&self) -> usize {
        self.layer_inputs.as_ref().map_or(0, |inputs| inputs.width)
    }

    /// A tensor's name, or the alias of it that `exists`.
    pub fn stored_name(&self, name: &str, exists: impl Fn(&str) -> bool) -> String {
        let mut aliases = self.aliases.iter().map(|(part, alias)| name.replacen(part, alias, 1));
        let alias = if exists(name) { None } else { aliases.find(|alias| exists(alias)) };
        alias.unwrap_or_else(|| name.to_owned())
    }

    /// Of the layers that have one.
    pub fn attentions(&self) -> impl Iterator<Item = &Attention> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Recurrent(_) | Mixer::None => None,
        })
    }

    /// Of the layers that have one.
    pub fn recurrences(&self) -> impl Iterator<Item = &Recurrence> {
        self.layers.iter().filter_map(|layer| match &layer.mixer {
            Mixer::Recurrent(recurrence) => Some(recurrence),
            Mixer::Attention(_) | Mixer::None => None,
        })
    }

    pub fn heads(&self, attention: &Attention) -> Heads {
        self.pools[attention.pool.0].heads
    }
}

impl Pool {
    pub fn bytes_per_token(&self, dtype: KvDtype) -> usize {
        self.layers * self.heads.kv * dtype.slot_bytes(self.heads.size)
    }
}

impl FeedForward {
    /// The one that every row goes through.
    fn mlp(&self) -> Option<Mlp> {
        match *self {
            Self::Dense(mlp) | Self::GatedShared { shared: mlp, .. } | Self::NormalizedSum { dense: mlp, .. } => {
                Some(mlp)
            }
            Self::Experts { shared, .. } => shared,
            Self::None => None,
        }
    }
}

impl Rule {
    /// The softmax of the `top_k` greatest logits.
    pub fn softmax(top_k: usize) -> Self {
        Self {
            scores: Scores::Softmax,
            top_k,
            selection_bias: None,
            is_normalized: true,
            scale: 1.0,
            expert_scales: None,
        }
    }
}

impl Linear {
    /// Takes each module's name and outputs.
    pub fn new(inputs: usize, modules: impl IntoIterator<Item = (String, usize)>) -> Self {
        let modules = modules.into_iter().map(|(name, outputs)| Module { name, outputs }).collect();
        Self { modules, inputs, has_bias: false, is_gated: false, order: Vec::new() }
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

    /// Where the product gives one of its modules' outputs.
    pub fn column(&self, output: usize) -> usize {
        let mut before = 0;
        for columns in &self.order {
            if let Some(index) = columns.index_of(output) {
                return before + index;
            }
            before += columns.count * columns.width;
        }
        output
    }

    /// The modules' output that each column is, unless they keep their own order.
    pub fn reordered_outputs(&self) -> Option<Vec<u32>> {
        let outputs = self.order.iter().flat_map(|columns| columns.outputs());
        (!self.order.is_empty()).then(|| outputs.map(|output| output as u32).collect())
    }
}

impl Columns {
    pub fn once(outputs: Range<usize>) -> Self {
        Self { first: outputs.start, width: outputs.len(), count: 1, stride: outputs.len() }
    }

    /// Parts of these widths that take turns from `first` on, `count` times.
    pub fn interleaved<const N: usize>(first: usize, count: usize, widths: [usize; N]) -> [Self; N] {
        let stride = widths.iter().sum();
        std::array::from_fn(|part| {
            let before: usize = widths[..part].iter().sum();
            Self { first: first + before, width: widths[part], count, stride }
        })
    }

    fn outputs(self) -> impl Iterator<Item = usize> {
        (0..self.count).flat_map(move |stretch| (self.first + stretch * self.stride..).take(self.width))
    }

    /// In [`Self::outputs`].
    fn index_of(self, output: usize) -> Option<usize> {
        let distance = output.checked_sub(self.first)?;
        let (stretch, within) = (distance / self.stride, distance % self.stride);
        (stretch < self.count && within < self.width).then_some(stretch * self.width + within)
    }
}

impl Norm {
    pub fn new(tensor: Option<String>, width: usize, epsilon: f32) -> Self {
        Self { offset: if tensor.is_some() { 0.0 } else { 1.0 }, tensor, scale: 1.0, width, epsilon }
    }
}

impl Rotary {
    pub fn new(frequencies: Vec<f32>) -> Self {
        Self { frequencies, amplitude: 1.0, query_growth: None, short: None }
    }

    /// How many of a head's values turn.
    pub fn width(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// Fills [`Self::width`] values with the cosines, then the sines, of a position, times the amplitude.
    pub fn angles(&self, position: usize, out: &mut [f32]) {
        let (cosines, sines) = out.split_at_mut(self.frequencies.len());
        for ((frequency, cosine), sine) in self.frequencies.iter().zip(cosines).zip(sines) {
            let angle = (position as f32 * frequency).sin_cos();
            *sine = angle.0 * self.amplitude;
            *cosine = angle.1 * self.amplitude;
        }
    }

    /// What a query at this position is multiplied by.
    pub fn query_scale(&self, position: usize) -> f32 {
        self.query_growth.map_or(1.0, |growth| 1.0 + growth.rate * ((position / growth.period) as f32).ln_1p())
    }
}
