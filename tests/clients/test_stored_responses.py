"""Stored responses, through the official openai package."""

import openai
import pytest


def test_a_response_is_continued_referred_to_listed_and_deleted(daemon):
    responses = daemon.openai.responses
    brief = {"model": "smol", "max_output_tokens": 16, "temperature": 0}
    first = responses.create(input="My name is Ada.", **brief)
    *_, last_event = responses.create(input="What is my name?", previous_response_id=first.id, stream=True, **brief)
    second = last_event.response
    assert second.previous_response_id == first.id
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens
    assert responses.retrieve(first.id) == first

    by_reference = [
        {"role": "user", "content": "My name is Ada."},
        {"type": "item_reference", "id": first.output[0].id},
        {"role": "user", "content": "What is my name?"},
    ]
    again = responses.create(input=by_reference, store=False, **brief)
    assert again.usage.input_tokens_details.cached_tokens == second.usage.input_tokens - 1
    assert again.output_text == second.output_text

    responses.delete(first.id)
    with pytest.raises(openai.NotFoundError):
        responses.retrieve(first.id)
    with pytest.raises(openai.BadRequestError) as lost:
        responses.create(input="And now?", previous_response_id=first.id, **brief)
    assert lost.value.code == "previous_response_not_found"

    page = responses.input_items.list(second.id, limit=2)
    assert len(page.data) == 2
    assert [(item.type, item.role, item.content[0].type, item.content[0].text) for item in page] == [
        ("message", "user", "input_text", "What is my name?"),
        ("message", "assistant", "output_text", first.output_text),
        ("message", "user", "input_text", "My name is Ada."),
    ]
