"""Serves generated models on a GPU, and compares their log-probabilities with those of transformers in float32.

    KVLODGE=bin/kvlodge pytest -s on_gpu.py

It needs torch, transformers and peft, and no network. The limits are what transformers itself loses in bf16.
"""

import contextlib
import json
import os
import socket
import subprocess
import time
import urllib.error
import urllib.request
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import tokenizers
import torch
import transformers

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 1024
# On a GPU the prompt takes more than one step. The emulator gets less.
PROMPT, STREAMS, ANSWER = (4500, 40, 24) if DEVICE == "cuda" else (150, 3, 3)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 512,
    "intermediate_size": 768,
    "num_hidden_layers": 3,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "max_position_embeddings": 8192,
    "initializer_range": 0.06,
    # With tied ones, an untrained model only repeats its last token.
    "tie_word_embeddings": False,
}
LAYER_TYPES = ["sliding_attention", "sliding_attention", "full_attention"]
MODELS = {
    "llama": {"head_dim": 128},
    "mistral": {"sliding_window": 300, "num_key_value_heads": 8},
    "qwen2": {"hidden_size": 896, "num_attention_heads": 14},
    "qwen3": {"head_dim": 128, "num_key_value_heads": 4},
    "granitemoe": {"num_local_experts": 40, "num_experts_per_tok": 8, "attention_multiplier": 0.125},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 64, "max_position_embeddings": 131_072},
    "glm4_moe": {"n_routed_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 128, "head_dim": 128},
    "phi3": {"hidden_size": 768, "pad_token_id": 0, "eos_token_id": 2},
    "gemma3_text": {"layer_types": LAYER_TYPES, "sliding_window": 300},
    "gemma4_text": {"layer_types": LAYER_TYPES, "vocab_size_per_layer_input": VOCABULARY},
}
RANKS = {"small": 3, "usual": 16, "large": 64}

Error = namedtuple("Error", "mean percentile_99")


def save_model(family, folder):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SHAPE | MODELS[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, values in model.named_parameters():
        if "norm" in name or "bias" in name:
            values.data += 0.2 * torch.randn_like(values)
    model.save_pretrained(folder)
    # A token's text names its number.
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({f"t{token}": token for token in range(VOCABULARY)}, []))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))


def load(folder, dtype, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    return (peft.PeftModel.from_pretrained(model, adapter) if adapter else model).to(DEVICE).eval()


def save_adapter(base, rank, folder):
    options = peft.LoraConfig(r=rank, lora_alpha=rank, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(load(base, torch.float32), options).save_pretrained(folder)


@contextlib.contextmanager
def served(folder, adapters):
    spec = {
        "source": {"path": str(folder)},
        "device": "cuda",
        "kvCache": {"memory": "384Mi"},
        "adapterMemory": "64Mi",
        "adapters": [{"name": name, "source": {"path": str(path)}} for name, path in adapters.items()],
    }
    manifest = {"apiVersion": "kvlodge.dev/v1alpha1", "kind": "InferenceModel", "metadata": {"name": "base"}}
    (folder / "manifest.json").write_text(json.dumps(manifest | {"spec": spec}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    flags = ["-f", folder / "manifest.json", "--listen", address, "--admin-listen", "127.0.0.1:0"]
    log = folder / "log"
    daemon = subprocess.Popen([os.environ["KVLODGE"], "serve", *flags], stderr=log.open("w"))
    try:
        for name in ["base", *adapters]:
            while not answers(address, name):
                assert daemon.poll() is None, log.read_text()
                time.sleep(0.1)
        yield address
        assert "portable" not in log.read_text()
    finally:
        daemon.terminate()
        daemon.wait()


def complete(address, **body):
    data = json.dumps(body | {"ignore_eos": True, "logprobs": 0}).encode()
    request = urllib.request.Request(f"http://{address}/v1/completions", data, {"content-type": "application/json"})
    with urllib.request.urlopen(request) as response:
        return json.load(response)


def answers(address, model):
    try:
        return bool(complete(address, model=model, prompt=[1], max_tokens=1))
    except urllib.error.HTTPError as error:
        assert error.code == 503, error.read()
    except urllib.error.URLError:
        return False


def scored(model, tokens, count):
    """The log-probabilities of the last tokens."""
    tokens = torch.tensor(tokens, device=DEVICE)
    with torch.no_grad():
        rows = model(input_ids=tokens[None]).logits[0, -count - 1 : -1].float().log_softmax(-1)
    return rows.gather(1, tokens[-count:, None])[:, 0].cpu()


@pytest.mark.parametrize("family", MODELS)
def test_prompts_and_streams_on_one_prefix_agree_with_transformers(family, tmp_path):
    base = tmp_path / "base"
    save_model(family, base)
    adapters = {name: tmp_path / name for name in RANKS if family in ("llama", "qwen2")}
    for name, folder in adapters.items():
        save_adapter(base, RANKS[name], folder)
    names = ["base", *adapters]
    prompt = torch.randint(VOCABULARY, (PROMPT,)).tolist()

    def score(name):
        choice = complete(address, model=name, prompt=prompt, max_tokens=0, echo=True)["choices"][0]
        return name, prompt, choice["logprobs"]["token_logprobs"][1:]

    def stream(number):
        name = names[number % len(names)]
        own = prompt[: PROMPT // 3 + number % 3 * 37] + [number] * (1 + number)
        answer = complete(address, model=name, prompt=own, max_tokens=ANSWER, temperature=1, seed=number)
        assert answer["usage"]["prompt_tokens_details"]["cached_tokens"] >= PROMPT // 3
        logprobs = answer["choices"][0]["logprobs"]
        return name, own + [int(token[1:]) for token in logprobs["tokens"]], logprobs["token_logprobs"]

    with served(base, adapters) as address, ThreadPoolExecutor(STREAMS) as threads:
        results = {"prompts": list(threads.map(score, names)), "streams": list(threads.map(stream, range(STREAMS)))}

    exact = {name: load(base, torch.float32, adapters.get(name)) for name in names}
    rounded = {name: load(base, torch.bfloat16, adapters.get(name)) for name in names}
    errors = {}
    for kind, sequences in results.items():
        ours, theirs = [], []
        for name, tokens, logprobs in sequences:
            expected = scored(exact[name], tokens, len(logprobs))
            ours.append((torch.tensor(logprobs) - expected).abs())
            theirs.append((scored(rounded[name], tokens, len(logprobs)) - expected).abs())
        ours, theirs = torch.cat(ours), torch.cat(theirs)
        errors[kind] = [Error(each.mean().item(), each.quantile(0.99).item()) for each in (ours, theirs)]
        print(f"{family} {kind}: {errors[kind][0]}, and transformers in bf16 {errors[kind][1]}")
    for ours, theirs in errors.values():
        assert ours.mean <= theirs.mean
        # Not the worst, which is a matter of chance where rounding tips a choice of experts.
        assert ours.percentile_99 <= 1.5 * theirs.percentile_99
