//! The keys of rotary position embeddings.

use std::f32::consts::TAU;

use kvlodge_checkpoint::{ConfigJson, Result};
use serde_json::json;

use crate::decoder::Rotary;

/// transformers 4 writes `rope_theta` and `rope_scaling`; transformers 5 joins them in `rope_parameters`.
pub(super) fn parse(model: &ConfigJson, head_size: usize) -> Result<Rotary> {
    let rope = model.section("rope_scaling")?.or(model.section("rope_parameters")?).unwrap_or_default();
    model.allow_only("rope_interleaved", &[json!(false)])?;
    model.allow_only("partial_rotary_factor", &[json!(1)])?;
    rope.allow_only("partial_rotary_factor", &[json!(1)])?;
    rope.allow_only("full_attention", &[])?;
    rope.allow_only("sliding_attention", &[])?;
    let theta = rope.positive("rope_theta", Some(model.positive("rope_theta", Some(10_000.0))?))?;
    let plain = (0..head_size / 2).map(|pair| theta.powf(2.0 * pair as f32 / head_size as f32).recip());

    let key = if rope.values.contains_key("rope_type") { "rope_type" } else { "type" };
    rope.allow_only(key, &[json!("default"), json!("linear"), json!("llama3")])?;
    let frequencies = match rope.get::<String>(key)?.as_deref() {
        Some("linear") => {
            let factor = rope.positive("factor", None)?;
            plain.map(|frequency| frequency / factor).collect()
        }
        Some("llama3") => {
            let factor = rope.positive("factor", None)?;
            let (low, high) = (rope.positive("low_freq_factor", None)?, rope.positive("high_freq_factor", None)?);
            let trained = rope.positive("original_max_position_embeddings", None)?;
            // Waves that fit the trained context many times stay, long ones stretch, and those between blend.
            let stretch = |frequency: f32| {
                let turns = trained * frequency / TAU;
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).clamp(0.0, 1.0) };
                kept * frequency + (1.0 - kept) * frequency / factor
            };
            plain.map(stretch).collect()
        }
        _ => plain.collect(),
    };
    Ok(Rotary { frequencies })
}
