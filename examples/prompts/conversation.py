"""A conversation that only grows reuses its turns and replies. One that drops its oldest turn does not."""

from shop import HANDBOOK, Message, ask

messages: list[Message] = []
for question in ["Hello", f"{HANDBOOK}\nWhen are you open?", "And on Monday?"]:
    messages.append({"role": "user", "content": question})
    messages.append({"role": "assistant", "content": ask("appended", messages)})

ask("oldest turn dropped", [*messages[2:], {"role": "user", "content": "Thanks"}])
