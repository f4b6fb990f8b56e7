"""Runs examples/prompts, and checks that each shows what docs/prompts.md says it does."""

import re
import runpy
import sys
from pathlib import Path
from typing import NamedTuple

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples/prompts"


class Line(NamedTuple):
    cached: int
    prompt: int
    reason: str


@pytest.fixture
def run(daemon, monkeypatch, capsys):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{daemon.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", daemon.key)
    monkeypatch.syspath_prepend(EXAMPLES)

    def run(name):
        sys.modules.pop("shop", None)
        runpy.run_path(str(EXAMPLES / name))
        lines = re.findall(r"(\d+) of (\d+) reused \((\w+)\)", capsys.readouterr().out)
        return [Line(int(cached), int(prompt), reason) for cached, prompt, reason in lines]

    return run


@pytest.mark.parametrize("name", ["stable_first.py", "document.py"])
def test_the_same_text_hits_only_after_the_same_beginning(run, name):
    cold, bad_order, _, good_order = run(name)
    assert (cold.cached, cold.reason) == (0, "new")
    assert bad_order.cached < 30 and bad_order.reason == "prefix_changed"
    assert good_order.cached > 0.85 * good_order.prompt


def test_a_conversation_reuses_its_turns_and_replies_until_one_is_dropped(run):
    first, second, third, dropped = run("conversation.py")
    assert second.cached > first.prompt and third.cached > second.prompt
    assert dropped.cached < 30 and dropped.reason == "prefix_changed"
