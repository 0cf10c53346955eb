"""Reads config files so that a value means what it does on the command line.

PyYAML follows YAML 1.1, where `1:12:00:00` is 259200, `010` is 8, and a run cannot be named `1.10`
or `no`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from dragon_exp.config.parse import alternatives, hint_of
from dragon_exp.errors import UsageError

_TAG = "tag:yaml.org,2002:"
_SWEPT = "hydra.sweeper.params."
_FLOAT = re.compile(r"[-+]?(?:(?:\d+(?:_\d+)*(?:\.\d*)?|\.\d+)[eE][-+]?\d+|\.\d+)$")
# Numbers that YAML 1.1 reads in base 60, or in base 8 with another value than in base 10.
_MISREAD = re.compile(r".*:.*|[-+]?0[0_]*[1-7]_*[0-7][0-7_]*")


def _loader(base: Any) -> Any:
    """A YAML loader that also reads the floats and paths that OmegaConf's does."""
    loader: Any = type("Loader", (base,), {})
    loader.add_implicit_resolver(f"{_TAG}float", _FLOAT, list("-+.0123456789"))
    for kind in ("Path", "PosixPath", "WindowsPath"):
        loader.add_constructor(
            f"{_TAG}python/object/apply:pathlib.{kind}",
            lambda self, node: Path(*self.construct_sequence(node)),
        )
    return loader


_C_LOADER, _PYTHON_LOADER = _loader(yaml.CSafeLoader), _loader(yaml.SafeLoader)


def read_yaml(file: Path, package: str = "") -> dict[str, Any]:
    """A config file's mapping. `package` is the dotted key that the file is the value of."""
    text = yaml_text(file)
    with yaml_errors_explained(file):
        # libyaml is ten times as fast, but refuses the escapes of a file name that is not UTF-8.
        loader = (_PYTHON_LOADER if "\\uDC" in text else _C_LOADER)(text)
        node = loader.get_single_node()
        raw = node and loader.construct_document(_retagged(node, package))
    if not isinstance(raw, dict | None):
        kind = "a list" if isinstance(raw, list) else "one value"
        raise UsageError(f"{file} is {kind}. A config is a mapping, as `--cfg job` prints one.")
    return raw or {}


class FileSource(FileConfigSource):
    """Hydra's source of files, reading with `read_yaml`. Hydra has no public way to choose one."""

    def load_config(self, config_path: str) -> ConfigResult:
        file = Path(self.path, self._normalize_file_name(config_path))
        header = self._get_header_dict(yaml_text(file))
        package = header["package"] or ".".join(PurePosixPath(config_path).parent.parts)
        config = OmegaConf.create(read_yaml(file, package.removeprefix("_global_").lstrip(".")))
        return ConfigResult(self.provider, f"file://{self.path}", config, header)


def yaml_text(file: Path) -> str:
    try:
        content = file.read_bytes()
        return content.decode(json.detect_encoding(content))  # by its byte-order mark
    except OSError as error:
        raise UsageError(f"Cannot read {file}: {error.strerror}.") from None
    except UnicodeError:
        raise UsageError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None


@contextmanager
def yaml_errors_explained(file: Path) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{file}{line}: {error.problem}. Correct the YAML.") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = str(error).partition("\n")[0]
        raise UsageError(f"Cannot read {file}: {cause}. Correct the YAML.") from None


def refuse_repeated_keys(node: yaml.MappingNode) -> None:
    """PyYAML would silently keep the last value."""
    names = [name.value for name, _ in node.value]
    for at, (name, _) in enumerate(node.value):
        if name.value in names[:at] and name.tag != f"{_TAG}merge":
            raise yaml.MarkedYAMLError(None, None, f"{name.value} is given twice", name.start_mark)


def _retagged(node: Any, key: str) -> Any:
    """A copy of the node at `key`, in which each value that YAML would misread is text."""
    if isinstance(node, yaml.ScalarNode):
        return _as_text(node) if _is_text(node, key) else node
    if isinstance(node, yaml.SequenceNode):
        return yaml.SequenceNode(node.tag, [_retagged(each, key) for each in node.value])
    refuse_repeated_keys(node)
    if any(name.value == "_target_" for name, _ in node.value) and not key.startswith("hydra"):
        key += "._target_"  # a user's class has its own types
    entries = []
    for name, value in node.value:
        if name.tag == f"{_TAG}merge":
            entries.append((name, _retagged(value, key)))
            continue
        name = _as_text(name) if key in ("groups", "callbacks") else name
        entries.append((name, _retagged(value, f"{key}.{name.value}".lstrip("."))))
    return yaml.MappingNode(node.tag, entries, node.start_mark, node.end_mark)


def _is_text(node: yaml.ScalarNode, key: str) -> bool:
    kind = node.tag.removeprefix(_TAG)
    if kind == "null":
        return key.startswith(_SWEPT) and node.value == "null"  # it becomes an override
    if kind not in ("int", "float", "bool"):
        return kind in ("timestamp", "value")  # the second is a lone `=`
    hints = alternatives(hint_of(key.removeprefix(_SWEPT).lstrip("+")))
    takes_only_text = (str in hints and float not in hints) or list[str] in hints
    return takes_only_text or bool(_MISREAD.fullmatch(node.value))


def _as_text(node: yaml.Node) -> yaml.ScalarNode:
    return yaml.ScalarNode(f"{_TAG}str", node.value, node.start_mark, node.end_mark)
