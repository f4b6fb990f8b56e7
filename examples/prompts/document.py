"""A document is reused only after the same beginning, so the question follows it."""

from shop import HANDBOOK, ask

QUESTIONS = ["When are you open?", "How much is a puncture?"]

for question in QUESTIONS:
    ask("question first", [{"role": "user", "content": f"{question}\n\n{HANDBOOK}"}])
for question in QUESTIONS:
    ask("document first", [{"role": "user", "content": f"{HANDBOOK}\n{question}"}])
