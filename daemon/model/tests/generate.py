"""Writes model/references.json: what transformers and PEFT compute on small models with seeded weights.

Run it with torch, transformers and peft installed. The Rust tests make the same weights from the tensors' names.
"""

import copy
import json
import math
import re
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from generate_families import FAMILIES, FAMILY_ADAPTERS, FULL_SIZE, SHORT_CONTEXT, SMALL
from safetensors.torch import load_file, save_file

MIXER, MASK = 0x9E3779B97F4A7C15, 2**64 - 1
VOCABULARY = SMALL["vocab_size"]
TOKENS = [position * position * 31 % VOCABULARY for position in range(90)]
POSITIONS = [0, 1, 17, 39, 40, 41, 63, 64, 65, 88]
IMAGE_START, IMAGE_ROWS = 30, 20
GAINS = ["norm", "layer_scalar", "router.scale", "per_expert_scale"]
ROUTER_SEEDS = 1500

STRETCH = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LLAMA = {**SMALL, "model_type": "llama"}
VISION = {
    "hidden_size": 4,
    "intermediate_size": 4,
    "num_hidden_layers": 0,
    "num_attention_heads": 1,
    "image_size": 32,
}
GRANITE = {
    **SMALL,
    "embedding_multiplier": 3,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "logits_scaling": 1.5,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 40}
HYBRID = {
    **GRANITE,
    "model_type": "granitemoehybrid",
    "layer_types": ["attention", "attention"],
    "shared_intermediate_size": 56,
    "mamba_n_heads": 4,
}
MODELS = {
    "llama": LLAMA,
    "llama3": {
        **LLAMA,
        "rope_theta": 500.0,
        "rope_scaling": STRETCH,
        "tie_word_embeddings": True,
        "head_dim": 40,
    },
    "llama3-newer-spelling": {
        **LLAMA,
        "rope_parameters": {**STRETCH, "rope_theta": 500.0},
        "rms_norm_eps": 0.01,
    },
    "llama-biased": {
        **LLAMA,
        "attention_bias": True,
        "mlp_bias": True,
        "rope_scaling": {"type": "linear", "factor": 2},
    },
    "mistral": {
        **SMALL,
        "model_type": "mistral",
        "sliding_window": 20,
        "num_key_value_heads": 1,
    },
    "mistral-without-window": {
        **SMALL,
        "model_type": "mistral",
        "sliding_window": None,
    },
    "qwen2": {
        **SMALL,
        "model_type": "qwen2",
        "sliding_window": 20,
        "tie_word_embeddings": True,
    },
    "qwen2-sliding": {
        **SMALL,
        "model_type": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 20,
        "max_window_layers": 1,
    },
    "qwen3": {**SMALL, "model_type": "qwen3", "num_key_value_heads": 4},
    "smolvlm": {
        "model_type": "idefics3",
        "text_config": {**LLAMA, "pad_token_id": 2},
        "vision_config": VISION,
    },
    "granite": {**GRANITE, "model_type": "granite", "attention_bias": True, "mlp_bias": True},
    "granitemoe": {**GRANITE, **EXPERTS, "model_type": "granitemoe", "tie_word_embeddings": True},
    "granitemoehybrid": {**HYBRID, "num_local_experts": 0, "position_embedding_type": "rope"},
    "granitemoehybrid-shared-without-rotation": {**HYBRID, **EXPERTS},
}
ADAPTERS = {
    "plain": {"r": 3, "lora_alpha": 6, "target_modules": "all-linear"},
    "stabilized": {
        "r": 4,
        "lora_alpha": 3,
        "use_rslora": True,
        "target_modules": ["q_proj", "v_proj", "up_proj"],
        "rank_pattern": {"v_proj": 35, "layers.1.mlp.up_proj": 1},
        "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 9},
    },
    "activated": {
        "r": 3,
        "lora_alpha": 6,
        "target_modules": "all-linear",
        "alora_invocation_tokens": TOKENS[40:43],
    },
}
# Of fused modules, under a residual multiplier.
GRANITE_ADAPTER = {"r": 3, "lora_alpha": 6, "target_modules": "all-linear"}


def seeded(name, shape, factors=None):
    seed = 0
    for byte in name.encode():
        seed = (seed ^ byte) * MIXER & MASK
    mixed = ((seed ^ index) * MIXER & MASK for index in range(torch.Size(shape).numel()))
    values = torch.tensor(
        [((value ^ value >> 32) * MIXER & MASK) >> 56 for value in mixed],
        dtype=torch.uint8,
    )
    values = values.view(torch.int8).reshape(shape) / 128
    values = (values * 16).floor() / 32 + 1 if any(gain in name for gain in GAINS) else values / 4
    return values * math.prod(factor for part, factor in (factors or {}).items() if part in name)


def reseed(path, factors=None):
    """Replaces the file's values, and returns its shapes."""
    shapes = {name: list(tensor.shape) for name, tensor in sorted(load_file(path).items())}
    save_file(
        {name: seeded(name, shape, factors) for name, shape in shapes.items()},
        path,
        {"format": "pt"},
    )
    return shapes


def answers(model, run):
    """The log-probabilities to expect, and how far the model strays from its own when it computes in bf16."""

    def of_next_tokens(dtype):
        for parameter in model.eval().parameters():
            parameter.data = parameter.data.to(dtype)
        with torch.no_grad():
            return run(dtype).logits[0].float().log_softmax(-1)[range(len(TOKENS) - 1), TOKENS[1:]]

    exact, rounded = of_next_tokens(torch.float32), of_next_tokens(torch.bfloat16)
    expected = [round(exact[position].item(), 4) for position in POSITIONS]
    return {
        "expected": expected,
        "bf16_error": round((exact - rounded).abs().max().item(), 4),
    }


def model_class(config):
    return transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM


def load_model(folder, changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    settings = transformers.AutoConfig.for_model(**config)
    return model_class(config).from_pretrained(
        folder, config=settings, dtype=torch.float32, attn_implementation="eager"
    )


def margin(router, rows, bias=None):
    """How far a router is from another choice. A row whose answer is checked counts three times."""
    ranks, _, chosen = router(rows) if bias is None else router(rows, bias)
    bias = getattr(router, "e_score_correction_bias", bias)
    if bias is not None:
        ranks = ranks.sigmoid() + bias
    if hasattr(router, "per_expert_scale"):
        ranks = ranks.log()
    best = ranks.topk(chosen.shape[-1] + 1).values
    gaps = best[:, -2] - best[:, -1]
    return min(3 * gaps.min().item(), gaps[POSITIONS].min().item())


def separate_router(model, router, name, factors):
    """Gives a router its best seed. Returns that, and its weights."""
    inputs = []
    with router.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments)):
        model(input_ids=torch.tensor([TOKENS]))
    weight = getattr(router, "proj", router).weight

    def margin_with(seed):
        weight.copy_(seeded(f"{name}{seed}", weight.shape, factors))
        return margin(router, inputs[0].flatten(0, -2), *inputs[1:])

    best = max(range(ROUTER_SEEDS), key=margin_with)
    best_margin = margin_with(best)
    print(f"{model.config.model_type} {name}: margin {best_margin:.3f}")
    return best, weight.clone()


@torch.no_grad()
def separate_choices(model, path, factors):
    """Gives each router the seed with the clearest choices, which rounding then cannot tip. Returns those seeds."""
    tensors, seeds = load_file(path), {}
    names = sorted(name for name in tensors if re.search(r"\.(gate|router|router\.proj)\.weight$", name))
    routers = [module for module in model.modules() if type(module).__name__.endswith("Router")]
    for name, router in zip(names, routers, strict=True):
        seeds[name], tensors[name] = separate_router(model, router, name, factors)
    save_file(tensors, path, {"format": "pt"})
    return seeds


def model_reference(folder, config, factors=None, original_format=True, oracle=None):
    untrained = model_class(config).from_config(transformers.AutoConfig.for_model(**copy.deepcopy(config)))
    untrained.save_pretrained(folder, save_original_format=original_format)
    (folder / "config.json").write_text(json.dumps(config))
    case = {"config": config, "tensors": reseed(folder / "model.safetensors", factors), "image": None}
    model = load_model(folder, copy.deepcopy(oracle or {}))
    if folder.name in FAMILIES:
        case |= {"factors": factors or {}, "seeds": separate_choices(model, folder / "model.safetensors", factors)}
    if config["model_type"] != "idefics3":
        return case | answers(model, lambda _: model(input_ids=torch.tensor([TOKENS])))
    rows = model.get_input_embeddings()(torch.tensor([TOKENS])).detach()
    rows[0, IMAGE_START : IMAGE_START + IMAGE_ROWS] = seeded("image", [IMAGE_ROWS, rows.shape[-1]])
    found = answers(model, lambda dtype: model(inputs_embeds=rows.to(dtype)))
    return case | {"image": [IMAGE_START, IMAGE_ROWS], **found}


def adapter_reference(options, base, folder, load):
    peft.get_peft_model(load(), peft.LoraConfig(task_type="CAUSAL_LM", **options)).save_pretrained(folder)
    shapes = reseed(folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    modules = config["target_modules"]
    config |= {
        "base_model_name_or_path": base.name,
        "target_modules": modules if isinstance(modules, str) else sorted(modules),
    }
    model = peft.PeftModel.from_pretrained(load(), folder)
    return {
        "config": config,
        "tensors": shapes,
        **answers(model, lambda _: model(input_ids=torch.tensor([TOKENS]))),
    }


def plain_adapter(options, base, folder):
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)

    return adapter_reference(options, base, folder, load)


def family_adapter(base, modules, changes):
    options = {"r": 3, "lora_alpha": 3, "target_modules": modules}
    return [changes, adapter_reference(options, base, base / "adapter", lambda: load_model(base, changes))]


def full_size(config):
    """The context, the bytes of a token and the values in the decoder's matrices, counted on a model with no memory."""
    settings = transformers.AutoConfig.for_model(**copy.deepcopy(config))
    with torch.device("meta"):
        model = model_class(config).from_config(settings)
    weights = [*model.get_decoder().named_parameters(), ("lm_head", model.lm_head.weight)]
    others = re.compile(r"bias|conv(1d)?\.weight")
    matrices = {id(weight): weight.numel() for name, weight in weights if weight.ndim > 1 and not others.search(name)}
    keys = 0
    for module in model.get_decoder().modules():
        if hasattr(module, "k_proj"):
            keys += module.k_proj.out_features
        if hasattr(module, "qkv_proj"):
            keys += module.num_key_value_heads * module.head_dim
    return [config, [settings.get_text_config().max_position_embeddings, 4 * keys, sum(matrices.values())]]


def section(cases):
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items()) + "\n}"


def main():
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        cases = {name: {"config": config} for name, config in MODELS.items()} | FAMILIES
        models = {name: model_reference(root / name, **case) for name, case in cases.items()}
        short_context = model_reference(root / "short-context", **SHORT_CONTEXT)
        granite_adapter = plain_adapter(GRANITE_ADAPTER, root / "granitemoehybrid", root / "adapter")
        adapters = {name: plain_adapter(options, root / "llama", root / name) for name, options in ADAPTERS.items()}
        family_adapters = {name: family_adapter(root / name, *each) for name, each in FAMILY_ADAPTERS.items()}
    parts = {
        "made_with": json.dumps(f"transformers {transformers.__version__}, peft {peft.__version__}"),
        "tokens": json.dumps(TOKENS),
        "positions": json.dumps(POSITIONS),
        "models": section(models),
        "adapters": section(adapters),
        "granite_adapter": json.dumps(granite_adapter),
        "family_adapters": section(family_adapters),
        "full_size": section({name: full_size(config) for name, config in FULL_SIZE.items()}),
        "short_context": json.dumps(short_context),
    }
    text = "{\n" + ",\n".join(f'"{key}": {value}' for key, value in parts.items()) + "\n}\n"
    (Path(__file__).parent / "model" / "references.json").write_text(text)


if __name__ == "__main__":
    main()
