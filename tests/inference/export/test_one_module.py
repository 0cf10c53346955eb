import sys
import types

import pytest

from dragon_exp.errors import UsageError
from dragon_exp.inference.export.one_module import Symbol, one_module

FIRST = """import os.path
import math as m
from gathered import second
from .second import helper as aid

SIZE = 2
TABLE = {}
TABLE["é"] = SIZE


def helper(scale=SIZE):  # clashes with the other module's
    return [SIZE * scale for SIZE in (SIZE, 10)]


def unused():
    import gathered.second


class Result:
    SIZE = 7

    def value(self, other: second.Hinted = None):
        offset = second.offset  # the local name would hide the gathered one
        return helper(), "é", aid(), offset, SIZE, TABLE, m.floor(2.5), os.path.basename("a/b")


if __name__ == "__main__":
    raise SystemExit
"""
SECOND = """SIZE, offset = 3, 100
class Hinted: ...
def helper():
    return SIZE
def other():
    return "replaced"
"""
ENTRY = "from gathered.first import {0}\nfound = {0}"


@pytest.fixture(autouse=True)
def package(tmp_path, monkeypatch):
    (folder := tmp_path / "gathered").mkdir()
    (folder / "first.py").write_bytes(FIRST.replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "second.py").write_text(SECOND)
    (folder / "starred.py").write_text("from math import *\nx = 1")
    monkeypatch.syspath_prepend(tmp_path)
    yield
    for name in [name for name in sys.modules if name.startswith("gathered")]:
        del sys.modules[name]


def run(text):
    exec(text, vars(module := types.ModuleType("one")))
    return module.found().value()


def test_the_module_computes_what_its_sources_do():
    from gathered.first import Result

    text = one_module(ENTRY.format("Result"), {})
    assert run(text) == Result().value() == ([4, 20], "é", 3, 100, 2, {"é": 2}, 2, "b")
    assert "# clashes" in text and "unused" not in text and "class Hinted" not in text


def test_a_definition_can_be_replaced():
    replaced = {Symbol("gathered.second", "helper"): Symbol("gathered.second", "other")}
    assert run(one_module(ENTRY.format("Result"), replaced))[2] == "replaced"


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        (ENTRY.format("unused"), "imports gathered.second inside a block, in line 16"),
        (ENTRY.format("second"), "uses the module gathered.second as a value"),
        ("from gathered.starred import x\ny = x", r"imports \* from math"),
    ],
)
def test_what_cannot_be_gathered_is_named(entry, message):
    with pytest.raises(UsageError, match=message):
        one_module(entry, {})
