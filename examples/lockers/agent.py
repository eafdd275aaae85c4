"""The same episode, written with the openai client."""

import json

from openai import AsyncOpenAI
from tools import locker

PARAMETERS = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
TOOLS = [{"type": "function", "function": {"name": "locker", "description": locker.__doc__, "parameters": PARAMETERS}}]


async def run(task, base_url, api_key):
    messages = task["prompt"]
    async with AsyncOpenAI(base_url=base_url, api_key=api_key) as client:
        for _ in range(2):
            reply = (
                (await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS))
                .choices[0]
                .message
            )
            if not reply.tool_calls:
                return locker(task["person"]) in reply.content
            messages.append(reply)
            for call in reply.tool_calls:
                name = json.loads(call.function.arguments).get("name", "")
                messages.append({"role": "tool", "tool_call_id": call.id, "content": locker(str(name))})
    return 0.0
