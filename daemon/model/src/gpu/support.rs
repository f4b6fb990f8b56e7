//! What a GPU cannot compute.

use crate::decoder::{Activation, Decoder, Layer, Projected, Scores};
use crate::error::{Error, Result};

pub(super) fn refuse_unsupported(decoder: &Decoder) -> Result<()> {
    let heads = decoder.pools[0].heads;
    let has_more_norms = |layer: &Layer| layer.mixer_norms.after.is_some() || layer.feed_forward_norms.after.is_some();
    let mut rules = decoder.experts.iter().map(|experts| experts.rule);
    let mut rotaries = decoder.rotaries.iter();
    let features = [
        (decoder.activation != Activation::Silu, "an activation other than SiLU"),
        (decoder.layers.iter().any(has_more_norms), "norms of a layer's results"),
        (decoder.layer_inputs.is_some(), "an embedding for each layer"),
        (decoder.logit_cap.is_some(), "a cap on logits"),
        (decoder.pools.len() > 1, "heads of several shapes"),
        (decoder.attentions().any(|attention| attention.projected != Projected::QueriesKeysValues), "shared keys"),
        (decoder.attentions().any(|attention| attention.sinks.is_some()), "attention sinks"),
        (rules.any(|rule| rule.scores != Scores::Softmax || !rule.is_normalized), "this kind of router"),
        (
            rotaries
                .any(|rotary| rotary.width() < heads.size || rotary.amplitude != 1.0 || rotary.query_growth.is_some()),
            "partial or scaled rotation",
        ),
    ];
    match features.into_iter().find(|(is_used, _)| *is_used) {
        Some((_, feature)) => Err(Error::Options(format!("a model with {feature} cannot run on a GPU"))),
        None => Ok(()),
    }
}
