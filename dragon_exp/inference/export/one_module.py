"""Gathers the definitions that some code needs, from many modules, into the text of one module.

Each definition keeps its text and comments. A name changes only where two would clash. Installed
libraries are imported as before.
"""

import ast
import importlib
import importlib.util
import inspect
import re
import site
import sysconfig
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dragon_exp.errors import UsageError

_ENTRY = "<entry>"  # stands for the module of the code that is given as text
_UNNAMED = ""  # the key in `bindings` of statements that bind no name, such as a call
_SKIPPED = (b"if __name__ ==", b"if TYPE_CHECKING")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Symbol(NamedTuple):
    module: str
    name: str | None = None  # None is the module itself


class _Use(NamedTuple):
    module: str
    node: ast.expr
    symbol: Symbol
    hidden: frozenset[str]  # the local names around it


class _Module:
    def __init__(self, name: str, text: str, package: str = "") -> None:
        self.name, self.lines = name, text.encode().splitlines()
        self.imports: dict[str, Symbol] = {}
        self.submodules: set[str] = set()  # as in `import a.b`
        self.bindings: dict[str | None, list[ast.stmt]] = {}
        self.docstring = ast.get_docstring(tree := ast.parse(text)) or ""
        for statement in tree.body[bool(self.docstring) :]:
            if isinstance(statement, ast.Import | ast.ImportFrom):
                self._add_import(statement, package)
            elif not self.lines[statement.lineno - 1].startswith(_SKIPPED):
                for bound in _bound_names(statement) or [_UNNAMED]:
                    self.bindings.setdefault(bound, []).append(statement)

    def _add_import(self, statement: ast.Import | ast.ImportFrom, package: str) -> None:
        for alias in statement.names:
            if isinstance(statement, ast.ImportFrom):
                source = "." * statement.level + (statement.module or "")
                source = importlib.util.resolve_name(source, package)
                if alias.name == "*":
                    raise UsageError(f"{self.name} imports * from {source}. Import each name")
                self.imports[alias.asname or alias.name] = Symbol(source, alias.name)
            elif alias.asname:
                self.imports[alias.asname] = Symbol(alias.name)
            else:
                top = alias.name.partition(".")[0]
                self.imports[top] = Symbol(top)
                self.submodules |= {alias.name} - {top}


def one_module(entry: str, replaced: Mapping[Symbol, Symbol]) -> str:
    """All that the code `entry` defines and needs. `replaced` swaps some definitions for others."""
    return _Gatherer(entry, replaced).text()


class _Gatherer:
    def __init__(self, entry: str, replaced: Mapping[Symbol, Symbol]) -> None:
        self.modules, self.replaced = {_ENTRY: _Module(_ENTRY, entry)}, replaced
        self.kept: dict[str, set[ast.stmt]] = {}
        self.needs: dict[str, list[str]] = {}
        self.uses: list[_Use] = []
        self.visited: set[ast.AST] = set()
        self.wanted: dict[Symbol, str] = {}  # each symbol's name, unless that clashes
        for name in self.modules[_ENTRY].bindings:
            self._keep(Symbol(_ENTRY, name))

    def _module(self, name: str) -> _Module:
        if name not in self.modules:
            loaded = importlib.import_module(name)
            content = Path(loaded.__file__).read_bytes() if loaded.__file__ else b""
            text = importlib.util.decode_source(content)
            self.modules[name] = _Module(name, text, loaded.__package__ or "")
        return self.modules[name]

    def _origin(self, symbol: Symbol) -> Symbol:
        """Follow imports to where a name is defined, or to a library."""
        symbol = self.replaced.get(symbol, symbol)
        if symbol.name is None or _is_library(symbol.module):
            return symbol
        module = self._module(symbol.module)
        if symbol.name in module.bindings:
            return symbol
        if (source := module.imports.get(symbol.name, symbol)) != symbol:
            return self._origin(source)
        value = getattr(importlib.import_module(symbol.module), symbol.name)  # a lazy attribute
        if inspect.ismodule(value):
            return Symbol(value.__name__)
        return Symbol(value.__module__, value.__name__)

    def _keep(self, symbol: Symbol) -> None:
        module, kept = self._module(symbol.module), self.kept.setdefault(symbol.module, set())
        for statement in (*module.bindings[symbol.name], *module.bindings.get(_UNNAMED, ())):
            if statement not in kept:
                kept.add(statement)
                for name in _bound_names(statement):
                    self.wanted.setdefault(Symbol(module.name, name), name)
                self._visit(module, statement, frozenset())

    def _visit(
        self, module: _Module, node: ast.AST, hidden: frozenset[str], is_hint: bool = False
    ) -> None:
        if node in self.visited:
            return
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names]
            for name in names if isinstance(node, ast.Import) else [node.module or ""]:
                if getattr(node, "level", 0) or not _is_library(name):
                    raise UsageError(
                        f"{module.name} imports {name} inside a block, in line {node.lineno}. "
                        "Move that import to the top of the file"
                    )
        if isinstance(node, ast.Name | ast.Attribute) and (
            symbol := self._meaning(module, node, hidden)
        ):
            self._use(_Use(module.name, node, symbol, hidden), is_hint)
            return
        inner = hidden | _local_names(node)
        if isinstance(node, _COMPREHENSIONS):  # the first iterable is outside its scope
            self._visit(module, first := node.generators[0].iter, hidden, is_hint)
            self.visited.add(first)
        for field, child in _children(node):
            # Decorators, bases and defaults are outside the scope that they belong to.
            is_inside = field == "body" or isinstance(node, _COMPREHENSIONS)
            scope = inner if is_inside else hidden
            if isinstance(node, ast.ClassDef) and isinstance(child, _DEFINITIONS):
                scope = hidden  # a method does not see its class's names
            self._visit(module, child, scope, is_hint or field in ("annotation", "returns"))

    def _meaning(self, module: _Module, node: ast.expr, hidden: frozenset[str]) -> Symbol | None:
        """What a global name stands for, or an attribute of a module that is not a library."""
        if isinstance(node, ast.Name):
            is_global = node.id in module.bindings or node.id in module.imports
            if is_global and node.id not in hidden:
                return self._origin(Symbol(module.name, node.id))
        elif isinstance(node, ast.Attribute):
            owner = self._meaning(module, node.value, hidden)
            if owner and owner.name is None and not _is_library(owner.module):
                return self._origin(Symbol(owner.module, node.attr))
        return None

    def _use(self, use: _Use, is_hint: bool) -> None:
        symbol = use.symbol
        if _is_library(symbol.module):
            self.wanted.setdefault(symbol, ast.unparse(use.node).rpartition(".")[2])
        elif is_hint:  # annotations are not evaluated, so they bring in no code
            return
        elif symbol.name is None:
            raise UsageError(
                f"{use.module} uses the module {symbol.module} as a value, in line "
                f"{use.node.lineno}. Import the names that it needs"
            )
        else:
            self.needs.setdefault(use.module, []).append(symbol.module)
            self._keep(symbol)
        self.uses.append(use)

    def _names(self) -> dict[Symbol, str]:
        names, hidden = dict[Symbol, str](), defaultdict[Symbol, set[str]](set)
        for use in self.uses:
            hidden[use.symbol] |= use.hidden
        for symbol, name in self.wanted.items():
            taken = {*names.values(), *hidden[symbol]}
            while name in taken:
                name += "_"
            names[symbol] = name
        return names

    def _in_order(self, name: str, seen: set[str]) -> Iterator[str]:
        """The modules, each after those that it needs."""
        if name not in seen:
            seen.add(name)
            for needed in self.needs.get(name, ()):
                yield from self._in_order(needed, seen)
            yield name

    def text(self) -> str:
        names = self._names()
        imports = {_import_line(s, name) for s, name in names.items() if _is_library(s.module)}
        for module in self.kept:
            imports |= {f"import {x}" for x in self.modules[module].submodules if _is_library(x)}
        parts = [
            f'"""{self.modules[_ENTRY].docstring}\n"""',
            "\n".join(["from __future__ import annotations", "", *sorted(imports)]),
            *(self._section(self.modules[name], names) for name in self._in_order(_ENTRY, set())),
        ]
        return "\n\n\n".join(parts) + "\n"

    def _section(self, module: _Module, names: Mapping[Symbol, str]) -> str:
        lines = list(module.lines)
        edits = {use.node: names[use.symbol] for use in self.uses if use.module == module.name}
        for node in sorted(edits, key=lambda node: -node.col_offset):
            if ast.unparse(node) != edits[node]:
                line = lines[node.lineno - 1]
                before, after = line[: node.col_offset], line[node.end_col_offset :]
                lines[node.lineno - 1] = before + edits[node].encode() + after
        parts = []
        for statement in sorted(self.kept[module.name], key=lambda each: each.lineno):
            first = min(x.lineno for x in (statement, *getattr(statement, "decorator_list", ())))
            text = b"\n".join(lines[first - 1 : statement.end_lineno]).decode()
            if isinstance(statement, _DEFINITIONS):
                name = names[Symbol(module.name, statement.name)]
                text = re.sub(rf"\b(def|class) +{statement.name}\b", rf"\1 {name}", text, count=1)
            parts.append(text)
        if module.name != _ENTRY:
            about = [f"From {module.name}:", *module.docstring.splitlines()]
            parts.insert(0, "\n".join(f"# {line}".rstrip() for line in about))
        return "\n\n\n".join(parts)


def _import_line(symbol: Symbol, name: str) -> str:
    start = f"from {symbol.module} import " if symbol.name else "import "
    imported = symbol.name or symbol.module
    return start + (imported if imported == name else f"{imported} as {name}")


@cache
def _is_library(module: str) -> bool:
    """Whether it is part of Python or of an installed package, other than this one."""
    top = module.partition(".")[0]
    if top in (_ENTRY, "dragon_exp"):
        return False
    if (spec := importlib.util.find_spec(top)) is None:  # an optional one, perhaps
        return True
    places = [spec.origin] if spec.has_location else list(spec.submodule_search_locations or ())
    homes = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    return all(any(map(Path(str(place)).is_relative_to, homes)) for place in places)


def _children(node: ast.AST) -> Iterator[tuple[str, ast.AST]]:
    for field, value in ast.iter_fields(node):
        for child in value if isinstance(value, list) else [value]:
            if isinstance(child, ast.AST):
                yield field, child


def _bound_names(node: ast.AST) -> list[str]:
    """The names that a statement assigns in its own scope."""
    if isinstance(node, _DEFINITIONS):
        return [node.name]
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return [node.id]
    if isinstance(node, ast.alias):
        return [node.asname or node.name.partition(".")[0]]
    if isinstance(node, (ast.Lambda, *_COMPREHENSIONS)):
        return []
    return [name for child in ast.iter_child_nodes(node) for name in _bound_names(child)]


def _local_names(node: ast.AST) -> set[str]:
    """The names of the scope that `node` opens, if it opens one."""
    if not isinstance(node, (ast.Lambda, *_DEFINITIONS, *_COMPREHENSIONS)):
        return set()
    names = {name for child in ast.iter_child_nodes(node) for name in _bound_names(child)}
    if arguments := getattr(node, "args", None):
        names |= {each.arg for each in ast.walk(arguments) if isinstance(each, ast.arg)}
    return names.difference(*(x.names for x in ast.walk(node) if isinstance(x, ast.Global)))
