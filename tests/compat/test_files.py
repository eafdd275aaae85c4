"""Files as people save them give the same rows as a clean one, or a message that names the cause and the line."""

import csv
import gzip
import io
import json
import re

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import headway
from headway.config import documents, settings
from headway.data.rows import Rows

ROWS = [
    {"prompt": "Café, or “thé”?", "right_answer": "007"},
    {"prompt": 'Two\nlines; "quoted"', "right_answer": "1.50"},
    {"prompt": "Third", "right_answer": "NA"},
]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(delimiter=",", header=("prompt", "right_answer")):
    csv.writer(text := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [header, *(r.values() for r in ROWS)]
    )
    return text.getvalue()


TEXTS = {
    "a.jsonl": JSONL,
    "lines.json": JSONL,
    "blank.JSONL": "\n" + JSONL.replace("}\n", "}\n \n"),
    "array.json": json.dumps(ROWS, indent=1, ensure_ascii=False),
    "a.csv": table(),
    "a.tsv": table("\t"),
    "semicolons.csv": table(";"),
    "title.csv": "Questions, round 2\n,\n" + table() + ",\n\n",
    "hint.csv": "sep=;\n" + table(";"),
    "spaced.csv": table().replace(",right", ", right").replace('",', '", ').replace(",NA", ", NA"),
    "headers.csv": table(header=(" Prompt", "Right Answer ")),
}
SAVED = {
    "utf-8": str.encode,
    "a mark and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
}


def read(data, column="prompt", dialect="plain"):
    rows = Rows(data if isinstance(data, dict | list) else str(data), column, dialect=dialect)
    return [rows[n] for n in range(len(rows))], rows.digest


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("name", TEXTS)
def test_any_form_gives_the_clean_rows(tmp_path, name, saved):
    (path := tmp_path / (name + ".gz" * (saved == "gzip"))).write_bytes(SAVED[saved](TEXTS[name]))
    assert read(path) == (ROWS, read(ROWS)[1])


def test_parquet_saved_data_sets_globs_and_text(tmp_path):
    for number, row in enumerate(ROWS):
        pq.write_table(pa.Table.from_pylist([row]), tmp_path / f"part-{number}.parquet")
    datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS)).save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "part-*.parquet") == read(tmp_path / "saved" / "train") == read(ROWS)
    with pytest.raises(headway.InputError, match="has the splits train"):
        read(tmp_path / "saved")
    (tmp_path / "a.txt").write_text("One\n\n Two \n")
    assert read(tmp_path / "a.txt") == read(["One", " Two "])


def test_a_mixture_repeats_and_thins(tmp_path):
    (tmp_path / "a.txt").write_text("a\n")
    (tmp_path / "b.txt").write_text("1\n2\n3\n4\n")
    (tmp_path / "job.toml").write_text('model = "m"\nrewards = ["length"]\ndata = { "a.txt" = 2, "b.txt" = 0.5 }')
    rows = Rows(settings.load(tmp_path / "job.toml", {}).data, "prompt")
    assert [rows[n]["prompt"] for n in range(len(rows))] == ["a", "a", "2", "4"]
    assert rows.where(3) == f"{tmp_path}/b.txt, line 4"


def test_a_held_out_share_shares_no_prompt():
    train, held_out = (
        {rows[n]["prompt"] for n in range(len(rows))}
        for rows in Rows([str(n % 50) for n in range(200)], "prompt").split(0.2)
    )
    assert (len(train), len(held_out), train & held_out) == (40, 10, set())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt,answer\nOne,1\nTwo\n", 'line 3, has no cell for "answer"'),
        ("a.csv", b"\n", "is empty"),
        ("a.csv", b"prompt,answer\nOne,1\nTwo, or three,2\n", "line 3, has 3 cells under 2 headers"),
        ("a.csv", b'prompt\nfine\n"never closed\nmore\n', "line 3: unexpected end of data"),
        ("a.csv", b"Question;Answer\na;b\n", "Its columns are: question, answer"),
        ("a.csv", b"prompt,Prompt\na,b\n", 'two columns called "prompt"'),
        ("a.jsonl", '{"prompt": "é"}\n'.encode() + '{"prompt": "é"}\n'.encode("cp1252"), "line 2, is not UTF-8"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": }\n]', "line 3, is not valid JSON"),
        ("a.json", b'[\n{"prompt": "a"},\n{"prompt": 3}]', 'line 3: "prompt" is 3'),
        ("a.json", b'[{"prompt": "a"}', "is not valid JSON"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-20], "cannot be read"),
        ("a.parquet", b"PAR1", "cannot be read"),
        ("a.jsonl", b'{"prompt": "a", "x": ' + b"[" * 200 + b"]" * 200 + b"}", "nested too deeply"),
        ("a.jsonl", b'{"messages": []}', 'data_dialect = "swift"'),
    ],
    ids=range(14),
)
def test_an_ambiguous_file_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(headway.InputError, match=re.escape(message)):
        read(tmp_path / name)


def test_ms_swifts_shapes():
    said = [("system", "Be kind"), ("user", "a"), ("assistant", "b"), ("user", "c")]
    expected = [{"role": role, "content": content} for role, content in said]
    turns = [{"from": who, "value": text} for who, text in zip(["human", "gpt"] * 2, "abcd", strict=True)]
    rows = [
        {"messages": [*expected, {"role": "assistant", "content": "d"}]},
        {"system": "Be kind", "conversations": turns},
        {"system": "Be kind", "history": [["a", "b"]], "problem": "c"},
    ]
    assert [row["prompt"] for row in read(rows, dialect="swift")[0]] == [expected] * 3


@pytest.mark.parametrize("saved", SAVED)
def test_settings_in_toml_or_yaml_however_saved(tmp_path, saved):
    texts = {
        "job.toml": 'model = "m"\ndata = "é.csv"\nrewards = ["exact"]\n'
        '[sampling]\nstop = ["007", "no"]\n[optimizer]\nlr = 1e-4\n',
        "job.YAML": "model: m\ndata: é.csv\nrewards: [exact]\nsampling:\n  stop: [007, no]\noptimizer: {lr: 1e-4}\n",
    }
    for name, text in texts.items():
        (tmp_path / name).write_bytes(SAVED[saved](text))
        config = settings.load(tmp_path / name, {})
        assert (config.data, config.sampling.stop, config.optimizer.lr) == (f"{tmp_path}/é.csv", ["007", "no"], 1e-4)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "a0: &a0 [1, 1]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)),
            "over 100,000 values",
        ),
        ("a: &a [*a]", "nested over 100"),
        ("steps: 1\nsteps: 2", "gives steps twice"),
        ("model: !!python/object/apply:os.getcwd []", "not valid YAML"),
    ],
    ids=range(4),
)
def test_odd_yaml_is_refused(tmp_path, text, message):
    (tmp_path / "job.yaml").write_text(text)
    with pytest.raises(headway.InputError, match=message):
        settings.load(tmp_path / "job.yaml", {})


def test_yaml_keeps_what_only_looks_like_a_number_a_date_or_a_flag():
    text = "a: [007, 0x1f, 2024-01-31, no, on, 12:30, =]\nb: [7, -1_000, 1e-4, .5, true, ~]"
    assert documents.parse_yaml(text, "job") == {
        "a": ["007", "0x1f", "2024-01-31", "no", "on", "12:30", "="],
        "b": [7, -1000, 1e-4, 0.5, True, None],
    }


def test_a_json_array_may_hold_what_python_writes_and_end_in_a_comma(tmp_path):
    (tmp_path / "a.json").write_text(f'[\n"a",\n\n{{"prompt": "b, ]", "x": Infinity, "n": {10**30}}},\n]\n')
    rows = Rows(str(tmp_path / "a.json"), "prompt")
    assert rows[1] == {"prompt": "b, ]", "x": float("inf"), "n": 10**30}
    assert (len(rows), rows.where(1)) == (2, f"{tmp_path}/a.json, line 4")
