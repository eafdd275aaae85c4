"""How a process's failure is put into words."""

import traceback

import pydantic
import pytest

from headway.runtime.process.faults import Fault


def said(output):
    return str(Fault(role="sampler", pid=1, kind="died", doing="starting", seconds=0, exit_code=1, output=output))


def test_the_last_words_are_the_whole_of_an_error_that_has_several_lines():
    with pytest.raises(pydantic.ValidationError) as raised:
        pydantic.create_model("Engine", max_model_len=(int, ...))(max_model_len="long")
    words = said("".join(traceback.format_exception(raised.value)))
    assert "max_model_len Input should be a valid integer" in words
    assert "Traceback" not in words


def test_with_no_error_near_the_end_they_are_the_last_line():
    assert said("OSError: retrying\n" + "loading\n" * 20 + "no such flag\n").endswith("Its last words: no such flag")
    assert said("").endswith("while starting.")
