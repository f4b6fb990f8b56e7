import base64
import io
import json
from pathlib import Path

import openai
import pytest
from PIL import Image

FIXTURES = Path(__file__).with_name("fixtures")
HOUSE = (FIXTURES / "house.png").read_bytes()
EXPECTED = json.loads((FIXTURES / "house.json").read_text())
BEFORE = {"type": "text", "text": "Look at this."}
ROWS = 64


def encode(picture, kind):
    file = io.BytesIO()
    picture.save(file, kind)
    return file.getvalue()


def data_url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def ask(daemon, url, question=EXPECTED["question"], **fields):
    content = [BEFORE, {"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}]
    fields = {"max_tokens": 1, "temperature": 0} | fields
    return daemon.openai.chat.completions.create(
        model="smol", messages=[{"role": "user", "content": content}], **fields
    )


@pytest.fixture(scope="module")
def first(vision_daemon):
    return ask(vision_daemon, data_url(HOUSE), max_tokens=len(EXPECTED["steps"]), logprobs=True, top_logprobs=8)


def test_log_probabilities_agree_with_transformers(first):
    assert first.usage.prompt_tokens == EXPECTED["prompt_tokens"]
    for step, expected in zip(first.choices[0].logprobs.content, EXPECTED["steps"], strict=True):
        scores = {each.token: each.logprob for each in step.top_logprobs}
        assert {token: scores[token] for token in expected} == pytest.approx(expected, abs=0.1)


def tower_ticks(daemon):
    """The processor time of the tower's thread, which stands still while that thread sleeps."""
    stats = (file.read_text().split() for file in Path(f"/proc/{daemon.pid}/task").glob("*/stat"))
    return next(int(fields[13]) for fields in stats if fields[1] == "(vision)")


def test_the_same_image_hits_through_either_api_and_skips_the_tower(vision_daemon, first):
    ticks = tower_ticks(vision_daemon)
    again = ask(vision_daemon, data_url(HOUSE), "Which colour is the roof?").usage.prompt_tokens_details
    assert again.cached_tokens > ROWS
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(HOUSE).decode()}
    content = [BEFORE, {"type": "image", "source": source}, {"type": "text", "text": EXPECTED["question"]}]
    reply = vision_daemon.anthropic.messages.create(
        model="smol", max_tokens=1, messages=[{"role": "user", "content": content}]
    )
    assert reply.usage.cache_read_input_tokens == first.usage.prompt_tokens - 1
    assert tower_ticks(vision_daemon) == ticks > 0


@pytest.mark.parametrize("change", ["mirrored", "reshaped"])
def test_another_image_misses_and_the_text_before_it_hits(vision_daemon, first, change):
    house = Image.open(io.BytesIO(HOUSE))
    if change == "mirrored":
        file = encode(house.transpose(Image.Transpose.FLIP_LEFT_RIGHT), "webp")
    else:
        file = encode(Image.frombytes("RGB", house.size[::-1], house.tobytes()), "png")
    usage = ask(vision_daemon, data_url(file)).usage
    assert usage.prompt_tokens == first.usage.prompt_tokens
    # <|im_start|> User : Look at this . <fake_token_around_image> <global-img>
    assert (usage.prompt_tokens_details.cached_tokens, usage.prompt_tokens_details.cache_miss_reason) == (9, "media")


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (data_url(HOUSE[:-200]), "image 1 cannot be used: it is corrupt"),
        (data_url(encode(Image.new("1", (8000, 8000)), "png")), "50 megapixels"),
        ("https://example.invalid/house.png", "fetches nothing"),
    ],
    ids=["corrupt", "bomb", "remote"],
)
def test_an_image_that_cannot_be_used_gets_its_cause(vision_daemon, url, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        ask(vision_daemon, url)


def test_a_template_that_raises_gets_its_cause(vision_daemon):
    with pytest.raises(openai.BadRequestError, match="chat template refused the conversation: not today"):
        ask(vision_daemon, data_url(HOUSE), extra_body={"chat_template_kwargs": {"refusal": "not today"}})
