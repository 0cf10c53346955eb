"""Hydra's and OmegaConf's errors, as messages that name the fix."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from hydra.errors import HydraException, MissingConfigException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException

from dragon_exp.config.parse import unknown_key
from dragon_exp.errors import UsageError, suggest

# Hydra raises built-in errors too, such as when a group's choice is a number or is too long.
_BAD_INPUT = (
    HydraException,
    OmegaConfBaseException,
    ValueError,
    TypeError,
    OSError,
    RecursionError,
)


@contextmanager
def explained(overrides: Sequence[str] = (), groups: Iterable[str] = ()) -> Iterator[None]:
    try:
        yield
    except MissingConfigException as error:
        group, _, choice = (error.missing_cfg_file or "").rpartition("/")
        given = dict(override.lstrip("+").partition("=")[::2] for override in overrides)
        if group.partition("/")[0] == "data" and re.search("[./]", given.get("data", "")):
            raise UsageError(f"For your own files, write data.path={given['data']}.") from None
        options = [name for name in error.options or [] if not name.startswith(("base_", "_"))]
        if not options:
            raise UsageError(str(error).partition("\n")[0]) from None
        raise UsageError(
            f"There is no {group}={choice}.{suggest(choice, options)} "
            f"The choices: {', '.join(options)}."
        ) from None
    except OverrideParseException as error:
        raise UsageError(
            f"Cannot read the override {error.override}. Quote its value twice: KEY=\"'VALUE'\"."
        ) from None
    except UsageError:
        raise
    except _BAD_INPUT as error:
        if found := re.match(
            r"Could not override '(.+?)'\.\s+To append to your config", str(error)
        ):
            advice = unknown_key(found[1], groups)
            if any(re.search(r"=custom$|_target_=", override) for override in overrides):
                advice = UsageError(f"{advice} A key of your own class takes a +.")
            raise advice from None
        if found := re.match(
            r"(?:Ambiguous value for argument|Sweep parameters) '\+*(.*)'", str(error)
        ):
            raise UsageError(
                f"{found[1]} has several values. Give one. To sweep, add -m."
            ) from None
        cause = error if str(error) else error.__cause__
        raise UsageError("\n".join(str(cause).strip().splitlines()[:4])) from None
