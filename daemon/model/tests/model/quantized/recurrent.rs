//! Products whose outputs are reordered or have no gate, from checkpoints that quantize only some of their modules.

use kvlodge_model::{Kernels, Options};
use serde_json::json;

use super::{Quantized, Recipe, Tensor};
use crate::common::{distance, kernel_sets, load, log_probabilities, options, whole, with_states};
use crate::generated::REFERENCES;

const BLOCK: usize = 32;
const MODULES: [&str; 6] = ["in_proj", "in_proj_qkvz", "out_proj", "q_proj", "up_proj", "v_proj"];

/// With every row through all experts, so that no choice can tip.
fn in_fp8(family: &str) -> Quantized {
    let scheme = json!({"quant_method": "fp8", "weight_block_size": [BLOCK, BLOCK]});
    let case = REFERENCES.models[family].with(json!({"quantization_config": scheme, "num_experts_per_tok": 5}));
    let mut tensors = std::collections::BTreeMap::new();
    for (name, shape) in case.tensors {
        if !MODULES.iter().any(|module| name.ends_with(&format!(".{module}.weight"))) {
            tensors.insert(name, Tensor { dtype: "F32".into(), shape, recipe: Recipe::Floats });
            continue;
        }
        // Powers of two, which leave the reference's weights exact.
        let recipe = Recipe::Values(vec![1.0 / 1024.0, 1.0 / 2048.0]);
        let blocks = shape.iter().map(|size| size.div_ceil(BLOCK)).collect();
        tensors.insert(format!("{name}_scale_inv"), Tensor { dtype: "F32".into(), shape: blocks, recipe });
        tensors.insert(name, Tensor { dtype: "F8_E4M3".into(), shape, recipe: Recipe::Codes });
    }
    Quantized { config: case.config, tensors, expected: Vec::new(), bf16_error: case.bf16_error }
}

#[test]
fn recurrent_families_in_fp8_agree_with_the_reference() {
    for family in ["qwen3_next", "nemotron_h"] {
        let folder = in_fp8(family).write();
        let answer = |options: Options| {
            let mut model = load(folder.path(), &options).unwrap();
            let run = with_states(&model, whole(&REFERENCES.tokens[..20]));
            log_probabilities(&mut model, run).concat()
        };
        let expected = answer(options(Kernels::Portable));
        for kernels in kernel_sets() {
            let error = distance(&answer(options(kernels)), &expected);
            assert!(error < 0.015, "{family} is off by {error} on {kernels}");
        }
    }
}
