"""Agent SDKs on their default settings, which use /v1/responses, each run a tool loop."""

import asyncio
import itertools
import json
import subprocess
from pathlib import Path

import agents
import pydantic_ai
import pytest


def either_way(whole, stream):
    """Each test has its own city, so that what it reuses cannot be another test's."""
    return pytest.mark.parametrize(("mode", "city"), [("whole", whole), ("stream", stream)])


class Weather:
    def __init__(self):
        self.cities = []

    def tool(self):
        def get_weather(city: str) -> str:
            """Gives the current weather in a city."""
            self.cities.append(city)
            return json.dumps({"temperature_celsius": 23, "sky": "cloudy"})

        return get_weather


@pytest.fixture(autouse=True)
def environment(granite_daemon, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{granite_daemon.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", granite_daemon.key)
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    earlier = len(granite_daemon.requests())
    yield
    assert {line["route"] for line in granite_daemon.requests()[earlier:]} == {"/v1/responses"}


@pytest.fixture(scope="module")
def loop():
    """The SDKs keep their connections from one run to the next."""
    with asyncio.Runner() as runner:
        yield runner


def question(city):
    return f"What is the weather in {city} right now?"


def check(city, cities, answer, usages, requests=2):
    assert cities == [city]
    assert "23" in answer
    assert len(usages) == requests
    for (prompt, _), (_, then_cached) in itertools.pairwise(usages):
        assert then_cached > prompt


@either_way("Lisbon", "Oslo")
def test_openai_agents(loop, mode, city):
    weather = Weather()
    agent = agents.Agent(name="Forecaster", model="smol", tools=[agents.function_tool(weather.tool())])

    async def run():
        if mode == "whole":
            return await agents.Runner.run(agent, question(city))
        result = agents.Runner.run_streamed(agent, question(city))
        async for _ in result.stream_events():
            pass
        return result

    result = loop.run(run())
    usages = [(step.usage.input_tokens, step.usage.input_tokens_details.cached_tokens) for step in result.raw_responses]
    check(city, weather.cities, result.final_output, usages)


@either_way("Madrid", "Vienna")
def test_pydantic_ai(loop, mode, city):
    weather = Weather()
    agent = pydantic_ai.Agent("openai:smol", tools=[weather.tool()])

    async def run():
        if mode == "whole":
            result = await agent.run(question(city))
            return result.output, result.all_messages()
        async with agent.run_stream(question(city)) as result:
            return await result.get_output(), result.all_messages()

    answer, messages = loop.run(run())
    usages = [(step.usage.input_tokens, step.usage.cache_read_tokens) for step in messages if step.kind == "response"]
    check(city, weather.cities, answer, usages)


@either_way("Dublin", "Berlin")
def test_vercel_ai_sdk(mode, city):
    script = Path(__file__).with_name("vercel") / "tool-loop.js"
    check(city, **json.loads(subprocess.check_output(["node", script, mode, city], timeout=300)), requests=3)
