"""A line that changes costs everything after it, so it belongs at the end."""

from shop import INSTRUCTIONS, Message, ask

QUESTION: Message = {"role": "user", "content": "Are you open?"}

for time in ["09:15", "16:40"]:
    ask("time first", [{"role": "system", "content": f"It is {time}.\n{INSTRUCTIONS}"}, QUESTION])
for time in ["09:15", "16:40"]:
    ask("time last", [{"role": "system", "content": f"{INSTRUCTIONS}It is {time}."}, QUESTION])
