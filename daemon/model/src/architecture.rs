//! The one decoder that all families share, as `config.json` describes it.

use serde_json::json;

use crate::error::Result;
use crate::rotary::Rotary;
use crate::settings::Settings;

const MODEL_TYPES: [&str; 5] = ["llama", "mistral", "qwen2", "qwen3", "idefics3"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Projection {
    Query,
    Key,
    Value,
    Output,
    Gate,
    Up,
    Down,
}

impl Projection {
    pub const ALL: [Self; 7] = [Self::Query, Self::Key, Self::Value, Self::Output, Self::Gate, Self::Up, Self::Down];

    fn module(self) -> &'static str {
        match self {
            Self::Query => "self_attn.q_proj",
            Self::Key => "self_attn.k_proj",
            Self::Value => "self_attn.v_proj",
            Self::Output => "self_attn.o_proj",
            Self::Gate => "mlp.gate_proj",
            Self::Up => "mlp.up_proj",
            Self::Down => "mlp.down_proj",
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Architecture {
    /// What the names of the decoder's tensors start with.
    pub prefix: &'static str,
    pub vocabulary: usize,
    pub max_context: usize,
    pub hidden: usize,
    pub intermediate: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_size: usize,
    /// For each layer, how many positions a token attends to, its own included.
    pub windows: Vec<usize>,
    pub epsilon: f32,
    pub rotary: Rotary,
    pub biased: Vec<Projection>,
    /// Whether each query and key head is normalised before it is rotated.
    pub head_norms: bool,
    pub tied: bool,
}

impl Architecture {
    pub fn parse(root: &Settings) -> Result<Self> {
        let model_type = model_type(root, &MODEL_TYPES)?;
        root.allow_only("quantization_config", &[])?;
        let classes: Vec<String> = root.get("architectures")?.unwrap_or_default();
        let generates = |class: &String| class.ends_with("ForCausalLM") || class.ends_with("ForConditionalGeneration");
        if !classes.is_empty() && !classes.iter().any(generates) {
            return Err(root.error("architectures", &format!("is {classes:?}, which does not generate text")));
        }
        let tied = root.flag("tie_word_embeddings")?;
        if model_type != "idefics3" {
            return Self::decoder(root, &model_type, "model", tied);
        }
        let text = root.section("text_config")?.ok_or_else(|| root.error("text_config", "is missing"))?;
        text.allow_only("model_type", &[json!("llama")])?;
        Self::decoder(&text, "llama", "model.text_model", tied)
    }

    /// A key that is left out has the default of that family in transformers.
    fn decoder(settings: &Settings, family: &str, prefix: &'static str, tied: bool) -> Result<Self> {
        settings.allow_only("hidden_act", &[json!("silu"), json!("swish")])?;
        let hidden = settings.count("hidden_size", None)?;
        let heads = settings.count("num_attention_heads", Some(32))?;
        let kv_heads = settings.count("num_key_value_heads", Some(if family == "mistral" { 8 } else { heads }))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(settings.error("num_key_value_heads", "must divide `num_attention_heads`"));
        }
        let head_size = settings.count("head_dim", Some(if family == "qwen3" { 128 } else { hidden / heads }))?;
        if !head_size.is_multiple_of(2) {
            return Err(settings.error("head_dim", "must be even"));
        }
        let mut biased = Vec::new();
        if family == "qwen2" {
            biased.extend([Projection::Query, Projection::Key, Projection::Value]);
        } else if family != "mistral" && settings.flag("attention_bias")? {
            biased.extend([Projection::Query, Projection::Key, Projection::Value, Projection::Output]);
        }
        if family == "llama" && settings.flag("mlp_bias")? {
            biased.extend([Projection::Gate, Projection::Up, Projection::Down]);
        }
        let usual_context = match family {
            "llama" => 2048,
            "mistral" => 131_072,
            _ => 32_768,
        };
        Ok(Self {
            prefix,
            vocabulary: settings.count("vocab_size", None)?,
            max_context: settings.count("max_position_embeddings", Some(usual_context))?,
            hidden,
            intermediate: settings.count("intermediate_size", None)?,
            heads,
            kv_heads,
            head_size,
            windows: windows(settings, family)?,
            epsilon: settings.positive("rms_norm_eps", Some(1e-6))?,
            rotary: Rotary::parse(settings, head_size)?,
            biased,
            head_norms: family == "qwen3",
            tied,
        })
    }

    pub fn layers(&self) -> usize {
        self.windows.len()
    }

    pub fn kv_bytes_per_token(&self) -> usize {
        self.layers() * 2 * self.kv_heads * self.head_size * size_of::<half::bf16>()
    }

    /// A projection's outputs and inputs.
    pub fn shape(&self, projection: Projection) -> [usize; 2] {
        match projection {
            Projection::Query => [self.heads * self.head_size, self.hidden],
            Projection::Key | Projection::Value => [self.kv_heads * self.head_size, self.hidden],
            Projection::Output => [self.hidden, self.heads * self.head_size],
            Projection::Gate | Projection::Up => [self.intermediate, self.hidden],
            Projection::Down => [self.hidden, self.intermediate],
        }
    }

    /// A projection's name in transformers.
    pub fn module(&self, layer: usize, projection: Projection) -> String {
        format!("{}.layers.{layer}.{}", self.prefix, projection.module())
    }
}

fn model_type(settings: &Settings, supported: &[&str]) -> Result<String> {
    let name: String = settings.require("model_type")?;
    if supported.contains(&name.as_str()) {
        return Ok(name);
    }
    let problem = format!("is {name:?}, an architecture that is not supported (these are: {})", supported.join(", "));
    Err(settings.error("model_type", &problem))
}

fn windows(settings: &Settings, family: &str) -> Result<Vec<usize>> {
    let layers = settings.count("num_hidden_layers", None)?;
    let slides = family == "mistral" || family != "llama" && settings.flag("use_sliding_window")?;
    // Here null differs from absent: it turns the window off.
    if !slides || settings.values.get("sliding_window").is_some_and(|window| window.is_null()) {
        return Ok(vec![usize::MAX; layers]);
    }
    let window = settings.count("sliding_window", Some(4096))?;
    if family == "mistral" {
        settings.allow_only("layer_types", &[json!(vec!["sliding_attention"; layers])])?;
        return Ok(vec![window; layers]);
    }
    let Some(kinds) = settings.get::<Vec<String>>("layer_types")? else {
        let full_layers = settings.get("max_window_layers")?.unwrap_or(28);
        return Ok((0..layers).map(|layer| if layer < full_layers { usize::MAX } else { window }).collect());
    };
    if kinds.len() != layers {
        return Err(settings.error("layer_types", "must have one entry for each layer"));
    }
    let window_of = |kind: &String| match kind.as_str() {
        "full_attention" => Ok(usize::MAX),
        "sliding_attention" => Ok(window),
        _ => Err(settings.error("layer_types", &format!("has {kind:?}, which is not supported"))),
    };
    kinds.iter().map(window_of).collect()
}
