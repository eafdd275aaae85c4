"""Lists of files, data sets, and where the rows are kept."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import datasets
import pytest

import headway
from headway.config import settings
from headway.data import files
from headway.data.rows import Rows

REQUIRED = {"model": "m", "rewards": ["length"]}


def prompts(data, **options):
    rows = Rows(data, "prompt", **options)
    return [rows[n]["prompt"] for n in range(len(rows))]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "a.jsonl").write_text('{"prompt": "A"}')
    (tmp_path / "b b.csv").write_text("prompt\nB")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def from_file(folder, text):
    (folder / "job.toml").write_text(text)
    return settings.load(folder / "job.toml", REQUIRED)


def test_a_list_in_a_settings_file_names_files(folder, monkeypatch):
    monkeypatch.chdir("/")
    config = from_file(folder, 'data = ["a.jsonl", "b b.csv"]\neval.data = ["b b.csv", "b b.csv"]')
    assert (prompts(config.data), prompts(config.eval.data)) == (["A", "B"], ["B", "B"])
    with pytest.raises(headway.InputError, match=r'aa\.jsonl does not exist. Did you mean "a.jsonl"'):
        prompts(from_file(folder, 'data = ["aa.jsonl"]').data)


def test_a_list_that_names_no_file_is_still_prompts(folder):
    asked = ["Explain a.jsonl", "1/2", "2*3", "*", "?", "x" * 5000]
    assert prompts(from_file(folder, f"data = {json.dumps(asked)}").data) == asked


def test_in_python_paths_are_files_and_strings_are_prompts_with_a_warning(folder):
    assert prompts(settings.load(None, REQUIRED | {"data": [Path("a.jsonl"), "b b.csv"]}).data) == ["A", "B"]
    rows = Rows(settings.load(None, REQUIRED | {"data": ["a.jsonl"]}).data, "prompt")
    assert rows[0] == {"prompt": "a.jsonl"}
    assert "give a list of pathlib.Path" in rows.store.summary.warnings[0]


def test_a_file_that_adds_nothing_is_named(folder):
    (folder / "empty.txt").touch()
    empty, light = Rows({"a.jsonl": 1, "empty.txt": 1, "b b.csv": 0.5}, "prompt").store.summary.warnings
    assert "empty.txt has no rows" in empty
    assert "b b.csv has too few rows for a weight of 0.5" in light


def test_a_hub_data_set_loads_where_torch_is_banned(tmp_path):
    """`datasets` treats a folder of files as it does a repository on the hub."""
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "test.jsonl").write_text('{"prompt": "A"}')
    program = (
        "import sys; sys.modules['torch'] = None; from headway.data.rows import Rows;"
        "print(Rows('hf:set@test', 'prompt')[0], sys.modules['torch'])"
    )
    environment = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.stdout == "{'prompt': 'A'} None\n", done.stderr


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hf:a/b:main@test[:5]", {"path": "a/b", "name": "main", "split": "test[:5]"}),
        ("hf://datasets/a/b", {"path": "a/b", "split": "train"}),
        ("hf://datasets/a/b@v1/c/*.csv", {"path": "a/b", "revision": "v1", "data_files": "c/*.csv", "split": "train"}),
    ],
)
def test_a_hub_name_is_taken_apart(monkeypatch, name, expected):
    asked = {}

    def load_dataset(path, name=None, **options):
        asked.update(options, path=path, name=name)
        return datasets.Dataset.from_list([{"prompt": "A"}])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert prompts(settings.load(None, REQUIRED | {"data": name}).data) == ["A"]
    assert {key: value for key, value in asked.items() if value} == expected


def test_the_errors_of_datasets_are_explained(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "home")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    (tmp_path / "set").mkdir()
    (tmp_path / "set" / "train.jsonl").write_text('{"prompt": "A"}\n{"prompt": ')
    with pytest.raises(headway.InputError, match="set cannot be loaded"):
        prompts(f"hf:{tmp_path}/set")
    with pytest.raises(headway.InputError, match=r"or files, as in .*set/\*\.jsonl"):
        prompts(f"{tmp_path}/set")


@pytest.mark.parametrize("length", [1, 100_000])
def test_a_full_temporary_folder_is_named(monkeypatch, length):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("w+b"))  # noqa: SIM115
    with pytest.raises(headway.InputError, match=r"No space left on device.*set TMPDIR"):
        Rows(["x" * length], "prompt")


def test_files_are_read_again_only_if_they_or_the_cache_have_changed(folder, monkeypatch):
    reads, read = [], files.read
    monkeypatch.setattr(files, "read", lambda source, *rest: reads.append(source.name) or read(source, *rest))
    first, second = (Rows("a.jsonl", "prompt", cache=folder / "cache") for _ in range(2))
    assert len(reads) == 1
    assert (second[0], second.digest, second.where(0)) == (first[0], first.digest, "a.jsonl, line 1")

    for number, suffix in enumerate([".npz", ".pickles"], 2):
        os.truncate(first.store.path.with_suffix(suffix), 10)
        assert (prompts("a.jsonl", cache=folder / "cache"), len(reads)) == (["A"], number)

    first.store.path.write_bytes(first.store.path.read_bytes().replace(b"A", b"Z"))
    with pytest.raises(headway.InputError, match="is damaged"):
        prompts("a.jsonl", cache=folder / "cache")
    assert prompts("a.jsonl", cache=folder / "cache") == ["A"]

    before = (folder / "a.jsonl").stat()
    (folder / "a.jsonl").write_text('{"prompt": "C"}')
    os.utime(folder / "a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))  # as `cp -p` and rsync do
    assert prompts("a.jsonl", cache=folder / "cache") == ["C"]


def test_messages_in_a_csv_from_pandas_are_messages(folder):
    said = [{"role": "user", "content": 'It\'s "1+1"?\n'}]
    datasets.Dataset.from_list([{"prompt": "x"}]).to_pandas().assign(prompt=[said]).to_csv("pandas.csv")
    assert prompts("pandas.csv") == [said]
    Path("cut.csv").write_text("prompt\n\"[{'role': 'user', 'content': 'a'} ...\"")
    with pytest.raises(headway.InputError, match="neither JSON nor a Python list"):
        prompts("cut.csv")


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        ("prompt,image_path\nA,0.png\nB,1.png", 'line 2 seems to have a picture, video or sound in "image_path"'),
        ("prompt,n\nA,1\nprompt,n\nB,2", "line 3, repeats the header"),
        ("prompt,image_size,source\nA,large,0.png", None),
    ],
)
def test_what_is_probably_a_mistake_is_warned_of_once(folder, text, warning):
    Path("rows.csv").write_text(text)
    warnings = Rows("rows.csv", "prompt").store.summary.warnings
    assert [warning in said for said in warnings] == [True] * bool(warning)
