from dataclasses import replace
from typing import Literal

import anthropic
import pydantic
import pytest

HELLO = [{"role": "user", "content": "Name the capital of France."}]


class Weather(pydantic.BaseModel):
    city: Literal["Paris", "Zürich"]
    metric: bool


TOOLS = [{"name": "weather", "description": "Gives a city's weather.", "input_schema": Weather.model_json_schema()}]


def request(**fields):
    return {"model": "smol", "messages": HELLO, "max_tokens": 12, "extra_body": {"temperature": 0}} | fields


def both_ways(daemon, **fields):
    """Gives the answer, after checking that the client's own sum of a stream is the same."""

    def summary(message):
        blocks = [block.model_dump(include={"type", "text", "name", "input"}) for block in message.content]
        return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens

    whole = daemon.anthropic.messages.create(**request(**fields))
    with daemon.anthropic.messages.stream(**request(**fields)) as stream:
        assert summary(stream.get_final_message()) == summary(whole)
    return whole


def prompt_tokens(usage):
    return usage.input_tokens + usage.cache_read_input_tokens


def test_a_message_is_answered_counted_and_stopped(daemon):
    reply = both_ways(daemon)
    assert "Paris" in reply.content[0].text and reply.stop_reason == "end_turn"
    counted = daemon.anthropic.messages.count_tokens(model="smol", messages=HELLO)
    assert counted.input_tokens == prompt_tokens(reply.usage)
    stopped = both_ways(daemon, stop_sequences=["l of Fr"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == (
        "The capita",
        "stop_sequence",
        "l of Fr",
    )
    assert both_ways(daemon, max_tokens=2).stop_reason == "max_tokens"


def test_a_conversation_hits_the_blocks_that_the_other_api_left(daemon):
    system = "Answer as an atlas would."
    messages = [{"role": "system", "content": system}, *HELLO]
    sent = daemon.openai.chat.completions.create(model="smol", messages=messages, max_tokens=1).usage.prompt_tokens
    blocks = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=5f3a1;"},
        {"type": "text", "text": system, "cache_control": {"type": "ephemeral"}},
    ]
    usage = daemon.anthropic.messages.create(**request(system=blocks, max_tokens=1)).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens, usage.cache_miss_reason) == (1, sent - 1, "none")


def test_a_tool_is_called_and_its_result_continues_the_cached_conversation(daemon):
    reply = both_ways(daemon, tools=TOOLS, tool_choice={"type": "any"}, max_tokens=60)
    (call,) = reply.content
    assert (reply.stop_reason, call.type, call.name) == ("tool_use", "tool_use", "weather")
    Weather.model_validate(call.input)
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    messages = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]
    usage = daemon.anthropic.messages.create(**request(messages=messages, tools=TOOLS, max_tokens=1)).usage
    assert usage.cache_read_input_tokens >= prompt_tokens(reply.usage)


def test_structured_output_parses(daemon):
    reply = daemon.anthropic.messages.parse(**request(output_format=Weather, max_tokens=40))
    assert isinstance(reply.parsed_output, Weather)


def test_an_error_has_its_class_and_cause(daemon):
    cases = [
        (replace(daemon, key="wrong"), {}, anthropic.AuthenticationError, "authentication_error", "key"),
        (daemon, {"model": "other"}, anthropic.NotFoundError, "not_found_error", "other"),
        (daemon, {"max_tokens": 9000}, anthropic.BadRequestError, "invalid_request_error", "maximum context length"),
    ]
    for caller, fields, kind, name, cause in cases:
        with pytest.raises(kind, match=cause) as caught:
            caller.anthropic.messages.create(**request(**fields))
        assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", name)
