"""Writes model/references.json: what transformers and PEFT compute on small models with seeded weights.

Run it with torch, transformers and peft installed. The Rust tests make the same weights from the tensors' names.
"""

import json
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

MIXER, MASK = 0x9E3779B97F4A7C15, 2**64 - 1
VOCABULARY = 101
TOKENS = [position * position * 31 % VOCABULARY for position in range(90)]
POSITIONS = [0, 1, 17, 39, 40, 41, 63, 64, 65, 88]
IMAGE_START, IMAGE_ROWS = 30, 20

SMALL = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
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


def seeded(name, shape):
    seed = 0
    for byte in name.encode():
        seed = (seed ^ byte) * MIXER & MASK
    mixed = ((seed ^ index) * MIXER & MASK for index in range(torch.Size(shape).numel()))
    values = torch.tensor(
        [((value ^ value >> 32) * MIXER & MASK) >> 56 for value in mixed],
        dtype=torch.uint8,
    )
    values = values.view(torch.int8).reshape(shape) / 128
    return (values * 16).floor() / 32 + 1 if "norm" in name else values / 4


def reseed(path):
    """Replaces the file's values, and returns its shapes."""
    shapes = {name: list(tensor.shape) for name, tensor in sorted(load_file(path).items())}
    save_file(
        {name: seeded(name, shape) for name, shape in shapes.items()},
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


def model_reference(config, folder):
    has_images = "text_config" in config
    kind = transformers.AutoModelForImageTextToText if has_images else transformers.AutoModelForCausalLM
    (folder / "config.json").write_text(json.dumps(config))
    kind.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    shapes = reseed(folder / "model.safetensors")
    model = kind.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    rows = model.get_input_embeddings()(torch.tensor([TOKENS])).detach()
    image = [IMAGE_START, IMAGE_ROWS] if has_images else None
    if image:
        rows[0, IMAGE_START : IMAGE_START + IMAGE_ROWS] = seeded("image", [IMAGE_ROWS, rows.shape[-1]])
    found = answers(model, lambda dtype: model(inputs_embeds=rows.to(dtype)))
    return {"config": config, "tensors": shapes, "image": image, **found}


def adapter_reference(options, base, folder):
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)

    peft.get_peft_model(load(), peft.LoraConfig(task_type="CAUSAL_LM", **options)).save_pretrained(folder)
    shapes = reseed(folder / "adapter_model.safetensors")
    config = json.loads((folder / "adapter_config.json").read_text())
    config |= {
        "base_model_name_or_path": base.name,
        "target_modules": sorted(config["target_modules"]),
    }
    model = peft.PeftModel.from_pretrained(load(), folder)
    return {
        "config": config,
        "tensors": shapes,
        **answers(model, lambda _: model(input_ids=torch.tensor([TOKENS]))),
    }


def section(cases):
    return "{\n" + ",\n".join(f"{json.dumps(name)}: {json.dumps(case)}" for name, case in cases.items()) + "\n}"


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folders = {name: Path(temporary, name) for name in [*MODELS, *ADAPTERS]}
        for folder in folders.values():
            folder.mkdir()
        models = {name: model_reference(config, folders[name]) for name, config in MODELS.items()}
        granite_adapter = adapter_reference(GRANITE_ADAPTER, folders["granitemoehybrid"], Path(temporary, "adapter"))
        adapters = {name: adapter_reference(each, folders["llama"], folders[name]) for name, each in ADAPTERS.items()}
    parts = {
        "made_with": json.dumps(f"transformers {transformers.__version__}, peft {peft.__version__}"),
        "tokens": json.dumps(TOKENS),
        "positions": json.dumps(POSITIONS),
        "models": section(models),
        "adapters": section(adapters),
        "granite_adapter": json.dumps(granite_adapter),
    }
    text = "{\n" + ",\n".join(f'"{key}": {value}' for key, value in parts.items()) + "\n}\n"
    (Path(__file__).parent / "model" / "references.json").write_text(text)


if __name__ == "__main__":
    main()
