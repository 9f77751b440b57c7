"""Finds the commands in a shell script by reading it. Nothing in it is ever run."""

import re
from collections.abc import Iterator

from fvtrain import UsageError
from fvtrain_plugins.importing.draft import Unresolved

MOST_WORDS, LONGEST_WORD = 10_000, 100_000
_EXPANSION = r"\$\((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+\)|\$\{[^}]*+\}|`[^`]*+`"
_QUOTED = rf"""'[^']*+'|"(?:{_EXPANSION}|\\.|[^"\\])*+\""""
_TOKEN = re.compile(
    rf"(?:[ \t]|\\\n)++|#.*+|(?P<redirect>\d?(?:>>?|<)&?|&>>?)|(?P<mark>[\n;&|()])"
    rf"|(?P<word>(?:{_EXPANSION}|{_QUOTED}|\\[\s\S]|[^\s;&|()<>'\"`\\])++)"
)
_PIECE = re.compile(rf"{_QUOTED}|{_EXPANSION}|\$[\w@*#]+|\\[\s\S]|[\s\S]")
_IN_QUOTES = re.compile(rf"{_EXPANSION}|\$[\w@*#]+|\\[$`\"\\\n]|[\s\S]")
_VARIABLE = re.compile(r"\$\{?(\w+)(?:\[[@*]\])?(?::?[-=](.*))?\}?", re.DOTALL)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_OPENERS, _CLOSERS = ("if", "case", "for", "while", "until"), ("fi", "esac", "done")
_PREFIXES = ("export", "local", "declare", "readonly", "then", "else", "do", "{")


class Script:
    def __init__(self, source: str, name: str) -> None:
        self.name = name
        self.variables: dict[str, list[str]] = {}
        self.commands: list[list[str]] = []
        self._depth = 0  # of branches and loops
        words: list[str] = []
        tokens = self._tokens(source)
        for kind, token in tokens:
            if kind == "redirect":
                next(tokens, None)
            elif kind == "word":
                words.append(token)
            elif token == "(" and words and (array := _ASSIGNMENT.fullmatch(words[-1])):
                items = iter(lambda: next(tokens, ("mark", ")")), ("mark", ")"))
                self._assign(array, [w for k, t in items if k == "word" for w in self._expand(t)])
                words.pop()
            else:
                self._command(words)
                words = []

    def _tokens(self, source: str) -> Iterator[tuple[str, str]]:
        source, place = source + "\n", 0
        while place < len(source):
            found = _TOKEN.match(source, place)
            if found is None and not source[place].isspace():
                line = source.count("\n", 0, place) + 1
                raise UsageError(f"{self.name}, line {line}: a quote is never closed")
            place = found.end() if found else place + 1
            if found and found.lastgroup:
                yield found.lastgroup, found[0]

    def _command(self, words: list[str]) -> None:
        while words and words[0] in _PREFIXES:
            words = words[1:]
        self._depth += bool(words) and (words[0] in _OPENERS) - (words[0] in _CLOSERS)
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            self._assign(assignment, [_joined(self._expand(assignment[3], split=False), " ")])
            words = words[1:]
        if words:
            self.commands.append(self._bounded([w for word in words for w in self._expand(word)]))

    def _assign(self, assignment: re.Match[str], words: list[str]) -> None:
        name, before = assignment[1], self.variables.get(assignment[1], [])
        if self._depth > 0:  # it may or may not happen
            words = [word if word.startswith("--") else Unresolved(word) for word in words]
        if assignment[2] and assignment[3] and len(before) == 1:
            before, words = [], [_joined(before + words, "")]
        self.variables[name] = self._bounded(before * bool(assignment[2]) + words)

    def _bounded(self, words: list[str]) -> list[str]:
        if len(words) > MOST_WORDS or sum(map(len, words)) > LONGEST_WORD:
            raise UsageError(f"{self.name}: a command or variable expands to too much text")
        return words

    def _expand(self, word: str, split: bool = True, quoted: bool = False) -> list[str]:
        """The words that `word` becomes."""
        fields: list[list[str]] = [[]]
        for piece in (_IN_QUOTES if quoted else _PIECE).findall(word):
            if len(piece) == 1:
                values = [piece]
            elif piece[0] == "\\":
                values = [piece[1]] * (piece[1] != "\n")
            elif piece[0] == "'":
                values = [piece[1:-1]]
            elif piece[0] == '"':
                values = self._expand(piece[1:-1], quoted=True) if piece[1:-1] else [""]
            else:
                values = self._value(piece)
                if split and not quoted:
                    values = [
                        part
                        for value in values
                        for part in ([value] if isinstance(value, Unresolved) else value.split())
                    ]
            fields[-1] += values[:1]
            fields += [[value] for value in values[1:]]
            self._bounded([*values, *[""] * len(fields)])
        return self._bounded([_joined(field, "") for field in fields if field])

    def _value(self, expansion: str) -> list[str]:
        if expansion in ("$@", "${@}", "$*"):
            return []
        if expansion.startswith("$((") and (found := self._arithmetic(expansion[3:-2])):
            return [found]
        variable = _VARIABLE.fullmatch(expansion.removesuffix("}"))
        if variable and variable[1] in self.variables:
            return self.variables[variable[1]]
        if variable and variable[2] is not None and variable[2].count("$") < 10:
            return self._expand(variable[2], split=False)
        return ["~" if variable and variable[1] == "HOME" else Unresolved(expansion)]

    def _arithmetic(self, formula: str) -> str | None:
        """Products and quotients, such as nodes × GPUs, which is all that launch scripts use."""
        result, parts = 1, re.split(r"([*/])", "*" + re.sub(r"[\s${}]", "", formula))
        for operator, term in zip(parts[1::2], parts[2::2], strict=True):
            value = _joined(self.variables.get(term, [term]), " ")
            if isinstance(value, Unresolved) or not re.fullmatch("[1-9][0-9]{0,8}", value):
                return None
            result = (result * int(value) if operator == "*" else result // int(value)) % 2**63
        return str(result)


def _joined(parts: list[str], between: str) -> str:
    whole = between.join(parts)
    return Unresolved(whole) if any(isinstance(part, Unresolved) for part in parts) else whole
