"""/v1/responses against the types and the stream accumulator of OpenAI's client."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel, TypeAdapter

EVENT = TypeAdapter(ResponseStreamEvent)
FLAG = {"type": "object", "properties": {"on": {"type": "boolean"}}, "required": ["on"], "additionalProperties": False}
SET = {"type": "function", "name": "set", "parameters": FLAG, "strict": True}
TOOLS = [{"type": "namespace", "name": "lights", "description": "The lights.", "tools": [SET]}, {"type": "web_search"}]
CASES = {
    "text": ({"include": ["message.output_text.logprobs"], "top_logprobs": 2, "metadata": {"run": "1"}}, "message"),
    "cut": ({"max_output_tokens": 2, "reasoning": {"effort": "low"}}, "message"),
    "call": ({"tools": TOOLS, "tool_choice": {"type": "function", "name": "set"}}, "function_call"),
    "custom": ({"tools": [{"type": "custom", "name": "say"}], "tool_choice": "required"}, "custom_tool_call"),
}
QUESTION = {"model": "smol", "instructions": "Answer in one sentence.", "input": "What is the capital of France?"}


class Capital(BaseModel):
    is_paris: bool


@pytest.mark.parametrize(("more", "kind"), CASES.values(), ids=CASES)
def test_every_body_and_event_has_the_clients_own_type(daemon, more, kind):
    """The client itself builds its objects without checking them."""
    fields = QUESTION | {"temperature": 0, "max_output_tokens": 40} | more
    whole = Response.model_validate_json(daemon.openai.responses.with_raw_response.create(**fields).text, strict=True)
    assert [item.type for item in whole.output] == [kind]

    with daemon.openai.responses.with_streaming_response.create(**fields, stream=True) as stream:
        lines = [line.removeprefix("data: ") for line in stream.iter_lines() if line.startswith("data: ")]
    events = [EVENT.validate_json(line, strict=True) for line in lines]
    assert events[-1].type == f"response.{whole.status}"
    assert events[-1].response.output_text == whole.output_text


def test_the_accumulator_builds_text_and_calls(daemon):
    with daemon.openai.responses.stream(**QUESTION, temperature=0) as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.output_text.delta"]
        assert snapshots[-1] == stream.get_final_response().output_text == "The capital of France is Paris."

    with daemon.openai.responses.stream(**QUESTION, temperature=0, tools=TOOLS, tool_choice="required") as stream:
        snapshots = [event.snapshot for event in stream if event.type == "response.function_call_arguments.delta"]
        [call] = stream.get_final_response().output
    assert (call.namespace, call.name, call.parsed_arguments) == ("lights", "set", json.loads(snapshots[-1]))


def test_a_schema_is_enforced(daemon):
    assert isinstance(daemon.openai.responses.parse(**QUESTION, text_format=Capital).output_parsed, Capital)


def test_a_forced_hosted_tool_is_refused(daemon):
    with pytest.raises(openai.BadRequestError) as refusal:
        daemon.openai.responses.create(**QUESTION, tools=TOOLS, tool_choice={"type": "web_search_preview"})
    assert (refusal.value.code, refusal.value.param) == ("unsupported_parameter", "tool_choice")
