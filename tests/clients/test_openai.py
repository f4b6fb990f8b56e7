import json
from dataclasses import replace
from typing import Literal

import openai
import pydantic
import pytest

HELLO = [{"role": "user", "content": "Name the capital of France."}]


class Weather(pydantic.BaseModel):
    """Gives a city's weather."""

    city: Literal["Paris", "Zürich"]
    metric: bool


TOOLS = [openai.pydantic_function_tool(Weather, name="weather")]


def request(**fields):
    return {"model": "smol", "messages": HELLO, "temperature": 0, "max_completion_tokens": 12} | fields


def streamed(daemon, **fields):
    """The client's own sum of a stream."""
    with daemon.openai.chat.completions.stream(**request(**fields), stream_options={"include_usage": True}) as stream:
        for _ in stream:
            pass
        return stream.current_completion_snapshot


def test_chat_answers_and_a_repeat_is_cached(daemon):
    assert "smol" in [model.id for model in daemon.openai.models.list()]
    fields = request(extra_body={"cache_salt": "repeat"})
    cold, warm = (daemon.openai.chat.completions.create(**fields) for _ in range(2))
    assert "Paris" in cold.choices[0].message.content
    assert warm.choices == cold.choices
    assert cold.usage.prompt_tokens_details.cached_tokens == 0
    assert warm.usage.prompt_tokens_details.cached_tokens == warm.usage.prompt_tokens - 1
    assert warm.usage.prompt_tokens_details.cache_miss_reason == "none"


@pytest.mark.parametrize(
    "fields",
    [{"stop": ["l of Fr"]}, {"n": 2, "temperature": 1.5, "seed": 7, "logprobs": True, "top_logprobs": 2}],
    ids=["stop", "choices"],
)
def test_a_stream_adds_up_to_the_answer(daemon, fields):
    def summary(reply):
        choices = [(each.message.content, each.finish_reason, each.logprobs) for each in reply.choices]
        return choices, reply.usage.completion_tokens

    whole = daemon.openai.chat.completions.create(**request(**fields))
    assert summary(streamed(daemon, **fields)) == summary(whole)
    if "stop" in fields:
        assert whole.choices[0].message.content == "The capita"


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_echo_the_prompt_with_its_scores(daemon):
    fields = {"model": "smol", "prompt": "One, two,", "max_tokens": 2, "temperature": 0, "echo": True, "logprobs": 1}
    whole = daemon.openai.completions.create(**fields).choices[0]
    assert whole.text == "One, two, three," == "".join(whole.logprobs.tokens)
    assert whole.logprobs.token_logprobs[0] is None
    chunks = daemon.openai.completions.create(**fields, stream=True)
    assert "".join(choice.text for chunk in chunks for choice in chunk.choices) == whole.text


def test_structured_output_parses(daemon):
    reply = daemon.openai.chat.completions.parse(**request(response_format=Weather, max_completion_tokens=40))
    assert isinstance(reply.choices[0].message.parsed, Weather)
    messages = [{"role": "user", "content": 'Repeat this JSON: {"a": 1}'}]
    fields = request(messages=messages, response_format={"type": "json_object"}, max_completion_tokens=40)
    assert isinstance(json.loads(daemon.openai.chat.completions.create(**fields).choices[0].message.content), dict)


def test_a_tool_is_called_and_its_result_continues_the_cached_conversation(daemon):
    fields = {"tools": TOOLS, "tool_choice": "required", "max_completion_tokens": 60}
    reply = daemon.openai.chat.completions.parse(**request(**fields))
    message = reply.choices[0].message
    (call,) = message.tool_calls
    assert (reply.choices[0].finish_reason, message.content, call.function.name) == ("tool_calls", None, "weather")
    assert isinstance(call.function.parsed_arguments, Weather)
    (streamed_call,) = streamed(daemon, **fields).choices[0].message.tool_calls
    assert streamed_call.function == call.function

    messages = [*HELLO, message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    usage = daemon.openai.chat.completions.create(
        **request(messages=messages, tools=TOOLS, max_completion_tokens=1)
    ).usage
    assert usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens


def test_a_call_that_is_cut_short_streams_the_same(daemon):
    fields = request(tools=TOOLS, tool_choice={"type": "function", "function": {"name": "weather"}})
    needed = daemon.openai.chat.completions.create(**fields | {"max_completion_tokens": 60}).usage.completion_tokens
    fields["max_completion_tokens"] = needed - 11
    whole = daemon.openai.chat.completions.create(**fields).choices[0]
    arguments = whole.message.tool_calls[0].function.arguments
    assert whole.finish_reason == "length" and not arguments.endswith("}")
    deltas = [chunk.choices[0].delta for chunk in daemon.openai.chat.completions.create(**fields, stream=True)]
    assert "".join(call.function.arguments or "" for delta in deltas for call in delta.tool_calls or []) == arguments


BAD_SCHEMA = {"type": "json_schema", "json_schema": {"name": "bad", "schema": {"type": "strng"}}}


@pytest.mark.parametrize(
    ("fields", "kind", "cause"),
    [
        ({"model": "other"}, openai.NotFoundError, "other"),
        ({"messages": []}, openai.BadRequestError, "messages"),
        ({"n": 17}, openai.BadRequestError, "16"),
        ({"max_completion_tokens": 100_000}, openai.BadRequestError, "maximum context length"),
        (
            {"messages": [{"role": "user", "content": "word " * 10**6}]},
            openai.BadRequestError,
            "maximum context length",
        ),
        ({"response_format": BAD_SCHEMA, "stream": True}, openai.BadRequestError, "invalid JSON schema.*strng"),
    ],
)
def test_an_error_has_its_class_and_cause(daemon, fields, kind, cause):
    with pytest.raises(kind, match=cause) as caught:
        daemon.openai.chat.completions.create(**request(**fields))
    assert caught.value.type and caught.value.request_id


def test_a_wrong_key_is_refused(daemon):
    with pytest.raises(openai.AuthenticationError):
        replace(daemon, key="wrong").openai.chat.completions.create(**request())
