"""Two ways to grade a query by running it. The first has a hole, which docs/tutorial.md finds."""

import re
from collections import Counter

from shop import run


def rows_of(reply):
    """Run the query in a reply, which may be in a code block."""
    block = re.search(r"```(?:sql)?(.*?)(```|$)", reply, re.S)
    return run(block[1] if block else reply) or []


def finds_the_rows(completions, query):
    """1 if the result has every row that was asked for."""
    return [
        float(Counter(rows_of(reply)) >= Counter(run(right))) for reply, right in zip(completions, query, strict=True)
    ]


def only_the_rows(completions, query):
    """1 if it has those rows and no others."""
    return [
        float(Counter(rows_of(reply)) == Counter(run(right))) for reply, right in zip(completions, query, strict=True)
    ]
