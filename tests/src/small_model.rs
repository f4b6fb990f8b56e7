//! A model that costs next to nothing to run, for tests of all that is around the model.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};

use crate::weights::{Sizes, write_tensors};
use crate::{SMOL, merged, model};

/// Writes into `folder` four narrow layers of generated weights, with the tokenizer and the context of [`SMOL`].
pub fn write_small_model(folder: &Path) {
    let sizes = write_settings(folder, json!({}));
    write_weights(folder, &sizes, |_| weights_of(sizes.projections()));
}

/// [`write_small_model`] as Qwen3.5: three layers of Gated DeltaNet, whose state takes four blocks, and one of attention.
pub fn write_small_hybrid_model(folder: &Path) {
    let (key_size, value_size, heads, taps) = (12, 16, 2, 4);
    let settings = json!({
        "model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"], "head_dim": 32,
        "full_attention_interval": 4, "linear_conv_kernel_dim": taps, "linear_num_key_heads": 1,
        "linear_num_value_heads": heads, "linear_key_head_dim": key_size, "linear_value_head_dim": value_size,
    });
    let sizes = write_settings(folder, settings);
    let (hidden, values) = (sizes.hidden, heads * value_size);
    let channels = 2 * key_size + values;
    let [(q_proj, ..), k_proj, v_proj, o_proj, mlp @ ..] = sizes.projections();

    let mut attention = weights_of([(q_proj, 2 * hidden, hidden), k_proj, v_proj, o_proj]);
    attention.extend(["q", "k"].map(|heads| (format!("self_attn.{heads}_norm.weight"), vec![32])));
    let delta_net = [
        ("in_proj_qkv.weight", vec![channels, hidden]),
        ("in_proj_z.weight", vec![values, hidden]),
        ("in_proj_a.weight", vec![heads, hidden]),
        ("in_proj_b.weight", vec![heads, hidden]),
        ("conv1d.weight", vec![channels, 1, taps]),
        ("A_log", vec![heads]),
        ("dt_bias", vec![heads]),
        ("norm.weight", vec![value_size]),
        ("out_proj.weight", vec![hidden, values]),
    ];
    let delta_net = delta_net.map(|(tensor, shape)| (format!("linear_attn.{tensor}"), shape)).to_vec();
    write_weights(folder, &sizes, |layer| {
        [if layer == 3 { &attention[..] } else { &delta_net }, &weights_of(mlp)].concat()
    });
}

/// Names and shapes.
type Tensors = Vec<(String, Vec<usize>)>;

fn weights_of<const N: usize>(modules: [(&str, usize, usize); N]) -> Tensors {
    modules.map(|(module, outputs, inputs)| (format!("{module}.weight"), vec![outputs, inputs])).into()
}

fn write_settings(folder: &Path, changes: Value) -> Sizes {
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
    fs::write(folder.join("config.json"), merged(merged(config, smaller), changes).to_string()).unwrap();
    Sizes::of(folder)
}

/// `of_layer` gives a layer's tensors but for its two norms.
fn write_weights(folder: &Path, sizes: &Sizes, of_layer: impl Fn(usize) -> Tensors) {
    let mut tensors = weights_of([("embed_tokens", sizes.vocabulary, sizes.hidden)]);
    tensors.push(("norm.weight".into(), vec![sizes.hidden]));
    for layer in 0..sizes.layers {
        let norms =
            ["input_layernorm", "post_attention_layernorm"].map(|norm| (format!("{norm}.weight"), vec![sizes.hidden]));
        let own = norms.into_iter().chain(of_layer(layer));
        tensors.extend(own.map(|(tensor, shape)| (format!("layers.{layer}.{tensor}"), shape)));
    }
    let tensors = tensors.into_iter().map(|(tensor, shape)| (format!("model.{tensor}"), shape));
    write_tensors(&folder.join("model.safetensors"), 0, tensors);
}
