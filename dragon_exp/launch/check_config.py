"""Check a config without torch, data or devices. Each choice checks its own keys."""

import re
import sys
from collections.abc import Mapping
from dataclasses import is_dataclass
from pathlib import Path
from typing import Any

from dragon_exp.config.compose import resolve
from dragon_exp.config.custom import custom_nodes
from dragon_exp.config.fields import keys_of
from dragon_exp.config.layout import Machine, resolve_layout
from dragon_exp.config.parse import parse, to_dict
from dragon_exp.config.run_length import check_length
from dragon_exp.config.schema import Config
from dragon_exp.config.tags import data_nodes
from dragon_exp.errors import UsageError
from dragon_exp.optim.config import check_pattern

MOST_NAME_BYTES = 255  # on ext4, XFS, APFS and most other file systems
_PATHS = ("cache_dir", "root", "dir", "init_from", "fork_from")  # and every key with `by_content`


def check_config(composed: Mapping[Any, Any] | Config) -> Config:
    """A typed copy of the config, or a `UsageError` that says what to change."""
    config = parse(to_dict(composed) if isinstance(composed, Config) else resolve(composed))
    _check_text(config)
    _check_groups(config)
    for node in config.nodes():
        node.check(config)
    if config.parallel.name == "single" or config.parallel.devices != "auto":
        # The ranks are then the same on any machine, so check the sizes on an ideal one.
        mps = config.trainer.accelerator == "mps"
        resolve_layout(config, Machine(gpus=0 if mps else 2**20, bf16=True, mps=mps))
    _check_importable_by_ranks(config)
    check_length(config)
    _check_run(config)
    _check_credentials(config)
    return config


def _check_groups(config: Config) -> None:
    for name, group in config.groups.items():
        check_pattern(f"groups.{name}.match", group.match)
        start, end = group.freeze_from, group.freeze_until
        if start is not None and end is not None and end <= start:
            raise UsageError(f"groups.{name}.freeze_until must be above its freeze_from.")


def _check_importable_by_ranks(config: Config) -> None:
    """Each rank is a new process, and can import `__main__` only if that is a file."""
    if config.parallel.name == "single":
        return
    script = getattr(sys.modules["__main__"], "__file__", None)
    if script == "<stdin>":
        raise UsageError(
            f"The ranks of parallel={config.parallel.name} cannot import a script that was piped "
            "in. Save it as a file, or use parallel=single."
        )
    for key, node in custom_nodes(config):
        if script is None and node._target_.startswith("__main__."):
            raise UsageError(
                f"{key}._target_={node._target_} exists only in this notebook or prompt, where the "
                f"ranks of parallel={config.parallel.name} cannot import it. Move it to a .py file "
                "in the current folder, or use parallel=single."
            )


def _check_run(config: Config) -> None:
    trainer, name = config.trainer, config.run.name
    if trainer.max_seconds == 0:
        raise UsageError("trainer.max_time must be above 0.")
    if config.run.init_from is not None and config.run.fork_from is not None:
        raise UsageError("run.init_from and run.fork_from are both set. Set one of them to null.")
    if name is not None and config.run.dir is None and name in ("", ".", "..", "latest"):
        raise UsageError(f"run.name={name} cannot name a folder of its own. Choose another.")
    for key in ("root", "name") if config.run.dir is None else ("dir",):
        parts = Path(getattr(config.run, key) or "").parts
        if any(len(part.encode(errors="replace")) > MOST_NAME_BYTES for part in parts):
            raise UsageError(
                f"run.{key} is too long: a folder's name has at most {MOST_NAME_BYTES} bytes. "
                "Shorten it."
            )


def _check_text(config: Config) -> None:
    """A shell can pass bytes that are not UTF-8. Only paths may contain them."""
    texts = {"run.dir": Path(config.run.dir or "").name}  # it names the run
    nodes = {k: v for k, v in vars(config).items() if is_dataclass(v)} | data_nodes(config)
    nodes |= {f"callbacks.{name}": node for name, node in config.callbacks.items()}
    for section, node in nodes.items():
        names = (name for name, key in keys_of(node).items() if not key.options.get("by_content"))
        texts |= {f"{section}.{name}": getattr(node, name) for name in names if name not in _PATHS}
    for key, value in texts.items():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and re.search("[\ud800-\udfff]", text):
                raise UsageError(f"{key} is not UTF-8 text: {text!a}. Type it as UTF-8.")


def _check_credentials(config: Config) -> None:
    """The config is stored in the run and sent to W&B, so it must hold no secret."""
    secret = re.compile(r"(^|_)(api_?key|password|secret|(access|auth|hf)_token)$")
    for key, node in custom_nodes(config):
        for name, value in node.arguments.items():
            if value and isinstance(value, str) and secret.search(str(name).lower()):
                raise UsageError(
                    f"{key}.{name} would be stored with the run. Have your class read it from "
                    "the environment."
                )
