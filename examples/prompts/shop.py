"""What the examples share. They talk to OPENAI_BASE_URL, with the key OPENAI_API_KEY."""

import os
import secrets
from pathlib import Path

from openai import OpenAI
from openai.types.chat import ChatCompletionMessageParam as Message

__all__ = ["HANDBOOK", "INSTRUCTIONS", "Message", "ask"]

INSTRUCTIONS = Path(__file__).with_name("instructions.txt").read_text()
HANDBOOK = Path(__file__).with_name("handbook.txt").read_text()

CLIENT = OpenAI(
    base_url=os.environ.get("OPENAI_BASE_URL", "http://127.0.0.1:8000/v1"),
    api_key=os.environ.get("OPENAI_API_KEY", "none"),
)
MODEL = CLIENT.models.list().data[0].id
# A new salt makes each run of an example start cold. An application keeps its salt, or sends none.
SALT = secrets.token_hex(8)


def ask(label: str, messages: list[Message]) -> str:
    """Print how much of the prompt was reused, and return the answer."""
    reply = CLIENT.chat.completions.create(
        model=MODEL, messages=messages, max_completion_tokens=8, temperature=0, extra_body={"cache_salt": SALT}
    )
    usage = reply.to_dict()["usage"]
    assert isinstance(usage, dict)
    details = usage["prompt_tokens_details"]
    print(f"{label}: {details['cached_tokens']} of {usage['prompt_tokens']} reused ({details['cache_miss_reason']})")
    return reply.choices[0].message.content or ""
