"""Write docs/settings.md from the schema: `make docs`."""

import json
from pathlib import Path

from headway.config import settings
from headway.config.config import Config

INTRODUCTION = """# Settings

`make docs` writes this page from the schema. A setting is a TOML key, a dotted flag (`--optimizer.lr 1e-5`) and a
keyword of `headway.train` (`optimizer={"lr": 1e-5}` or `optimizer=headway.Optimizer(lr=1e-5)`). Flags and keywords
win over the file. Paths in a file are relative to that file.
"""


def section(title, table):
    lines = [f"\n## {title}\n\n{table.__doc__}\n\n| setting | default | meaning |\n|---|---|---|"]
    for name, info in table.model_fields.items():
        if info.description:
            plain = info.default not in (None, [], {}) and name != "out"
            default = "required" if info.is_required() else f"`{json.dumps(info.default)}`" if plain else ""
            lines.append(f"| `{name}` | {default} | {' '.join(info.description.split())} |")
    return "\n".join(lines) + "\n"


def page():
    tables = {f"`{name}`": inner for name, info in settings.fields() if (inner := settings.table_of(info))}
    return INTRODUCTION + "".join(section(*entry) for entry in ({"Top level": Config} | tables).items())


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page())
