import zlib


def locker(name: str) -> str:
    """Look up a person's locker code."""
    return f"{zlib.crc32(name.strip().lower().encode()) % 9000 + 1000}"


def right_code(completions, person):
    """1 if the episode ends by telling the user the code."""
    ends = [messages[-1] for messages in completions]
    return [locker(name) in end["content"] and "tool_calls" not in end for end, name in zip(ends, person, strict=True)]
