"""Copies a module, with the definitions that it needs from others, into one file of source code.

So an export runs our own sampler and model where fvtrain is not installed.
"""

import ast
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from functools import cache, partial
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name
from types import ModuleType

LIBRARIES = {*sys.stdlib_module_names, "torch", "diffusers", "numpy"}


class NotPortable(Exception):
    """Why some code cannot be copied."""


class Bundle:
    def __init__(self, root: ModuleType, without_methods: Collection[str] = ()) -> None:
        """`without_methods` names our methods that only training calls, and need much else."""
        self.root, self.without_methods = root, without_methods
        self.ours = {"fvtrain", root.__name__.partition(".")[0]}
        self.packages = set(self.ours)  # whose code is copied
        self.imports: set[str] = set()
        self.origins: dict[str, str] = {}  # of each name in the file
        self.statements: defaultdict[str, set[ast.stmt]] = defaultdict(set)  # by module
        self.needs: defaultdict[str, set[str]] = defaultdict(set)  # between modules
        self.aliases: defaultdict[str, set[str]] = defaultdict(set)  # a module's for others
        for name in _parsed(root.__name__).definitions:
            self._add(root.__name__, name)

    def literal(self, value: object) -> str:
        """Return the code for `value`. A function or a class in it is added to the file."""
        if isinstance(value, partial):
            arguments = [*map(self.literal, (value.func, *value.args))]
            arguments += [f"{key}={self.literal(x)}" for key, x in value.keywords.items()]
            self.imports.add("from functools import partial")
            return f"partial({', '.join(arguments)})"
        if inspect.isclass(value) or inspect.isroutine(value):
            if not value.__qualname__.isidentifier():
                raise NotPortable(f"{value.__qualname__} is not at the top of its module")
            self.packages.add(value.__module__.partition(".")[0])
            self._add(value.__module__, value.__name__)
            return value.__name__
        try:
            ast.literal_eval(repr(value))
        except (ValueError, SyntaxError):
            raise NotPortable(f"a {type(value).__name__} cannot be written as code") from None
        return repr(value)

    def source(self) -> str:
        graph = {module: sorted(self.needs[module] - {module}) for module in self.statements}
        modules = [name for name in TopologicalSorter(graph).static_order() if name in graph]
        imports = "\n".join(["from __future__ import annotations\n", *sorted(self.imports)])
        parts = [f'"""{self.root.__doc__}"""\n\n{imports}']
        for module in modules:
            statements = sorted(self.statements[module], key=lambda node: node.lineno)
            code = "\n\n\n".join(self._text(module, statement) for statement in statements)
            parts.append(f"# From {module}\n\n\n{code}")
        return "\n\n\n".join(parts) + "\n"

    def _add(self, module: str, name: str, is_annotation: bool = False) -> None:
        """Add what `name` means in `module`. No annotation is evaluated, so few are followed."""
        parsed = _parsed(module)
        if name in parsed.imports:
            self._add_import(module, name, is_annotation)
        elif name in parsed.definitions and not is_annotation and self._claim(name, module):
            statement = parsed.definitions[name]
            self.statements[module].add(statement)
            for used, attribute, in_annotation in self._names_in(module, statement):
                other = vars(sys.modules[module]).get(used)
                if attribute and isinstance(other, ModuleType) and self._is_copied(other.__name__):
                    self.aliases[module].add(used)
                    self._follow(module, other.__name__, attribute, in_annotation)
                else:
                    self._add(module, used, in_annotation)

    def _add_import(self, module: str, name: str, is_annotation: bool) -> None:
        source, original = _parsed(module).imports[name]
        if source.partition(".")[0] in LIBRARIES:
            line = f"from {source} import {original}" if original else f"import {source}"
            is_renamed = name != (original or source.partition(".")[0])
            self._claim(name, str(id(vars(sys.modules[module])[name])))
            self.imports.add(line + f" as {name}" * is_renamed)
        elif self._is_copied(source) and name == original:
            self._follow(module, source, name, is_annotation)
        elif not is_annotation:
            raise NotPortable(f"{module} needs {name} from {source}")

    def _follow(self, module: str, source: str, name: str, is_annotation: bool) -> None:
        value = getattr(import_module(source), name)
        if inspect.isclass(value) or inspect.isfunction(value):  # it may only be re-exported
            source = value.__module__ if self._is_copied(value.__module__) else source
        if not is_annotation:
            self.needs[module].add(source)
        self._add(source, name, is_annotation)

    def _is_copied(self, module: str) -> bool:
        return module.partition(".")[0] in self.packages - LIBRARIES

    def _claim(self, name: str, origin: str) -> bool:
        """Return whether the name is new."""
        is_new = name not in self.origins
        if self.origins.setdefault(name, origin) != origin:
            raise NotPortable(f"two modules each have a {name} of their own")
        return is_new

    def _is_left_out(self, module: str, node: ast.FunctionDef) -> bool:
        return node.name in self.without_methods and module.partition(".")[0] in self.ours

    def _names_in(
        self, module: str, node: ast.AST, is_annotation: bool = False
    ) -> Iterator[tuple[str, str, bool]]:
        """Yield each name that is read, any attribute of it, and whether it only annotates."""
        if isinstance(node, ast.FunctionDef) and self._is_left_out(module, node):
            return
        if isinstance(node, ast.Import | ast.ImportFrom):
            for source, _ in _imported(node, "").values():
                if source.partition(".")[0] not in LIBRARIES:
                    raise NotPortable(f"a function imports {source}")
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield node.value.id, node.attr, is_annotation
        elif isinstance(node, ast.Name):
            if isinstance(node.ctx, ast.Load):
                yield node.id, "", is_annotation
        else:
            annotations = (getattr(node, "annotation", None), getattr(node, "returns", None))
            for child in ast.iter_child_nodes(node):
                yield from self._names_in(module, child, is_annotation or child in annotations)

    def _text(self, module: str, statement: ast.stmt) -> str:
        numbers = set(_lines_of(statement))
        for node in ast.walk(statement):
            if isinstance(node, ast.FunctionDef) and self._is_left_out(module, node):
                numbers -= {_lines_of(node).start - 1, *_lines_of(node)}  # with the blank line
        text = "\n".join(_parsed(module).lines[number - 1] for number in sorted(numbers))
        for alias in self.aliases[module]:
            text = re.sub(rf"(?<![\w.]){alias}\.(?=\w)", "", text)
        return text


class _Parsed:
    def __init__(self, module: ModuleType) -> None:
        try:
            source = inspect.getsource(module)
        except (OSError, TypeError):
            raise NotPortable(f"the source of {module.__name__} is not at hand") from None
        self.lines = source.split("\n")
        self.definitions: dict[str, ast.stmt] = {}
        self.imports: dict[str, tuple[str, str]] = {}
        for node in ast.parse(source).body:
            if isinstance(node, ast.Import | ast.ImportFrom):
                self.imports |= _imported(node, module.__package__ or "")
            elif isinstance(node, ast.FunctionDef | ast.ClassDef):
                self.definitions[node.name] = node
            else:
                for name in ast.walk(node):
                    if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store):
                        self.definitions[name.id] = node


def _parsed(module: str) -> _Parsed:
    return _parsed_module(import_module(module))


_parsed_module = cache(_Parsed)


def _imported(node: ast.Import | ast.ImportFrom, package: str) -> Mapping[str, tuple[str, str]]:
    """Map each name to its module, and to its name there unless it is that module."""
    if isinstance(node, ast.Import):
        return {x.asname or x.name.partition(".")[0]: (x.name, "") for x in node.names}
    source = "." * node.level + (node.module or "")
    source = resolve_name(source, package) if package else source
    return {x.asname or x.name: (source, x.name) for x in node.names}


def _lines_of(node: ast.stmt) -> range:
    first = min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))
    return range(first, (node.end_lineno or first) + 1)
