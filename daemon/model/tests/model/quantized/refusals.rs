//! Variants that are not implemented, and damaged checkpoints.

use kvlodge_model::{Kernels, Options, Quantization};
use serde_json::json;

use super::{CASES, Quantized, Recipe, Tensor};
use crate::common::{load, options};
use crate::files::assert_names;

const MODULE: &str = "model.layers.0.mlp.down_proj";

#[track_caller]
fn assert_refused(case: &Quantized, words: &[&str]) {
    for kernels in [Kernels::available()[0], Kernels::Portable] {
        assert_names(load(case.write().path(), &options(kernels)), words);
    }
}

#[test]
fn a_variant_that_is_not_implemented_is_refused_by_its_key() {
    for (name, keys, value) in [
        ("awq", "quant_method", json!("modelopt")),
        ("awq", "quant_method", json!(null)),
        ("awq", "bits", json!(8)),
        ("awq", "version", json!("gemv")),
        ("awq", "zero_point", json!(false)),
        ("awq", "backend", json!("llm-awq")),
        ("awq", "group_size", json!(0)),
        ("awq", "group_size", json!(16)),
        ("gptq", "bits", json!(3)),
        ("gptq", "group_size", json!(-2)),
        ("gptq", "checkpoint_format", json!("marlin")),
        ("gptq", "is_marlin_format", json!(true)),
        ("gptq", "pack_dtype", json!("int16")),
        ("gptq", "dynamic", json!({"+:.*mlp.*": {"bits": 8}})),
        ("gptq", "adapter", json!({"name": "lora"})),
        ("fp8-blocks", "fmt", json!("e5m2")),
        ("fp8-blocks", "expert_dtype", json!("fp4")),
        ("fp8-blocks", "weight_block_size", json!([0, 128])),
        ("fp8-blocks", "weight_block_size", json!([128, 48])),
        ("fp8-blocks", "weight_block_size", json!([128])),
        ("ct-int4", "format", json!("nvfp4-pack-quantized")),
        ("ct-int4", "config_groups", json!({})),
        ("ct-int4", "config_groups.group_0", json!(["Linear"])),
        ("ct-int4", "config_groups.group_0.weights.num_bits", json!(8)),
        ("ct-int4", "config_groups.group_0.weights.strategy", json!("tensor_group")),
        ("ct-int4", "config_groups.group_0.weights.type", json!("codebook")),
        ("ct-int4", "sparsity_config.format", json!("sparse-24-bitmask")),
        ("ct-int4", "transform_config", json!({"config_groups": {"u": {"type": "hadamard"}}})),
        ("ct-fp8-tensors", "config_groups.group_0.weights.symmetric", json!(false)),
    ] {
        let key = format!("`quantization_config.{keys}`");
        assert_refused(&Quantized::named(name).with(keys, value), &["config.json", &key]);
    }
}

#[test]
fn transposed_experts_in_fp8_are_refused() {
    let mut case = Quantized::named("mxfp4");
    case.config["quantization_config"] = json!({"quant_method": "fp8", "weight_block_size": [32, 32]});
    case.tensors.retain(|name, _| !name.ends_with("_blocks") && !name.ends_with("_scales"));
    for layer in 0..case.config["num_hidden_layers"].as_u64().unwrap() {
        for (stack, outputs) in [("gate_up_proj", 192), ("down_proj", 96)] {
            let name = format!("model.layers.{layer}.mlp.experts.{stack}");
            let scales = Tensor { dtype: "F32".into(), shape: vec![3, 3, outputs / 32], recipe: Recipe::Scale(0.001) };
            case.tensors.insert(format!("{name}_scale_inv"), scales);
            case.tensors
                .insert(name, Tensor { dtype: "F8_E4M3".into(), shape: vec![3, 96, outputs], recipe: Recipe::Codes });
        }
    }
    assert_refused(&case, &["model.safetensors", "experts.gate_up_proj", "only in MXFP4"]);
}

#[test]
fn int8_is_refused() {
    let options = Options { quantization: Quantization::Int8, ..options(Kernels::Arrays) };
    assert_names(load(Quantized::named("awq").write().path(), &options), &["int8", "quantization_config"]);
}

#[test]
fn values_that_cannot_be_are_named() {
    for (name, tensor, values, cause) in [
        ("awq", "scales", vec![0.5, f32::NAN], "not a finite number"),
        ("gptq", "scales", vec![f32::INFINITY], "not a finite number"),
        ("fp8-blocks", "weight_scale_inv", vec![3e38], "above"),
        ("fp8-blocks", "weight", vec![1.0, 2.0, 255.0], "not a finite number"),
        ("fp8-blocks-of-exponents", "weight_scale_inv", vec![255.0], "not a number"),
        ("ct-mixed", "weight_scale", vec![120.0, 255.0], "not a number"),
        ("gptq-act-order", "g_idx", vec![0.0, 3.0], "the group 3"),
        ("gptq-act-order", "g_idx", vec![-1.0], "the group -1"),
        ("ct-int4-act-order", "weight_g_idx", vec![0.0, 1.0], "32 inputs in each group"),
    ] {
        let (mut case, tensor) = (Quantized::named(name), format!("{MODULE}.{tensor}"));
        case.tensors.get_mut(&tensor).unwrap().recipe = Recipe::Values(values);
        assert_refused(&case, &["model.safetensors", &tensor, cause]);
    }
}

#[test]
fn every_tensor_is_named_when_it_has_another_shape_or_type_or_is_missing() {
    let changes: [fn(&mut Tensor); 3] =
        [|tensor| tensor.shape.insert(0, 7), |tensor| tensor.shape.push(0), |tensor| tensor.dtype = "F8_E5M2".into()];
    let is_read = |name: &&String| !name.ends_with("weight_shape") && !name.ends_with("activation_scale");
    let is_chosen =
        |name: &&String| name.starts_with("model.layers.0.") && (name.contains("down") || name.contains("output"));
    for case in CASES.models.values() {
        for name in case.tensors.keys().filter(is_chosen).filter(is_read) {
            let mut changed = case.clone();
            for change in changes {
                let mut tensor = case.tensors[name].clone();
                change(&mut tensor);
                changed.tensors.insert(name.clone(), tensor);
                assert_refused(&changed, &[name]);
            }
            changed.tensors.remove(name);
            if !name.ends_with("g_idx") {
                assert_refused(&changed, &["missing"]);
            }
        }
    }
}

#[test]
fn tensors_that_the_configuration_does_not_explain_are_named() {
    for name in ["gptq-act-order", "ct-int4-act-order"] {
        let mut case = Quantized::named(name);
        case.tensors.retain(|name, _| !name.ends_with("g_idx"));
        assert_refused(&case, &["g_idx", "missing"]);
    }

    let mut case = Quantized::named("ct-fp8-tensors");
    assert_refused(
        &case
            .clone()
            .with("config_groups", CASES.models["ct-int4"].config["quantization_config"]["config_groups"].clone()),
        &["F8_E4M3", "no group"],
    );
    let scale = case.tensors[&format!("{MODULE}.weight_scale")].clone();
    case.tensors.insert(format!("{MODULE}.pre_quant_scale"), scale);
    assert_refused(&case, &["pre_quant_scale", "not supported"]);
    case.config["quantization_config"] = json!(null);
    assert_refused(&case, &["F8_E4M3", "quantization_config"]);
}
