def coverage(completions, facts):
    """The share of the post's facts that the summary names."""
    return [sum(fact in text for fact in own) / len(own) for text, own in zip(completions, facts, strict=True)]
