//! [`Quantization`] in the settings.
//!
//! Daemons of the first release refuse all settings whose `quantization` is neither `none` nor `int8`. So that key has
//! the nearer of those two, and a later choice has a key of its own, which they skip.

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;

use super::Quantization;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Keys {
    quantization: Quantization,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    later_quantization: Option<Quantization>,
}

pub(super) fn serialize<S: Serializer>(&quantization: &Quantization, serializer: S) -> Result<S::Ok, S::Error> {
    let keys = match quantization {
        Quantization::None | Quantization::Int8 => Keys { quantization, later_quantization: None },
        Quantization::Int4 => Keys { quantization: Quantization::Int8, later_quantization: Some(quantization) },
    };
    keys.serialize(serializer)
}

pub(super) fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Quantization, D::Error> {
    Keys::deserialize(deserializer).map(|keys| keys.later_quantization.unwrap_or(keys.quantization))
}

/// Makes a model as JSON say it in one key, as its resource does.
pub(super) fn show_as_stated(model: &mut Value) {
    let later = model.as_object_mut().and_then(|keys| keys.shift_remove("laterQuantization"));
    if let Some(later) = later {
        model["quantization"] = later;
    }
}
