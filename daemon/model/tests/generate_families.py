"""Small forms of the published configurations, with all their features on, for generate.py.

Beside `config`, a case may have:
- `factors`, which multiply the tensors whose names hold a key, where the usual values would hide a feature or be
  chaotic;
- `original_format`, false to save the tensors as transformers holds them, not as they are published;
- `oracle`, changes to the configuration that only transformers sees.
"""

SMALL = {
    "vocab_size": 101,
    "hidden_size": 48,
    "intermediate_size": 72,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
BASE = {**SMALL, "head_dim": 16, "pad_token_id": 100, "bos_token_id": 1, "eos_token_id": 2}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
TOWER = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 0, "num_attention_heads": 1}
SLIDING, FULL = "sliding_attention", "full_attention"

QWEN3_MOE = {
    **BASE,
    "model_type": "qwen3_moe",
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
    "norm_topk_prob": True,
}
MIXTRAL = {**BASE, "model_type": "mixtral", "num_local_experts": 5, "intermediate_size": 40}
GLM = {
    **BASE,
    "model_type": "glm4_moe",
    "num_hidden_layers": 3,
    "attention_bias": True,
    "partial_rotary_factor": 0.5,
    "n_routed_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
}
GPT_OSS = {
    **BASE,
    "model_type": "gpt_oss",
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "intermediate_size": 40,
    "sliding_window": 20,
    "swiglu_limit": 1.0,
    "rope_theta": 150000,
    "rope_scaling": {**YARN, "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    "max_position_embeddings": 2048,
}
GEMMA3 = {
    **BASE,
    "model_type": "gemma3_text",
    "num_hidden_layers": 3,
    "sliding_window": 20,
    "sliding_window_pattern": 2,
    "query_pre_attn_scalar": 40,
    "rope_local_base_freq": 100.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
GEMMA3_WITH_TOWER = {"model_type": "gemma3", "text_config": GEMMA3, "vision_config": {**TOWER, "image_size": 256}}
GEMMA4 = {
    **BASE,
    "model_type": "gemma4_text",
    "layer_types": [SLIDING, FULL],
    "sliding_window": 20,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "use_bidirectional_attention": "vision",
}
GEMMA4_SHARED = {
    **GEMMA4,
    "num_hidden_layers": 5,
    "layer_types": [SLIDING, FULL, SLIDING, SLIDING, FULL],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 20,
    "vocab_size_per_layer_input": 101,
}
GEMMA4_EXPERTS = {
    **GEMMA4,
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 24,
}
MINISTRAL3 = {
    **BASE,
    "model_type": "ministral3",
    "max_position_embeddings": 128,
    "rope_parameters": {
        **YARN,
        "original_max_position_embeddings": 32,
        "rope_theta": 1e6,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.5,
    },
}
MISTRAL = {**BASE, "model_type": "mistral", "sliding_window": None}
PIXTRAL = {**TOWER, "model_type": "pixtral", "head_dim": 4, "patch_size": 2}
LONG_FACTORS = [1.0, 2.0, 4.0, 8.0, 16.0, 32.0]
LONG_ROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 3.0], "long_factor": LONG_FACTORS}
PHI3 = {
    **BASE,
    "model_type": "phi3",
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "partial_rotary_factor": 0.75,
    "sliding_window": 50,
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 128,
    "rope_scaling": LONG_ROPE,
}
LINEAR = "linear_attention"
# Heads of 40 values have a whole strip of the CPU's kernels, and a part of one.
DELTA_NET = {
    **BASE,
    "num_hidden_layers": 3,
    "layer_types": [LINEAR, FULL, LINEAR],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 12,
    "linear_value_head_dim": 40,
}
MROPE = {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "rope_type": "default", "rope_theta": 100}
QWEN3_5 = {**DELTA_NET, "model_type": "qwen3_5_text", "rope_parameters": {**MROPE, "partial_rotary_factor": 0.5}}
QWEN3_5_TOWER = {
    "depth": 0,
    "hidden_size": 4,
    "num_heads": 1,
    "out_hidden_size": 4,
    "patch_size": 2,
    "num_position_embeddings": 4,
}
GATED_SHARED = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "shared_expert_intermediate_size": 40,
}
QWEN3_5_MOE = {**QWEN3_5, **GATED_SHARED, "model_type": "qwen3_5_moe_text"}
QWEN3_NEXT = {**DELTA_NET, **GATED_SHARED, "model_type": "qwen3_next", "attention_bias": True, "mlp_only_layers": [1]}
# With slow and fast decays, so that a state matters long after its tokens.
SCAN_FACTORS = {"A_log": 16, "dt_bias": 8, "conv1d.weight": 2}
QWEN_FACTORS = {**SCAN_FACTORS, "layernorm": 0.125, "_norm": 0.125, "model.norm": 0.125}
LFM2 = {**SMALL, "model_type": "lfm2", "num_hidden_layers": 3, "norm_eps": 0.01}
LFM2_MOE = {
    **LFM2,
    "model_type": "lfm2_moe",
    "layer_types": ["conv", FULL, "conv"],
    "num_dense_layers": 1,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 24,
    "routed_scaling_factor": 1.5,
}
GRANITE_H = {
    **SMALL,
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    "position_embedding_type": "nope",
    "embedding_multiplier": 3,
    "attention_multiplier": 0.2,
    "residual_multiplier": 0.7,
    "shared_intermediate_size": 56,
    "num_local_experts": 0,
    "mamba_n_heads": 2,
    "mamba_d_state": 12,
}
NEMOTRON_H = {
    **BASE,
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*-M",
    "num_hidden_layers": 5,
    "layer_norm_epsilon": 0.01,
    "mamba_num_heads": 4,
    "mamba_head_dim": 20,
    "n_groups": 2,
    "ssm_state_size": 12,
    "n_routed_experts": 5,
    "moe_intermediate_size": 24,
    "moe_shared_expert_intermediate_size": 40,
    "routed_scaling_factor": 2.5,
}
MAMBA_FACTORS = {**SCAN_FACTORS, ".D": 2}
# A square doubles every relative error, and at the usual size it would outweigh the other layers.
NEMOTRON_FACTORS = {**MAMBA_FACTORS, "up_proj": 0.5}

FAMILIES = {
    "qwen3-yarn": {"config": {**BASE, "model_type": "qwen3", "rope_scaling": YARN}},
    "qwen3_moe": {"config": QWEN3_MOE},
    "qwen3_moe-with-a-dense-layer": {"config": {**QWEN3_MOE, "mlp_only_layers": [1]}},
    "qwen3_moe-stacked-unnormalized-in-every-other-layer": {
        "config": {**QWEN3_MOE, "norm_topk_prob": False, "decoder_sparse_step": 2},
        "original_format": False,
    },
    "mixtral": {"config": MIXTRAL},
    "mixtral-stacked": {"config": {**MIXTRAL, "sliding_window": 20}, "original_format": False},
    "glm4_moe": {"config": {**GLM, "n_shared_experts": 2}},
    "glm4_moe-with-head-norms": {"config": {**GLM, "use_qk_norm": True, "routed_scaling_factor": 2.5}},
    "gpt_oss": {"config": GPT_OSS, "factors": {"sinks": 8, "k_proj.bias": 4}},
    "gemma3_text": {"config": {**GEMMA3, "final_logit_softcapping": 3.0}, "factors": {"norm": 0.25}},
    "gemma3": {"config": GEMMA3_WITH_TOWER, "factors": {"norm": 0.25}},
    "gemma4": {
        "config": {"model_type": "gemma4", "text_config": GEMMA4_SHARED},
        "factors": {"k_norm": 0.125},
    },
    "gemma4_text-experts": {"config": GEMMA4_EXPERTS, "factors": {"k_norm": 0.125, "router.proj": 8}},
    "gemma4_text-large-heads": {
        "config": {**GEMMA4, "per_layer_config": {"1": {"head_dim": 512, "num_key_value_heads": 1}}},
        "factors": {"k_norm": 0.0625},
    },
    "ministral3": {"config": MINISTRAL3},
    "mistral3": {"config": {"model_type": "mistral3", "text_config": MINISTRAL3, "vision_config": PIXTRAL}},
    "mistral3-untied-with-newer-names": {
        "config": {
            "model_type": "mistral3",
            "text_config": MISTRAL,
            "vision_config": PIXTRAL,
            "tie_word_embeddings": False,
        },
        "original_format": False,
    },
    # transformers would take the short factors for a sequence as short as the tests'.
    "phi3": {"config": PHI3, "oracle": {"rope_scaling": {**LONG_ROPE, "short_factor": LONG_FACTORS}}},
    "qwen3_5": {
        "config": {
            "model_type": "qwen3_5",
            "text_config": {**QWEN3_5, "tie_word_embeddings": True},
            "vision_config": QWEN3_5_TOWER,
            "tie_word_embeddings": True,
        },
        "factors": QWEN_FACTORS,
    },
    "qwen3_5_text-by-interval": {
        "config": {**QWEN3_5, "layer_types": None, "full_attention_interval": 3, "linear_conv_kernel_dim": 2},
        "factors": QWEN_FACTORS,
    },
    "qwen3_5_moe": {
        "config": {"model_type": "qwen3_5_moe", "text_config": QWEN3_5_MOE, "vision_config": QWEN3_5_TOWER},
        "factors": QWEN_FACTORS,
        "original_format": False,
    },
    "qwen3_next": {"config": QWEN3_NEXT, "factors": QWEN_FACTORS},
    "lfm2": {
        "config": {**LFM2, "full_attn_idxs": [1], "block_ff_dim": 100, "block_multiple_of": 24, "conv_bias": True}
    },
    "lfm2_moe": {"config": LFM2_MOE},
    "granitemoehybrid-mamba": {"config": GRANITE_H, "factors": MAMBA_FACTORS},
    "nemotron_h": {"config": NEMOTRON_H, "factors": NEMOTRON_FACTORS},
    "nemotron_h-stacked-biased-with-newer-names": {
        "config": {
            **NEMOTRON_H,
            "layers_block_type": [LINEAR, "mlp", FULL, LINEAR, "moe"],
            "use_bias": True,
            "mlp_bias": True,
            "use_conv_bias": False,
        },
        "factors": NEMOTRON_FACTORS,
        "original_format": False,
    },
}
SHORT_CONTEXT = {"config": PHI3}

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
GLM_MLPS = [f"{mlp}.{part}_proj" for mlp in ["0.mlp", "shared_experts"] for part in ["gate", "up", "down"]]
# An adapter moves a router's logits, so these models go through all their experts: no choice can be close.
ALL_EXPERTS = {"num_experts_per_tok": 5}
# By the model: the adapter's modules, and changes to the model's configuration.
FAMILY_ADAPTERS = {
    "qwen3_moe": (ATTENTION, ALL_EXPERTS),
    "mixtral": (ATTENTION, ALL_EXPERTS),
    "glm4_moe": (ATTENTION + GLM_MLPS, ALL_EXPERTS),
    "gpt_oss": (ATTENTION, ALL_EXPERTS),
    "gemma3": ("all-linear", {}),
    "gemma4": ("all-linear", {}),
    "mistral3": ("all-linear", {}),
    "qwen3_5": ("all-linear", {}),
    "qwen3_next": (ATTENTION + ["in_proj_qkvz", "in_proj_ba", "out_proj", "shared_expert_gate"], ALL_EXPERTS),
    "lfm2": ("all-linear", {}),
    "granitemoehybrid-mamba": (ATTENTION + ["in_proj", "input_linear"], {}),
    "nemotron_h": (ATTENTION + ["in_proj"], ALL_EXPERTS),
    "phi3": ("all-linear", {"max_position_embeddings": 128}),
}


def sizes(vocabulary, hidden, intermediate, layers, queries, kv, context):
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": queries,
        "num_key_value_heads": kv,
        "max_position_embeddings": context,
    }


# The settings of leading models, at their real sizes. Only Phi's factors are stand-ins.
FULL_SIZE = {
    "Qwen3-30B-A3B": {
        **sizes(151936, 2048, 6144, 48, 32, 4, 40960),
        "model_type": "qwen3_moe",
        "head_dim": 128,
        "norm_topk_prob": True,
        "sliding_window": None,
    },
    "Mixtral-8x7B": {**sizes(32000, 4096, 14336, 32, 32, 8, 32768), "model_type": "mixtral", "sliding_window": None},
    "GLM-4.5-Air": {
        **sizes(151552, 4096, 10944, 46, 96, 8, 131072),
        "model_type": "glm4_moe",
        "attention_bias": True,
        "head_dim": 128,
        "n_group": 1,
        "topk_group": 1,
    },
    "gpt-oss-20b": {
        **sizes(201088, 2880, 2880, 24, 64, 8, 131072),
        "model_type": "gpt_oss",
        "num_local_experts": 32,
        "rope_scaling": {**GPT_OSS["rope_scaling"], "original_max_position_embeddings": 4096},
    },
    "gemma-3-27b": {
        "model_type": "gemma3",
        "text_config": {
            **sizes(262208, 5376, 21504, 62, 32, 16, 131072),
            "model_type": "gemma3_text",
            "head_dim": 128,
            "query_pre_attn_scalar": 168,
            "rope_scaling": GEMMA3["rope_scaling"],
            "sliding_window": 1024,
        },
    },
    "gemma-4-E2B": {
        "model_type": "gemma4",
        "text_config": {
            **sizes(262144, 1536, 6144, 35, 8, 1, 131072),
            "model_type": "gemma4_text",
            "layer_types": ([SLIDING] * 4 + [FULL]) * 7,
            "num_kv_shared_layers": 20,
            "use_double_wide_mlp": True,
            "num_global_key_value_heads": None,
        },
    },
    "gemma-4-26B-A4B": {
        "model_type": "gemma4",
        "text_config": {
            **sizes(262144, 2816, 2112, 30, 16, 8, 262144),
            "model_type": "gemma4_text",
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "hidden_size_per_layer_input": 0,
            "use_bidirectional_attention": "vision",
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
        },
    },
    "Ministral-3-3B": {
        "model_type": "mistral3",
        "text_config": {**sizes(131072, 3072, 9216, 26, 32, 8, 262144), "model_type": "ministral3"},
    },
    "Phi-4-mini": {
        **sizes(200064, 3072, 8192, 32, 24, 8, 131072),
        "model_type": "phi3",
        "partial_rotary_factor": 0.75,
        "rope_scaling": {"type": "longrope", "short_factor": [1] * 48, "long_factor": [2] * 48},
        "sliding_window": 262144,
        "tie_word_embeddings": True,
    },
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5",
        "tie_word_embeddings": True,
        "text_config": {
            **sizes(248320, 1024, 3584, 24, 8, 2, 262144),
            "model_type": "qwen3_5_text",
            "attn_output_gate": True,
            "linear_num_value_heads": 16,
            "mamba_ssm_dtype": "float32",
            "rope_parameters": {
                **MROPE,
                "mrope_section": [11, 11, 10],
                "rope_theta": 1e7,
                "partial_rotary_factor": 0.25,
            },
            "tie_word_embeddings": True,
        },
    },
    "LFM2-350M": {
        **sizes(65536, 1024, 6656, 16, 16, 8, 128000),
        "model_type": "lfm2",
        "block_ff_dim": 6656,
        "full_attn_idxs": [2, 5, 8, 10, 12, 14],
        "tie_embedding": True,
    },
    "LFM2-8B-A1B": {
        "model_type": "lfm2_moe",
        "num_hidden_layers": 24,
        "layer_types": [FULL if layer in [2, 6, 10, 14, 18, 21] else "conv" for layer in range(24)],
    },
    "granite-4.0-h-tiny": {
        **sizes(100352, 1536, 512, 40, 12, 4, 131072),
        "model_type": "granitemoehybrid",
        "layer_types": (["mamba"] * 5 + ["attention"] + ["mamba"] * 4) * 4,
        "mamba_n_heads": 48,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "num_local_experts": 64,
        "num_experts_per_tok": 6,
        "tie_word_embeddings": True,
    },
    "Nemotron-3-Nano-30B-A3B": {
        **sizes(131072, 2688, 1856, 52, 32, 2, 262144),
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME",
        "mamba_num_heads": 64,
        "n_routed_experts": 128,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 1856,
        "moe_shared_expert_intermediate_size": 3712,
    },
    # And every default.
    **{name: {"model_type": name} for name in ["gemma3_text", "gemma4_text", "gpt_oss", "ministral3", "mixtral"]},
    **{name: {"model_type": name} for name in ["phi3", "qwen3_moe", "lfm2", "nemotron_h"]},
    **{name: {"model_type": name} for name in ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"]},
    "glm4_moe": {"model_type": "glm4_moe", "head_dim": 128},
}
