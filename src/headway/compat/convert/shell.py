"""Split a pasted command or script into words. Variables that it sets itself are filled in; nothing is run."""

from __future__ import annotations

import itertools
import re
import shlex

from headway.errors import InputError

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)=(.*)", re.S)
_VARIABLE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::?[-=]([^{}]*))?\})")
_REDIRECTION = re.compile(r"(?<!\S)(?:\d?>&\d|(?:&|\d)?>>? *[^\s\"']+)(?=\s|$)")
_CONTINUATION = re.compile(r"\\[ \t]*\n(?:[ \t]*#.*\n)*")  # a line's last backslash, and any comment lines after it
_SEPARATORS = (";", "&", "&&", "|", "||", "|&")
_LONGEST_WORD = 100_000


def command(text: str, program: str) -> tuple[list[str], dict[str, str]]:
    """Return the words after the first that matches `program`, and the variables set by then."""
    variables: dict[str, str] = {}
    for words in _statements(text):
        if words[:1] == ["export"]:
            words = words[1:]
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            name, value = assignment.groups()
            variables[name] = _expand(value, variables)
            words = words[1:]
        for at, word in enumerate(words):
            if re.search(program, word):
                arguments = [argument for argument in words[at + 1 :] if argument not in ("$@", "${@}")]
                return [_expand(argument, variables) for argument in arguments], variables
    raise InputError("The training command is not in this text. Paste the whole command.")


def _expand(word: str, variables: dict[str, str]) -> str:
    """Fill in `$NAME`, `${NAME}` and `${NAME:-default}`. A variable with no value and no default stays as written."""

    def value(match: re.Match[str]) -> str:
        bare_name, braced_name, default = match.groups()
        return variables.get(bare_name or braced_name, match[0] if default is None else default)

    expanded = _VARIABLE.sub(value, word)
    if len(expanded) > _LONGEST_WORD:
        raise InputError(f"A variable in the script grows past {_LONGEST_WORD:,} characters.")
    return expanded


def _statements(text: str) -> list[list[str]]:
    """Return the words of each statement, without comments and redirections."""
    text = text.replace("\r\n", "\n").replace("\xa0", " ")
    text = _CONTINUATION.sub(" ", text)
    statements: list[list[str]] = []
    unfinished = ""
    for line in text.split("\n")[:5000]:
        if not unfinished and line.lstrip().startswith("#"):
            continue
        try:
            words = _words(unfinished + line)
        except ValueError:  # a quoted text goes on
            unfinished += line + "\n"
            if len(unfinished) > _LONGEST_WORD:
                break
        else:
            statements += [list(run) for _, run in itertools.groupby(words, lambda word: word in _SEPARATORS)]
            unfinished = ""
    if unfinished:
        raise InputError(f"A quotation mark is never closed, from: {unfinished[:60]!r}")
    return statements


def _words(line: str) -> list[str]:
    """Return the words up to a comment. Raises ValueError if a quotation mark is still open."""
    lexer = shlex.shlex(_REDIRECTION.sub(" ", line), posix=True, punctuation_chars=";&|")
    lexer.whitespace_split = True
    lexer.commenters = ""  # a # inside a word is no comment
    return list(itertools.takewhile(lambda word: not word.startswith("#"), lexer))
