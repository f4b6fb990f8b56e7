//! `quantization_config`.
//!
//! What it says of activations and of keys and values is not read. Those scales only serve to round values that kvlodge
//! does not round, and are no part of the weights.

use std::fmt;

use serde_json::{Map, Value, json};

use crate::{ConfigJson, Result};

const KEY: &str = "quantization_config";
/// The side of a block that spans the matrix.
const WHOLE: usize = usize::MAX;
/// The kernels scale their sums after every so many inputs.
const LEAST_SPAN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// From 0 to 15, less a zero point.
    Int4,
    /// FP4.
    E2m1,
    /// FP8.
    E4m3,
}

/// How a checkpoint is quantized. Its tensors tell which of the modules are.
#[derive(Clone, Debug)]
pub struct Scheme {
    pub(super) method: Method,
    /// A quantized module has one of these.
    pub(super) variants: Vec<Variant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Method {
    Awq,
    CompressedTensors,
    Fp8,
    /// Its first version stores each zero point less one.
    Gptq {
        is_first_version: bool,
    },
    Mxfp4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Variant {
    pub code: Code,
    /// The outputs and the inputs that share a scale.
    pub block: [usize; 2],
    pub has_zeros: bool,
    /// Whether a tensor says which group each input is in.
    pub has_act_order: bool,
}

const MXFP4: Variant = Variant { code: Code::E2m1, block: [1, 32], has_zeros: false, has_act_order: false };

impl Scheme {
    /// Takes all of `config.json`. `None` for a checkpoint that is not quantized.
    pub fn read(model: &ConfigJson) -> Result<Option<Self>> {
        model.allow_only("compression_config", &[])?;
        let nested = model.section_or_empty("text_config")?.section(KEY)?;
        let Some(config) = model.section(KEY)?.or(nested) else { return Ok(None) };
        let scheme = match config.require::<String>("quant_method")?.to_lowercase().as_str() {
            "awq" => awq(&config)?,
            "compressed-tensors" => compressed_tensors(&config)?,
            "fp8" => fp8(&config)?,
            "gptq" => gptq(&config)?,
            "mxfp4" => Self { method: Method::Mxfp4, variants: vec![MXFP4] },
            other => {
                let supported = "awq, compressed-tensors, fp8, gptq, mxfp4";
                let problem = format!("is {other:?}, which is not supported (these are: {supported})");
                return Err(config.error("quant_method", &problem));
            }
        };
        Ok(Some(scheme))
    }
}

fn fp8(config: &ConfigJson) -> Result<Scheme> {
    config.allow_only("fmt", &[json!("e4m3")])?;
    config.allow_only("scale_fmt", &[json!("float"), json!("ue8m0")])?;
    config.allow_only("expert_dtype", &[json!("fp8")])?;
    config.allow_only("activation_scheme", &[json!("dynamic"), json!("static")])?;
    let blocks = match block(config, "weight_block_size")? {
        Some(block) => vec![block],
        // Without the key, vLLM means the first two, and transformers the last.
        None => vec![[WHOLE, WHOLE], [1, WHOLE], [128, 128]],
    };
    let variants =
        blocks.into_iter().map(|block| Variant { code: Code::E4m3, block, has_zeros: false, has_act_order: false });
    Ok(Scheme { method: Method::Fp8, variants: variants.collect() })
}

fn awq(config: &ConfigJson) -> Result<Scheme> {
    config.allow_only("bits", &[json!(4)])?;
    config.allow_only("zero_point", &[json!(true)])?;
    for key in ["version", "format", "checkpoint_format"] {
        config.allow_only(key, &[json!("gemm"), json!("GEMM")])?;
    }
    if config.get::<String>("backend")?.as_deref() == Some("llm-awq") {
        return Err(config.error("backend", "is \"llm-awq\", which is not supported"));
    }
    integers(config, Method::Awq)
}

fn gptq(config: &ConfigJson) -> Result<Scheme> {
    config.require::<u32>("bits")?;
    config.allow_only("bits", &[json!(4)])?;
    config.allow_only("is_marlin_format", &[json!(false)])?;
    for key in ["checkpoint_format", "format"] {
        config.allow_only(key, &[json!("gptq"), json!("gptq_v2")])?;
    }
    let format = config.get::<String>("checkpoint_format")?.or(config.get("format")?);
    let is_first_version = format.as_deref() != Some("gptq_v2");
    integers(config, Method::Gptq { is_first_version })
}

/// The keys that AWQ and GPTQ have in common.
fn integers(config: &ConfigJson, method: Method) -> Result<Scheme> {
    config.allow_only("pack_dtype", &[json!("int32")])?;
    config.allow_only("adapter", &[])?;
    config.allow_only("rotation", &[])?;
    // A pattern that starts so only leaves its modules unquantized.
    let overrides: Map<String, Value> = config.get("dynamic")?.unwrap_or_default();
    if let Some(pattern) = overrides.keys().find(|pattern| !pattern.starts_with("-:")) {
        return Err(config.error("dynamic", &format!("gives {pattern:?} settings of its own, which is not supported")));
    }
    let span = group_size(config, config.get("group_size")?.unwrap_or(128))?;
    let has_act_order = method != Method::Awq && config.flag("desc_act")?;
    Ok(Scheme {
        method,
        variants: vec![Variant { code: Code::Int4, block: [1, span], has_zeros: true, has_act_order }],
    })
}

fn compressed_tensors(config: &ConfigJson) -> Result<Scheme> {
    config.allow_only("transform_config", &[json!({})])?;
    config.allow_only("moe_sparsity_config", &[json!({})])?;
    config.section_or_empty("sparsity_config")?.allow_only("format", &[json!("dense")])?;
    let formats = ["float-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized", "mixed-precision"];
    let formats = formats.map(Value::from);
    config.allow_only("format", &formats)?;

    let groups = config.section_or_empty("config_groups")?;
    let mut variants = Vec::new();
    for name in groups.values.keys() {
        let group = groups.section_or_empty(name)?;
        if let Some(weights) = group.section("weights")? {
            group.allow_only("format", &formats)?;
            variants.push(compressed_tensors_variant(&weights)?);
        }
    }
    if variants.is_empty() {
        return Err(config.error("config_groups", "has no group with `weights`"));
    }
    Ok(Scheme { method: Method::CompressedTensors, variants })
}

fn compressed_tensors_variant(weights: &ConfigJson) -> Result<Variant> {
    weights.allow_only("dynamic", &[json!(false)])?;
    weights.allow_only("type", &[json!("int"), json!("float")])?;
    let is_float = weights.get::<String>("type")?.as_deref() == Some("float");
    let code = match (is_float, weights.get::<u32>("num_bits")?.unwrap_or(8)) {
        (false, 4) => Code::Int4,
        (true, 4) => Code::E2m1,
        (true, 8) => Code::E4m3,
        (_, bits) => {
            let problem = format!("is {bits}; only integers of 4 bits and floats of 4 or 8 are supported");
            return Err(weights.error("num_bits", &problem));
        }
    };
    weights.allow_only("strategy", &["tensor", "channel", "group", "block"].map(Value::from))?;
    let block = match weights.require::<String>("strategy")?.as_str() {
        "tensor" => [WHOLE, WHOLE],
        "channel" => [1, WHOLE],
        "group" => [1, group_size(weights, weights.require("group_size")?)?],
        _ => block(weights, "block_structure")?.ok_or_else(|| weights.error("block_structure", "is missing"))?,
    };
    if code == Code::E2m1 && block != MXFP4.block {
        return Err(weights.error("group_size", "must be 32 for floats of 4 bits"));
    }
    let has_zeros = weights.get("symmetric")? == Some(false);
    if has_zeros && (code != Code::Int4 || block[0] != 1) {
        return Err(weights.error("symmetric", "is false, which is supported only for integers by group or by channel"));
    }
    let has_act_order =
        [json!("group"), json!("dynamic"), json!(true)].contains(&weights.get("actorder")?.unwrap_or_default());
    Ok(Variant { code, block, has_zeros, has_act_order })
}

fn group_size(config: &ConfigJson, size: i64) -> Result<usize> {
    match usize::try_from(size) {
        Ok(size) if is_span(size) => Ok(size),
        _ if size == -1 => Ok(WHOLE),
        _ => Err(config.error("group_size", &format!("is {size}, and must be -1 or a multiple of {LEAST_SPAN}"))),
    }
}

fn block(config: &ConfigJson, key: &str) -> Result<Option<[usize; 2]>> {
    match config.get::<[usize; 2]>(key)? {
        Some(block @ [outputs, inputs]) if outputs == 0 || !is_span(inputs) => {
            Err(config.error(key, &format!("is {block:?}, and must have rows, and a multiple of {LEAST_SPAN} columns")))
        }
        block => Ok(block),
    }
}

fn is_span(inputs: usize) -> bool {
    inputs > 0 && inputs.is_multiple_of(LEAST_SPAN)
}

impl Code {
    pub(crate) fn bits(self) -> usize {
        if self == Self::E4m3 { 8 } else { 4 }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(match self {
            Self::Int4 => "int4",
            Self::E2m1 => "mxfp4",
            Self::E4m3 => "fp8",
        })
    }
}

impl fmt::Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let method = match self.method {
            Method::Fp8 => return f.write_str("fp8"),
            Method::Mxfp4 => return f.write_str("mxfp4"),
            Method::Awq => "awq",
            Method::Gptq { .. } => "gptq",
            Method::CompressedTensors => "compressed-tensors",
        };
        let mut codes: Vec<_> = self.variants.iter().map(|variant| variant.code.to_string()).collect();
        codes.sort();
        codes.dedup();
        write!(f, "{method} ({})", codes.join(", "))
    }
}
