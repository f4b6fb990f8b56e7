"""Granite 4.0 chooses a tool by itself, under its own template, and answers with the tool's result."""

import json

RESULT = json.dumps({"temperature_celsius": 23, "sky": "cloudy"})


def question(city):
    return {"role": "user", "content": f"What is the weather in {city} right now?"}


def one_string(name):
    return {"type": "object", "properties": {name: {"type": "string"}}, "required": [name]}


TOOLS = [
    ("get_stock_price", "Gives a share's price.", one_string("ticker")),
    ("get_weather", "Gives the current weather in a city.", one_string("city")),
]


def test_openai(granite_daemon):
    functions = [{"name": name, "description": text, "parameters": schema} for name, text, schema in TOOLS]
    tools = [{"type": "function", "function": function} for function in functions]

    def ask(*messages):
        create = granite_daemon.openai.chat.completions.create
        return create(model="smol", messages=messages, tools=tools, temperature=0, max_tokens=64)

    first = ask(question("Lisbon"))
    called = first.choices[0]
    assert called.finish_reason == "tool_calls"
    assert not called.message.content
    [call] = called.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Lisbon"})

    second = ask(question("Lisbon"), called.message, {"role": "tool", "tool_call_id": call.id, "content": RESULT})
    answered = second.choices[0]
    assert answered.finish_reason == "stop"
    assert "23" in answered.message.content
    # The call is reused too, but for its end token, which was never computed.
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_anthropic_streamed(granite_daemon):
    tools = [{"name": name, "description": text, "input_schema": schema} for name, text, schema in TOOLS]

    def ask(*messages):
        fields = {"model": "smol", "tools": tools, "max_tokens": 64, "extra_body": {"temperature": 0}}
        with granite_daemon.anthropic.messages.stream(messages=messages, **fields) as stream:
            return stream.get_final_message()

    first = ask(question("Oslo"))
    assert first.stop_reason == "tool_use"
    [call] = first.content
    assert (call.name, call.input) == ("get_weather", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
    called = {"role": "assistant", "content": first.content}
    second = ask(question("Oslo"), called, {"role": "user", "content": [result]})
    assert second.stop_reason == "end_turn"
    [answer] = second.content
    assert "23" in answer.text
    first_tokens = first.usage.input_tokens + first.usage.cache_read_input_tokens + first.usage.output_tokens
    assert second.usage.cache_read_input_tokens == first_tokens - 1
