"""Text opens right, or the user is told which encoding was guessed and how to name another."""

import json

import pytest

import headway
from headway.config import settings
from headway.data.rows import Rows

FORMS = {
    "a.jsonl": lambda text: json.dumps({"prompt": text}, ensure_ascii=False) + "\n",
    "a.csv": lambda text: f"prompt,answer\n{text},1\n",
    "late.txt": lambda text: "What is two and two?\n" * 300 + text,
}


def last_prompt(path, text, saved_as, **options):
    path.write_bytes(FORMS[path.name](text).encode(saved_as))
    rows = Rows(str(path), "prompt", **options)
    return rows[len(rows) - 1]["prompt"], rows.store.summary.warnings


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize(
    ("text", "encoding", "said"),
    [
        ("你好", "gbk", "GBK"),
        ("こんにちは", "shift_jis", "Shift JIS"),
        ("A naïve café owner", "cp1252", "Windows-1252"),
        ("£5 ÷ 2 × 3", "cp1252", "Windows-1252"),
        ("Größe", "cp1252", "Windows-1252"),
    ],
)
def test_a_guess_is_right_and_is_named(tmp_path, name, text, encoding, said):
    prompt, (warning,) = last_prompt(tmp_path / name, text, encoding)
    assert prompt == text
    assert f"guessed: {said}" in warning


@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["Dzień 上", "<meta charset=gbk> é", "a+AGE-b"])
def test_unicode_needs_no_remark(tmp_path, name, text, encoding):
    assert last_prompt(tmp_path / name, text, encoding) == (text, [])


@pytest.mark.parametrize(("text", "encoding"), [("Dzień dobry", "cp1250"), ("Привет", "cp1251")])
def test_a_wrong_guess_shows_its_text_and_the_setting_corrects_it(tmp_path, text, encoding):
    prompt, (warning,) = last_prompt(tmp_path / "a.csv", text, encoding)
    assert prompt in warning
    assert "data_encoding" in warning
    assert last_prompt(tmp_path / "a.csv", text, encoding, encoding=encoding) == (text, [])


def test_a_named_encoding_that_does_not_fit_is_remarked_on(tmp_path):
    _, (warning,) = last_prompt(tmp_path / "a.csv", "Dzień", "utf-8", encoding="cp1250")
    assert "looks like UTF-8" in warning
    with pytest.raises(headway.InputError, match="line 301, is not UTF-8"):
        last_prompt(tmp_path / "late.txt", "Dzień dobry", "cp1250", encoding="utf-8")


def test_a_guess_at_a_settings_file_is_named(tmp_path, caplog):
    (tmp_path / "job.toml").write_bytes('model = "m"\ndata = "é.csv"\nrewards = ["exact"]'.encode("cp1252"))
    assert settings.load(tmp_path / "job.toml", {}).data.endswith("é.csv")
    assert "guessed: Windows-1252" in caplog.text
