"""A made-up shop in SQLite, and questions about it. `python examples/sql/shop.py` writes the data beside this file."""

import functools
import json
import random
import sqlite3
from pathlib import Path

# The values that each column takes. The names are terse, as they are in real databases.
TABLES = {
    "items": {
        "kind": ["lamp", "chair", "desk", "shelf", "rug", "clock", "vase", "bed"],
        "hue": ["red", "blue", "green", "black", "white", "grey", "pink", "brown"],
        "cost": range(5, 100),
        "qty": range(5, 100),
    },
    "parcels": {
        "dest": ["Oslo", "Lima", "Cairo", "Kyoto", "Perth", "Quito", "Dakar", "Turin"],
        "via": ["air", "rail", "road", "sea"],
        "kg": range(5, 100),
        "days": range(5, 100),
    },
}
# How a question names a column, and a condition on it.
COLUMNS = {
    "kind": ["kind", "type"],
    "hue": ["colour", "shade"],
    "cost": ["price", "cost"],
    "qty": ["stock", "quantity"],
    "dest": ["destination", "city"],
    "via": ["transport", "route"],
    "kg": ["weight", "mass"],
    "days": ["duration", "delivery time"],
}
CONDITIONS = {
    "kind = '{}'": ["that are a {}", "sold as a {}"],
    "hue = '{}'": ["that are {}", "painted {}"],
    "cost > {}": ["that cost more than {}", "dearer than {}"],
    "cost < {}": ["that cost less than {}", "cheaper than {}"],
    "qty > {}": ["with over {} in stock", "with more than {} left"],
    "qty < {}": ["with under {} in stock", "with fewer than {} left"],
    "dest = '{}'": ["going to {}", "bound for {}"],
    "via = '{}'": ["sent by {}", "that travel by {}"],
    "kg > {}": ["heavier than {}", "that weigh over {}"],
    "kg < {}": ["lighter than {}", "that weigh under {}"],
    "days > {}": ["slower than {} days", "that take over {} days"],
    "days < {}": ["faster than {} days", "that take under {} days"],
}
QUESTIONS = ["List the {} of {}.", "What is the {} of {}?", "Show the {} of {}.", "I need the {} of {}."]
SIZES = {"examples": 96, "train": 2000, "easy": 100, "hard": 100}


@functools.cache
def database():
    """Return the shop. It allows nothing but reading, since it runs what the model wrote."""
    chance, db = random.Random(0), sqlite3.connect(":memory:")
    for table, columns in TABLES.items():
        db.execute(f"CREATE TABLE {table} (id, {', '.join(columns)})")
        rows = [(number, *map(chance.choice, columns.values())) for number in range(400)]
        db.executemany(f"INSERT INTO {table} VALUES (?, ?, ?, ?, ?)", rows)
    reading = (sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION)
    db.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in reading else sqlite3.SQLITE_DENY)
    db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10_000)
    return db


def run(query):
    """Return a query's rows, or None if it fails or takes too long."""
    database().set_progress_handler(lambda: True, 200_000)
    try:
        return database().execute(query).fetchall()
    except (sqlite3.Error, ValueError):
        return None


def question(chance, conditions):
    table = chance.choice(list(TABLES))
    wanted, *filtered = chance.sample(list(TABLES[table]), 1 + conditions)
    tests, words = [], []
    for column in filtered:
        test = chance.choice([test for test in CONDITIONS if test.startswith(column)])
        values = TABLES[table][column]
        value = chance.choice(values[15:-15] if isinstance(values, range) else values)
        tests.append(test.format(value))
        words.append(chance.choice(CONDITIONS[test]).format(value))
    which = f"{table} {' and '.join(words)}" if words else f"all {table}"
    where = f" WHERE {' AND '.join(tests)}" if tests else ""
    return {
        "prompt": chance.choice(QUESTIONS).format(chance.choice(COLUMNS[wanted]), which),
        "query": f"SELECT {wanted} FROM {table}{where}",
        "table": table,
    }


def write(folder):
    """Write each set. No query is in two of them, apart from the few with no condition, which are not held out."""
    chance, seen = random.Random(0), set()
    conditions = {"easy": [1], "hard": [2], "examples": [0, 1, 1, 1, 2, 2], "train": [1, 2]}
    for name, counts in conditions.items():
        rows = []
        while len(rows) < SIZES[name]:
            row = question(chance, chance.choice(counts))
            if row["query"] not in seen and run(row["query"]):
                rows.append(row)
        seen |= {row["query"] for row in rows if "WHERE" in row["query"]}
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    write(Path(__file__).parent)
