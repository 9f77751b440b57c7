"""Finds the commands in a shell script by reading it. Nothing in it is ever run."""

import re
from collections.abc import Iterator
from itertools import takewhile
from pathlib import PurePath

from fvtrain import UsageError
from fvtrain_plugins.importing.draft import Unresolved

MAX_WORDS, MAX_CHARACTERS = 10_000, 100_000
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
_NODES = re.compile(r"^#SBATCH.*?\s(?:--nodes[= ]|-N ?)([1-9]\d{0,5})(?!\S)", re.MULTILINE)
_SCRIPT_FOLDER = re.compile(r"""\$\(dirname "?\$\{?(0|BASH_SOURCE(\[0\])?)\}?"?\)""")
_OPENERS, _CLOSERS = ("if", "case", "for", "while", "until"), ("fi", "esac", "done")
_PREFIXES = ("export", "local", "declare", "readonly", "then", "else", "do", "{")


class Script:
    def __init__(self, source: str, name: str) -> None:
        self.name = name
        self.variables: dict[str, list[str]] = {}
        for nodes in _NODES.findall(source):
            self.variables |= {"SLURM_JOB_NUM_NODES": [nodes], "SLURM_NNODES": [nodes]}
        self.commands: list[list[str]] = []
        self.exported: set[str] = set()  # the variables that a program would see
        self._depth = 0  # of branches and loops
        words: list[str] = []
        tokens = self._tokens(source)
        for kind, token in tokens:
            if kind == "redirect":
                next(tokens, None)
            elif kind == "word":
                words.append(token)
            elif token == "(" and words and (array := _ASSIGNMENT.fullmatch(words[-1])):
                self._assign(array, self._array_items(tokens))
                words.pop()
            else:
                self._command(words)
                words = []

    def _tokens(self, source: str) -> Iterator[tuple[str, str]]:
        """Yield each token's kind and text, without spaces and comments."""
        source += "\n"
        position = 0
        while position < len(source):
            if match := _TOKEN.match(source, position):
                position = match.end()
                if match.lastgroup:
                    yield match.lastgroup, match[0]
            elif source[position].isspace():
                position += 1
            else:
                line = source.count("\n", 0, position) + 1
                raise UsageError(f"{self.name}, line {line}: a quote is never closed")

    def _array_items(self, tokens: Iterator[tuple[str, str]]) -> list[str]:
        """Consume the tokens up to the closing bracket."""
        items = []
        for kind, token in tokens:
            if kind == "word":
                items += self._expand(token)
            elif token == ")":
                break
        return items

    def _command(self, words: list[str]) -> None:
        exports = False
        while words and words[0] in _PREFIXES:
            exports, words = exports or words[0] == "export", words[1:]
        if exports:
            self.exported.update(word for word in words if word.isidentifier())
        if not words:
            return
        if words[0] in _OPENERS:
            self._depth += 1
        elif words[0] in _CLOSERS:
            self._depth -= 1
        assigned = []
        while words and (assignment := _ASSIGNMENT.fullmatch(words[0])):
            self._assign_text(assignment)
            assigned.append(assignment[1])
            words = words[1:]
        if exports or words:
            self.exported.update(assigned)
        if "env" in words:
            after = map(_ASSIGNMENT.fullmatch, words[words.index("env") + 1 :])
            for assignment in filter(None, takewhile(bool, after)):
                self._assign_text(assignment)
                self.exported.add(assignment[1])
        if words:
            self.commands.append(self._bounded([w for word in words for w in self._expand(word)]))

    def _assign_text(self, assignment: re.Match[str]) -> None:
        self._assign(assignment, [_joined(self._expand(assignment[3], split=False), " ")])

    def _assign(self, assignment: re.Match[str], words: list[str]) -> None:
        name, appends, scalar = assignment.groups()
        if self._depth > 0:  # it may or may not happen
            words = [word if word.startswith("--") else Unresolved(word) for word in words]
        if appends:
            before = self.variables.get(name, [])
            words = before + words
            if scalar and len(before) == 1:  # `+=` joins text, but extends an array
                words = [_joined(words, "")]
        self.variables[name] = self._bounded(words)

    def _bounded(self, words: list[str], others: int = 0) -> list[str]:
        """Refuse an expansion that is too large, together with `others` earlier words."""
        if len(words) + others > MAX_WORDS or sum(map(len, words)) > MAX_CHARACTERS:
            raise UsageError(f"{self.name}: a command or variable expands to too much text")
        return words

    def _expand(self, word: str, split: bool = True, quoted: bool = False) -> list[str]:
        """Return the words that `word` expands to."""
        fields: list[list[str]] = [[]]
        pattern = _IN_QUOTES if quoted else _PIECE
        for piece in pattern.findall(word):
            values = self._expand_piece(piece, split=split and not quoted)
            # The first value continues the word so far, and each other one begins a new word.
            fields[-1] += values[:1]
            fields += [[value] for value in values[1:]]
            self._bounded(values, others=len(fields))
        return self._bounded([_joined(field, "") for field in fields if field])

    def _expand_piece(self, piece: str, split: bool) -> list[str]:
        if len(piece) == 1:
            return [piece]
        if piece == "\\\n":
            return []
        if piece.startswith("\\"):
            return [piece[1]]
        if piece.startswith("'") or piece == '""':
            return [piece[1:-1]]
        if piece.startswith('"'):
            return self._expand(piece[1:-1], quoted=True)
        values = self._value(piece)
        return _split_at_spaces(values) if split else values

    def _value(self, expansion: str) -> list[str]:
        if expansion in ("$@", "${@}", "$*"):
            return []
        if expansion.startswith("$((") and (result := self._arithmetic(expansion[3:-2])):
            return [result]
        if _SCRIPT_FOLDER.fullmatch(expansion):
            return [str(PurePath(self.name).parent)]
        variable = _VARIABLE.fullmatch(expansion.removesuffix("}"))
        if variable is None:
            return [Unresolved(expansion)]
        name, default = variable.groups()
        if name in self.variables:
            return self.variables[name]
        if default is not None and default.count("$") < 10:
            return self._expand(default, split=False)
        if name == "HOME":
            return ["~"]
        return [Unresolved(expansion)]

    def _arithmetic(self, formula: str) -> str | None:
        """Evaluate products and quotients, such as nodes × GPUs. Launch scripts use no more."""
        result = 1
        bare = re.sub(r"[\s${}]", "", formula)
        for operator, term in re.findall(r"([*/])([^*/]*)", f"*{bare}"):
            value = _joined(self.variables.get(term, [term]), " ")
            if isinstance(value, Unresolved) or not re.fullmatch("[1-9][0-9]{0,8}", value):
                return None
            if operator == "*":
                result = result * int(value) % 2**63
            else:
                result //= int(value)
        return str(result)


def _split_at_spaces(values: list[str]) -> list[str]:
    words: list[str] = []
    for value in values:
        if isinstance(value, Unresolved):
            words.append(value)
        else:
            words += value.split()
    return words


def _joined(parts: list[str], separator: str) -> str:
    text = separator.join(parts)
    return Unresolved(text) if any(isinstance(part, Unresolved) for part in parts) else text
