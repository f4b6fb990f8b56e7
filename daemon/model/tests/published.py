"""Writes model/published.json: what transformers computes in float32 with published weights.

Run it with torch and transformers installed. Of each row it keeps the likeliest tokens, and every STRIDE-th other one.
"""

import json
import sys
from pathlib import Path

import torch
import transformers

DENSE, EXPERTS = "ibm-granite/granite-4.0-350m", "ibm-granite/granite-3.1-1b-a400m-instruct"
TOKENS, LAST_ROWS = 75, 6
STRIDE = int(sys.argv[1]) if len(sys.argv) > 1 else 1000
FOLDER = Path(__file__).parent / "model"


def compute(repository, changes):
    tokenizer = transformers.AutoTokenizer.from_pretrained(repository)
    tokens = tokenizer((FOLDER / "text.txt").read_text(), add_special_tokens=False)["input_ids"][:TOKENS]
    model = transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32, **changes)
    with torch.no_grad():
        return tokens, model(input_ids=torch.tensor([tokens])).logits[0].log_softmax(-1)


def kept(row, likeliest, others):
    values = row.tolist()
    return [[token, round(values[token], 5)] for token in sorted({*row.topk(likeliest).indices.tolist(), *others})]


def last_rows(repository, changes):
    tokens, rows = compute(repository, changes)
    rows = [kept(row, 60, range(0, len(row), STRIDE)) for row in rows[-LAST_ROWS:]]
    return {"repository": repository, "changes": changes, "tokens": tokens, "rows": rows}


def all_rows(repository):
    tokens, rows = compute(repository, {})
    return {"repository": repository, "changes": {}, "tokens": tokens, "rows": [kept(row, 10, []) for row in rows]}


def main():
    cases = {
        "dense": last_rows(DENSE, {}),
        "all experts": last_rows(EXPERTS, {"num_experts_per_tok": 32}),
        "chosen experts": all_rows(EXPERTS),
    }
    lines = [f"{json.dumps(name)}: {json.dumps(case, separators=(',', ':'))}" for name, case in cases.items()]
    (FOLDER / "published.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
