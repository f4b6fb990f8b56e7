//! A model that costs next to nothing to run, for tests of all that is around the model.

use std::fs;
use std::path::Path;

use serde_json::json;

use crate::weights::{Sizes, write_tensors};
use crate::{SMOL, merged, model};

/// Writes into `folder` four narrow layers of generated weights, with the tokenizer and the context of [`SMOL`].
pub fn write_small_model(folder: &Path) {
    let real = model(SMOL);
    fs::create_dir_all(folder).unwrap();
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::write(folder.join(file), fs::read(real.join(file)).unwrap()).unwrap();
    }
    let config = serde_json::from_slice(&fs::read(real.join("config.json")).unwrap()).unwrap();
    let smaller = json!({
        "num_hidden_layers": 4, "hidden_size": 64, "intermediate_size": 1024,
        "num_attention_heads": 2, "num_key_value_heads": 1,
    });
    fs::write(folder.join("config.json"), merged(config, smaller).to_string()).unwrap();

    let sizes = Sizes::of(folder);
    let mut tensors =
        vec![("embed_tokens".to_owned(), vec![sizes.vocabulary, sizes.hidden]), ("norm".into(), vec![sizes.hidden])];
    for layer in 0..sizes.layers {
        let norms = ["input_layernorm", "post_attention_layernorm"].map(|norm| (norm, vec![sizes.hidden]));
        let projections = sizes.projections().map(|(module, outputs, inputs)| (module, vec![outputs, inputs]));
        let modules = norms.into_iter().chain(projections);
        tensors.extend(modules.map(|(module, shape)| (format!("layers.{layer}.{module}"), shape)));
    }
    let tensors = tensors.into_iter().map(|(module, shape)| (format!("model.{module}.weight"), shape));
    write_tensors(&folder.join("model.safetensors"), 0, tensors);
}
