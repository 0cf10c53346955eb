"""Tab completion for `dragon-exp`, with Hydra's flag: `-sc install=bash`."""

import argparse
import importlib
import os
import re
import shlex
from contextlib import redirect_stderr, redirect_stdout, suppress
from io import StringIO

from omegaconf import OmegaConf

from dragon_exp.cli.options import COMMANDS, sources_of
from dragon_exp.config.compose import Sources, choices_of, compose_with_hydra, group_choices
from dragon_exp.config.parse import alternatives, hint_of, literals
from dragon_exp.config.tags import flattened
from dragon_exp.errors import UsageError

# The shell completes file names wherever there is no other candidate.
_BASH = """\
_dragon_exp() {
    local line=${COMP_LINE:0:COMP_POINT} word candidate
    word=${line##* }
    COMPREPLY=()
    for candidate in $(COMP_LINE=$line "${COMP_WORDS[0]}" -sc query=bash 2>/dev/null); do
        [[ $candidate == *[=.] ]] || candidate+=" "
        [[ $word == *=* && $COMP_WORDBREAKS == *=* ]] && candidate=${candidate#*=}
        COMPREPLY+=("$candidate")
    done
}
complete -o nospace -o default -F _dragon_exp dragon-exp"""
SCRIPTS = {"install=bash": _BASH, "uninstall=bash": "complete -r dragon-exp; unset -f _dragon_exp"}
ACTIONS = [*SCRIPTS, "query=bash"]


def run(action: str) -> int:
    print(SCRIPTS.get(action) or " ".join(candidates(os.environ.get("COMP_LINE", ""))))
    return 0


def candidates(line: str) -> list[str]:
    """What the last word of a command line may become."""
    line = re.sub(r"^\s*(\S+\s+-m\s+dragon_exp|\S+)", "", line)
    before, _, word = line.rpartition(" ")
    try:
        words = shlex.split(before)
    except ValueError:  # the word is inside quotes
        return []
    found = [] if words else list(COMMANDS)
    name = words.pop(0) if words and words[0] in (*COMMANDS, "train") else "train"
    parser = importlib.import_module(f"dragon_exp.cli.{name}").parser()
    if word.startswith("-"):
        found = re.findall(r"(?m)(?:^  |, )(--[a-z][\w-]*)", parser.format_help())
    elif parser.get_default("config_name"):  # the command composes a config
        quiet = StringIO()
        with suppress(UsageError, SystemExit), redirect_stdout(quiet), redirect_stderr(quiet):
            options = parser.parse_intermixed_args(words)  # it fails after a flag without a value
            found += _overrides(options, word)
    return sorted({each for each in found if each.startswith(word)})


def _overrides(options: argparse.Namespace, word: str) -> list[str]:
    sources, key = sources_of(options), word.lstrip("+~").partition("=")[0]
    if "=" in word:
        start = word[: max(word.rfind("="), word.rfind(",")) + 1]
        return [start + value for value in _values(key, sources)]
    # Only the choices decide which keys there are, and a swept one stands for its first value.
    chosen = [
        x.partition(",")[0] for x in options.overrides if x.partition("=")[0] in group_choices()
    ]
    config = OmegaConf.to_container(compose_with_hydra(chosen, sources))
    assert isinstance(config, dict)
    keys = flattened({str(name): node for name, node in config.items() if name != "hydra"})
    names = [f"{name}=" for name in (*group_choices(), *keys) if not _is_fixed(name)]
    # As in a path, offer one level at a time.
    levels = (re.match(r"[^.]*\.?", name[len(key) :]) for name in names if name.startswith(key))
    return [word + level[0] for level in levels if level]


def _is_fixed(key: str) -> bool:
    return key.endswith(".name") and hint_of(key) is None


def _values(key: str, sources: Sources) -> list[str]:
    if key in group_choices():
        return sorted({*choices_of(key, sources), *group_choices()[key]})
    hint = hint_of(key)
    return [*literals(hint), *["true", "false"] * (bool in alternatives(hint))]
