//! The keys of rotary position embeddings.

use std::f32::consts::TAU;

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use crate::decoder::{Rotary, ShortContext};

const PARTIAL: &str = "partial_rotary_factor";
const TRAINED: &str = "original_max_position_embeddings";
const QUERY_GROWTH: &str = "llama_4_scaling_beta";
const KINDS: [&str; 6] = ["default", "linear", "llama3", "longrope", "proportional", "yarn"];

/// The settings of one rotary embedding.
pub(super) struct Rope<'a> {
    model: &'a ConfigJson,
    pub section: ConfigJson,
    kind: String,
}

impl<'a> Rope<'a> {
    /// transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 joins them in `rope_parameters`.
    pub fn of_all_layers(model: &'a ConfigJson) -> Result<Self> {
        let (scaling, parameters) =
            (model.section_or_empty("rope_scaling")?, model.section_or_empty("rope_parameters")?);
        let section = if scaling.values.is_empty() {
            parameters
        } else {
            refuse_lost_parameters(model, &scaling, &parameters)?;
            scaling
        };
        section.allow_only("full_attention", &[])?;
        section.allow_only("sliding_attention", &[])?;
        let theta = model.positive("rope_theta", Some(10_000.0))?;
        Self::new(model, section.with_defaults(json!({"rope_theta": theta})))
    }

    pub fn new(model: &'a ConfigJson, section: ConfigJson) -> Result<Self> {
        model.allow_only("rope_interleaved", &[json!(false)])?;
        let key = if section.values.contains_key("rope_type") { "rope_type" } else { "type" };
        let kind = section.get::<String>(key)?.unwrap_or_else(|| "default".into());
        // Early Phi-3 models have these names for LongRoPE.
        let is_phi = model.get::<String>("model_type")?.as_deref() == Some("phi3");
        if is_phi && (kind == "su" || kind == "yarn") {
            return Ok(Self { model, section, kind: "longrope".into() });
        }
        section.allow_only(key, &KINDS.map(|kind| json!(kind)))?;
        Ok(Self { model, section, kind })
    }

    /// For the families that turn all of a head.
    pub fn refuse_partial(&self) -> Result<()> {
        if self.kind == "proportional" {
            return Ok(());
        }
        self.model.allow_only(PARTIAL, &[json!(1)])?;
        self.section.allow_only(PARTIAL, &[json!(1)])
    }

    /// YaRN is switched on by adding its section to a published file, whose own context is then left too short.
    pub fn stretched_context(&self) -> Result<usize> {
        if self.kind != "yarn" || !self.section.values.contains_key(TRAINED) {
            return Ok(0);
        }
        Ok(((self.trained()? * self.factor()?) as usize).min(1 << 24))
    }

    pub fn rotary(&self, head_size: usize) -> Result<Rotary> {
        self.check_keys()?;
        let (section, pairs) = (&self.section, self.turning_pairs(head_size)?);
        let theta = section.positive("rope_theta", None)?;
        let width = if self.kind == "proportional" { head_size } else { 2 * pairs };
        let plain: Vec<f32> = (0..pairs).map(|pair| theta.powf(2.0 * pair as f32 / width as f32).recip()).collect();
        let slowed = |factor: f32| plain.iter().map(|frequency| frequency / factor).collect::<Vec<_>>();
        match self.kind.as_str() {
            "linear" => Ok(Rotary::new(slowed(section.positive("factor", None)?))),
            "proportional" => {
                let mut frequencies = slowed(section.positive("factor", Some(1.0))?);
                frequencies.resize(head_size / 2, 0.0);
                Ok(Rotary::new(frequencies))
            }
            "llama3" => self.llama3(&plain),
            "yarn" => self.yarn(&plain, theta),
            "longrope" => self.long_rope(&plain),
            _ => Ok(Rotary::new(plain)),
        }
    }

    /// Other servers read keys that transformers does not, so a key that is not known here may change the answers.
    fn check_keys(&self) -> Result<()> {
        let common = ["rope_type", "type", "rope_theta", "factor", "max_position_embeddings", PARTIAL, TRAINED];
        let own: &[&str] = match self.kind.as_str() {
            "llama3" => &["low_freq_factor", "high_freq_factor"],
            "longrope" => &["short_factor", "long_factor", "attention_factor"],
            "yarn" => &[
                "beta_fast",
                "beta_slow",
                "truncate",
                "mscale",
                "mscale_all_dim",
                "attention_factor",
                "attn_factor",
                "extrapolation_factor",
                "apply_yarn_scaling",
                "finetuned",
            ],
            _ => &[],
        };
        let grows_queries = self.model.get::<String>("model_type")?.as_deref() == Some("ministral3");
        for (key, value) in &self.section.values {
            let key = key.as_str();
            if value.is_null() || common.contains(&key) || own.contains(&key) || (grows_queries && key == QUERY_GROWTH)
            {
                continue;
            }
            let unknown = self.section.error(key, &format!("is not supported in `{}` rotary scaling", self.kind));
            // These kinds have no optional settings, and files that carry spare keys beside them are in use.
            if !matches!(self.kind.as_str(), "default" | "linear" | "llama3") {
                return Err(unknown);
            }
            tracing::warn!("{unknown}, and is ignored, as in transformers");
        }
        Ok(())
    }

    fn turning_pairs(&self, head_size: usize) -> Result<usize> {
        let owner = if self.section.get::<f64>(PARTIAL)?.is_some() { &self.section } else { self.model };
        let width = (head_size as f64 * owner.get(PARTIAL)?.unwrap_or(1.0)) as usize;
        let is_whole_pairs = width.is_multiple_of(2) || self.kind == "proportional";
        if !(2..=head_size).contains(&width) || !is_whole_pairs {
            return Err(owner.error(PARTIAL, &format!("gives {width} of a head's {head_size} values, not some pairs")));
        }
        Ok(width / 2)
    }

    /// The context before it was stretched.
    fn trained(&self) -> Result<f32> {
        let owner = if self.model.get::<f32>(TRAINED)?.is_some() { self.model } else { &self.section };
        owner.positive(TRAINED, self.model.get("max_position_embeddings")?)
    }

    fn factor(&self) -> Result<f32> {
        let (context, trained) = (self.model.get::<f32>("max_position_embeddings")?, self.trained()?);
        self.section.positive("factor", context.map(|context| context / trained))
    }

    /// Waves that fit the trained context many times stay, long ones stretch, and those between blend.
    fn llama3(&self, plain: &[f32]) -> Result<Rotary> {
        let (factor, trained) = (self.section.positive("factor", None)?, self.trained()?);
        let low = self.section.positive("low_freq_factor", None)?;
        let high = self.section.positive("high_freq_factor", None)?;
        let stretch = |&frequency: &f32| {
            let turns = trained * frequency / TAU;
            let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).clamp(0.0, 1.0) };
            kept * frequency + (1.0 - kept) * frequency / factor
        };
        Ok(Rotary::new(plain.iter().map(stretch).collect()))
    }

    /// As [`Self::llama3`], but it blends by a pair's index, and sharpens attention.
    fn yarn(&self, plain: &[f32], theta: f32) -> Result<Rotary> {
        let (section, factor, trained) = (&self.section, self.factor()?, self.trained()?);
        section.allow_only("extrapolation_factor", &[json!(1)])?;
        section.allow_only("apply_yarn_scaling", &[json!(true)])?;
        let pairs = plain.len() as f32;
        let pair_that_turns = |times: f32| pairs * (trained / (times * TAU)).ln() / theta.ln();
        let mut low = pair_that_turns(section.positive("beta_fast", Some(32.0))?);
        let mut high = pair_that_turns(section.positive("beta_slow", Some(1.0))?);
        if section.get("truncate")?.unwrap_or(true) {
            low = low.floor();
            high = high.ceil();
        }
        let (low, high) = (low.max(0.0), high.min(2.0 * pairs - 1.0));
        let span = if high == low { 0.001 } else { high - low };
        let stretch = |(pair, &frequency): (usize, &f32)| {
            let stretched = ((pair as f32 - low) / span).clamp(0.0, 1.0);
            stretched * frequency / factor + (1.0 - stretched) * frequency
        };

        let growth = |weight: f32| 1.0 + 0.1 * weight * factor.max(1.0).ln();
        let usual = match (section.get::<f32>("mscale")?, section.get::<f32>("mscale_all_dim")?) {
            (Some(own), Some(all)) if own != 0.0 && all != 0.0 => growth(own) / growth(all),
            _ => growth(1.0),
        };
        // vLLM's `attn_factor` multiplies the usual amplitude, and transformers' `attention_factor` replaces it.
        let multiplier = section.positive("attn_factor", Some(1.0))?;
        if multiplier != 1.0 && section.get::<f32>("attention_factor")?.is_some() {
            return Err(section.error("attn_factor", "cannot be used with `attention_factor`"));
        }
        let amplitude = section.positive("attention_factor", Some(usual * multiplier))?;
        Ok(Rotary { amplitude, ..Rotary::new(plain.iter().enumerate().map(stretch).collect()) })
    }

    /// Each pair has a factor of its own, and another for a context that is no longer than the trained one.
    fn long_rope(&self, plain: &[f32]) -> Result<Rotary> {
        let (section, trained) = (&self.section, self.trained()?);
        let slowed = |key: &str| {
            let factors: Vec<f32> = section.require(key)?;
            if factors.len() != plain.len() || factors.iter().any(|&factor| factor <= 0.0) {
                return Err(section.error(key, &format!("must have {} positive numbers", plain.len())));
            }
            Ok(plain.iter().zip(factors).map(|(frequency, factor)| frequency / factor).collect())
        };
        let usual = (1.0 + self.factor()?.max(1.0).ln() / trained.ln()).sqrt();
        Ok(Rotary {
            amplitude: section.positive("attention_factor", Some(usual))?,
            short: Some(ShortContext { tokens: trained as usize, frequencies: slowed("short_factor")? }),
            ..Rotary::new(slowed("long_factor")?)
        })
    }
}

/// In transformers, `rope_scaling` replaces all of `rope_parameters`, also what is not about scaling.
fn refuse_lost_parameters(model: &ConfigJson, scaling: &ConfigJson, parameters: &ConfigJson) -> Result<()> {
    for (key, default) in [("rope_theta", 10_000.0), (PARTIAL, 1.0), (QUERY_GROWTH, 0.0)] {
        let used: f32 = scaling.get(key)?.or(model.get(key)?).unwrap_or(default);
        if parameters.get::<f32>(key)?.is_some_and(|stated| stated != used) {
            return Err(
                parameters.error(key, "would be lost beside `rope_scaling`: put the scaling in `rope_parameters`")
            );
        }
    }
    Ok(())
}
