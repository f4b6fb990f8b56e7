"""The real Codex CLI and Claude Code each take two turns. Their prompts are too long for CI: run .ci/coding-agents."""

import json
import os
import re
import subprocess
import tempfile
from pathlib import Path

import pytest
from conftest import GRANITE, ROOT, download, serve

FOLDER = ROOT / "target/coding-agents"
PROGRAMS = FOLDER / "node_modules/.bin"
TURNS = ["Say hello, in one word.", "Now say goodbye, in one word."]


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    """At a temperature of 0, this model repeats itself after such prompts until it runs out of tokens."""
    with serve(download(GRANITE), tmp_path_factory.mktemp("daemon"), memory="1Gi") as daemon:
        yield daemon


@pytest.fixture
def home():
    """Codex does not install its sandbox in a home under /tmp."""
    with tempfile.TemporaryDirectory(dir=FOLDER) as folder:
        yield Path(folder)


def documented(language, first_word, daemon):
    """The settings in docs/agents.md, pointed at this daemon."""
    page = (ROOT / "docs/agents.md").read_text()
    [block] = re.findall(rf"```{language}\n({first_word}.*?)```", page, re.DOTALL)
    return block.replace("http://localhost:8000", daemon.url)


def run(command, home, project, variables):
    variables = {"PATH": os.environ["PATH"], "HOME": home} | variables
    return subprocess.check_output(command, cwd=project, env=variables, stdin=subprocess.DEVNULL, timeout=3600)


def check_reuse(daemon, route):
    requests = [line for line in daemon.requests() if line["route"] == route]
    assert {line["status"] for line in requests} == {200}
    first, second = requests[:2]
    print(f"{route}: {second['cached_tokens']} tokens were reused, after a prompt of {first['prompt_tokens']}")
    assert second["cached_tokens"] > 0.95 * first["prompt_tokens"]


def test_claude_code(daemon, home, tmp_path):
    variables = dict(re.findall(r"export (\w+)=(\S+)", documented("sh", "export ANTHROPIC", daemon)))
    variables["ANTHROPIC_API_KEY"] = daemon.key
    for turn, more in zip(TURNS, [[], ["--continue"]], strict=True):
        command = [PROGRAMS / "claude", "--print", turn, "--output-format", "json", "--tools", "Read", *more]
        result = json.loads(run(command, home, tmp_path, variables))
        assert (result["subtype"], result["is_error"]) == ("success", False), result
        print(result["result"])
    check_reuse(daemon, "/v1/messages")


def test_codex(daemon, home, tmp_path):
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(documented("toml", "model", daemon))
    for turn, more in zip(TURNS, [[], ["resume", "--last"]], strict=True):
        command = [PROGRAMS / "codex", "exec", "--strict-config", *more, "--skip-git-repo-check", "--json", turn]
        *_, answer, end = map(json.loads, run(command, home, tmp_path, {"KVLODGE_API_KEY": daemon.key}).splitlines())
        assert end["type"] == "turn.completed", end
        print(answer["item"]["text"])
    check_reuse(daemon, "/v1/responses")
