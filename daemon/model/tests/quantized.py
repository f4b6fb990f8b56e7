"""Writes model/quantized.json: what transformers computes on quantized weights, as their own libraries unpack them.

Each library lays out a small model's tensors. Their values are then replaced by seeded ones, which the Rust tests make
again from the recipes in the file. Run it with what generate.py needs, and compressed-tensors, gptqmodel and autoawq.
"""

import importlib.metadata
import importlib.util
import json
import sys
import tempfile
import types
from pathlib import Path

import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig, QuantizationScheme, initialize_module_for_quantization
from generate import MASK, MIXER, TOKENS, answers, plain_adapter, section, seeded
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v1_to_v2_format_module
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

# AutoAWQ's own start imports every model that it knows, some of which transformers no longer has.
sys.modules["awq"] = importlib.util.module_from_spec(importlib.util.find_spec("awq"))

from awq.modules.linear.gemm import WQLinear_GEMM  # noqa: E402
from awq.utils.packing_utils import dequantize_gemm  # noqa: E402

DTYPES = {
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.float32: "F32",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.uint8: "U8",
}
# These give sums about as large as those of generate.py, whose models are half as wide.
INT4_SCALE, FP8_SCALE, FP4_EXPONENT, FP8_EXPONENT = 0.014, 0.0008, 120, 116


class Method:
    """Packs and unpacks a module's tensors, which it names by what follows the name of the module."""

    exponent = FP4_EXPONENT

    def takes(self, name):
        return name.endswith("_proj.weight") or ".experts." in name and name.endswith(".weight")


class Fp8(Method):
    exponent = FP8_EXPONENT

    def __init__(self, **options):
        self.settings = transformers.FineGrainedFP8Config(**options)
        self.config = self.settings.to_dict()
        self.quantizer = types.SimpleNamespace(quantization_config=self.settings)

    def takes(self, name):
        return super().takes(name) or name.endswith("put_linear.weight")

    def pack(self, name, weight):
        packed = Fp8Quantize(self.quantizer).convert({".weight": weight})
        if self.settings.activation_scheme == "static":
            # As the library's own layer holds them.
            packed |= {".weight_scale_inv": torch.tensor(1.0), ".activation_scale": torch.tensor(1.0)}
        return packed

    def unpack(self, name, tensors, shape):
        dequantizer = Fp8Dequantize(self.quantizer)
        return dequantizer._dequantize_one(tensors[".weight"], tensors[".weight_scale_inv"], torch.float32)


class Awq(Method):
    def __init__(self, group_size):
        self.group_size = group_size
        self.config = {
            "quant_method": "awq",
            "bits": 4,
            "group_size": group_size,
            "version": "gemm",
            "zero_point": True,
        }

    def pack(self, name, weight):
        outputs, inputs = weight.shape
        layer = WQLinear_GEMM(4, self.group_size, inputs, outputs, False, "cpu")
        return {f".{key}": tensor for key, tensor in layer.state_dict().items()}

    def unpack(self, name, tensors, shape):
        return dequantize_gemm(
            tensors[".qweight"], tensors[".qzeros"], tensors[".scales"].float(), 4, self.group_size
        ).T


class Gptq(Method):
    def __init__(self, **options):
        self.config = transformers.GPTQConfig(bits=4, sym=False, **options).to_dict()
        self.config["lm_head"] = options["format"] == "gptq_v2"

    def takes(self, name):
        return super().takes(name) or self.config["lm_head"] and name == "lm_head.weight"

    def layer(self, shape):
        return TorchLinear(4, self.config["group_size"], False, self.config["desc_act"], shape[1], shape[0])

    def pack(self, name, weight):
        tensors = self.layer(weight.shape).state_dict()
        return {f".{key}": tensors[key] for key in ["qweight", "qzeros", "scales", "g_idx"]}

    def unpack(self, name, tensors, shape):
        layer = self.layer(shape)
        for key, tensor in tensors.items():
            setattr(layer, key[1:], tensor.float() if key == ".scales" else tensor.clone())
        if self.config["format"] == "gptq":
            convert_gptq_v1_to_v2_format_module(layer, 4, torch.int32)
        return layer.train().dequantize_weight().T


class CompressedTensors(Method):
    """Takes a format, the arguments of its weights and its targets for each group of modules."""

    def __init__(self, *groups, ignore=("lm_head",), act_order=False):
        self.schemes = [
            QuantizationScheme(format=kind, weights=weights, targets=targets) for kind, weights, targets in groups
        ]
        self.ignore, self.act_order = ignore, act_order
        settings = QuantizationConfig(
            config_groups={f"group_{index}": scheme for index, scheme in enumerate(self.schemes)},
            format=groups[0][0] if len(groups) == 1 else "mixed-precision",
            quantization_status="compressed",
            ignore=[f"re:.*{name}" for name in ignore],
        )
        with tempfile.TemporaryDirectory() as folder:
            ModelCompressor(quantization_config=settings).update_config(folder)
            self.config = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
        if act_order:
            self.config["config_groups"]["group_0"]["weights"]["actorder"] = "group"

    def scheme(self, name):
        for scheme in self.schemes:
            if any(target == "Linear" or target.removeprefix("re:.*") in name for target in scheme.targets):
                return scheme
        return None

    def takes(self, name):
        is_matrix = super().takes(name) or name in ["lm_head.weight", "model.embed_tokens.weight"]
        is_target = self.scheme(name) is not None and ("embed" not in name or "Linear" not in self.scheme(name).targets)
        return is_matrix and is_target and not any(ignored in name for ignored in self.ignore)

    def pack(self, name, weight):
        scheme = self.scheme(name)
        layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=torch.bfloat16)
        initialize_module_for_quantization(layer, scheme)
        layer.weight_scale.data.fill_(1)
        packed = BaseCompressor.get_value_from_registry(scheme.format).compress(layer.state_dict(), scheme)
        if self.act_order:
            packed["weight_g_idx"] = torch.zeros(weight.shape[1], dtype=torch.int32)
        return {f".{key}": tensor for key, tensor in packed.items()}

    def unpack(self, name, tensors, shape):
        scheme = self.scheme(name)
        tensors = {key[1:]: tensor for key, tensor in tensors.items()}
        if tensors["weight_scale"].is_floating_point():
            tensors["weight_scale"] = tensors["weight_scale"].float()
        if self.act_order:
            # Many published checkpoints have it, but the library has dropped it.
            codes = unpack_from_int32(tensors["weight_packed"], 4, shape)
            return codes * tensors["weight_scale"][:, tensors["weight_g_idx"].long()]
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]


class Mxfp4(Method):
    """Its library packs only on a GPU, so the shapes are those of the published gpt-oss."""

    config = transformers.Mxfp4Config().to_dict()

    def takes(self, name):
        return name.endswith(("experts.gate_up_proj", "experts.down_proj"))

    def pack(self, name, weight):
        experts, inputs, outputs = weight.shape
        scales = torch.zeros(experts, outputs, inputs // 32, dtype=torch.uint8)
        return {"_blocks": torch.zeros(*scales.shape, 16, dtype=torch.uint8), "_scales": scales}

    def unpack(self, name, tensors, shape):
        return convert_moe_packed_tensors(tensors["_blocks"], tensors["_scales"], dtype=torch.float32)


def fp8(strategy, targets=("Linear",), **options):
    return "float-quantized", {"type": "float", "strategy": strategy, **options}, list(targets)


def int4(strategy, targets=("Linear",), **options):
    return "pack-quantized", {"num_bits": 4, "strategy": strategy, **options}, list(targets)


def mxfp4(targets):
    weights = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": torch.uint8}
    return "mxfp4-pack-quantized", weights, targets


LLAMA = {
    "model_type": "llama",
    "vocab_size": 128,
    "hidden_size": 96,
    "intermediate_size": 160,
    "num_hidden_layers": 1,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
}
DEEP = {**LLAMA, "num_hidden_layers": 2}
# No size is a multiple of 32.
ODD = {**LLAMA, "vocab_size": 101, "hidden_size": 48, "intermediate_size": 76, "num_attention_heads": 4}
EXPERTS = {**LLAMA, "num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 64}
GPT_OSS = {
    **EXPERTS,
    "model_type": "gpt_oss",
    "head_dim": 16,
    "num_experts_per_tok": 3,
    "intermediate_size": 96,
    "sliding_window": 20,
}
CASES = {
    "fp8-blocks": (LLAMA, Fp8(weight_block_size=(16, 32))),
    "fp8-blocks-of-exponents": (LLAMA, Fp8(weight_block_size=(32, 32), scale_fmt="ue8m0")),
    "fp8-static": ({**LLAMA, "model_type": "qwen2"}, Fp8(weight_block_size=None, activation_scheme="static")),
    "fp8-stacked-experts": ({**EXPERTS, "model_type": "granitemoe"}, Fp8(weight_block_size=(32, 32))),
    "mxfp4": (GPT_OSS, Mxfp4()),
    "awq": (LLAMA, Awq(32)),
    "awq-listed-experts": ({**EXPERTS, "model_type": "mixtral"}, Awq(32)),
    "gptq": (LLAMA, Gptq(group_size=32, desc_act=False, format="gptq")),
    "gptq-act-order": (DEEP, Gptq(group_size=64, desc_act=True, format="gptq")),
    "gptq-act-order-listed-experts": (
        {**EXPERTS, "model_type": "mixtral"},
        Gptq(group_size=32, desc_act=True, format="gptq"),
    ),
    "gptq-v2-channels-and-head": (LLAMA, Gptq(group_size=-1, desc_act=False, format="gptq_v2")),
    "ct-fp8-tensors": (LLAMA, CompressedTensors(fp8("tensor"))),
    "ct-fp8-channels-odd": (ODD, CompressedTensors(fp8("channel"), ignore=["k_proj"])),
    "ct-fp8-blocks": (LLAMA, CompressedTensors(fp8("block", block_structure=[32, 32]))),
    "ct-int4": (LLAMA, CompressedTensors(int4("group", group_size=32))),
    "ct-int4-act-order": (LLAMA, CompressedTensors(int4("group", group_size=32), act_order=True)),
    "ct-int4-zeros-odd": (ODD, CompressedTensors(int4("channel", symmetric=False), ignore=["lm_head", "up_proj"])),
    "ct-mixed": (
        DEEP,
        CompressedTensors(
            int4("group", ["re:.*q_proj", "re:.*gate_proj", "re:.*embed_tokens"], group_size=32, symmetric=False),
            fp8("channel", ["re:.*v_proj", "re:.*o_proj"]),
            mxfp4(["re:.*up_proj", "re:.*down_proj"]),
        ),
    ),
}
ADAPTED = "gptq-act-order"
ADAPTER = {"r": 3, "lora_alpha": 2, "target_modules": "all-linear"}


def seeded_bytes(name, count):
    seed = 0
    for byte in name.encode():
        seed = (seed ^ byte) * MIXER & MASK
    mixed = ((seed ^ index) * MIXER & MASK for index in range(count))
    return torch.tensor([((value ^ value >> 32) * MIXER & MASK) >> 56 for value in mixed], dtype=torch.uint8)


def recipe(name, tensor, method, is_fp8):
    """How both this script and the Rust tests fill one of a quantized module's tensors."""
    if name.endswith("weight_shape"):
        return {"values": tensor.tolist()}
    if name.endswith("g_idx"):
        span = method.config.get("group_size", 32)
        is_reordered = method.config.get("desc_act", True)
        # Modules that take the same input have the same order, but for two, which tests that they need not.
        step = 13 if "k_proj" in name or "up_proj" in name else 7
        return {"groups": [step if is_reordered else 1, span if span > 0 else len(tensor)]}
    if "scale" not in name:
        return "codes"
    if tensor.element_size() == 1:
        return {"exponent": method.exponent}
    return {"scale": FP8_SCALE if is_fp8 else INT4_SCALE}


def filled(name, like, recipe):
    count = like.numel()
    match recipe:
        case "codes":
            values = seeded_bytes(name, count * like.element_size())
            if like.dtype == torch.float8_e4m3fn:
                values[values & 0x7F == 0x7F] = 0
            values = values.view(like.dtype)
        case {"values": values}:
            values = torch.tensor(values)
        case {"groups": [step, span]}:
            values = torch.arange(count) * step % count // span
        case {"exponent": least}:
            values = (least + seeded_bytes(name, count) % 2).view(like.dtype)
        case {"scale": largest}:
            values = (seeded_bytes(name, count).float() + 256) / 512 * torch.tensor(largest)
    return values.to(like.dtype).reshape(like.shape)


def reference(config, method, folder):
    """Leaves the unpacked model in the folder."""
    (folder / "config.json").write_text(json.dumps(config))
    transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder)).save_pretrained(
        folder
    )
    (folder / "config.json").write_text(json.dumps(config))
    stored, unpacked = {}, {}
    for name, weight in sorted(load_file(folder / "model.safetensors").items()):
        if not method.takes(name):
            stored[name] = ["BF16", list(weight.shape), "floats"]
            unpacked[name] = seeded(name, weight.shape)
            continue
        module, packed = name.removesuffix(".weight"), method.pack(name, weight)
        is_fp8 = any(tensor.dtype == torch.float8_e4m3fn for tensor in packed.values())
        for key, tensor in packed.items():
            how = recipe(module + key, tensor, method, is_fp8)
            stored[module + key] = [DTYPES[tensor.dtype], list(tensor.shape), how]
            packed[key] = filled(module + key, tensor, how)
        unpacked[name] = method.unpack(name, packed, weight.shape).float().contiguous()
        assert unpacked[name].shape == weight.shape
    save_file(unpacked, folder / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    found = answers(model, lambda _: model(input_ids=torch.tensor([TOKENS])))
    return {"config": {**config, "quantization_config": method.config}, "tensors": stored, **found}


def main():
    with tempfile.TemporaryDirectory() as temporary:
        models = {}
        for name, (config, method) in CASES.items():
            Path(temporary, name).mkdir()
            models[name] = reference(config, method, Path(temporary, name))
        adapter = plain_adapter(ADAPTER, Path(temporary, ADAPTED), Path(temporary, "adapter"))
    libraries = ["transformers", "compressed-tensors", "gptqmodel", "autoawq"]
    parts = {
        "made_with": json.dumps(", ".join(f"{name} {importlib.metadata.version(name)}" for name in libraries)),
        "models": section(models),
        "adapter": json.dumps(adapter),
    }
    text = "{\n" + ",\n".join(f'"{key}": {value}' for key, value in parts.items()) + "\n}\n"
    (Path(__file__).parent / "model" / "quantized.json").write_text(text)


if __name__ == "__main__":
    main()
