"""The weights of `model.pretrained`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from dragon_exp.errors import UsageError, listed
from dragon_exp.models.hf.architecture import build_config
from dragon_exp.models.hf.config import HfConfig
from dragon_exp.models.hf.config_file import cannot_load, in_one_line


def read_pretrained(keys: HfConfig) -> dict[str, Tensor]:
    """The state dict, in the files' own dtype. transformers downloads and renames the tensors."""
    assert keys.pretrained
    config = build_config(keys, None)
    return _read(keys.pretrained, config, keys.remote_code, partial(cannot_load, keys.pretrained))


def read_exported(keys: HfConfig, folder: Path, vocab_size: int | None) -> dict[str, Tensor]:
    """The state dict in a folder that `export --format hf` wrote for a model with these keys."""
    if keys.remote_code:
        raise UsageError(
            f"The model in {folder} brings its own code. Start a run from it with model=hf "
            "model.pretrained=FOLDER --trust-code."
        )

    def refusal(cause: object) -> UsageError:
        return UsageError(f"Cannot read the weights in {folder}: {in_one_line(cause)}.")

    return _read(str(folder), build_config(keys, vocab_size), False, refusal)


def _read(
    source: str, config: Any, remote_code: bool, refusal: Callable[[object], UsageError]
) -> dict[str, Tensor]:
    try:
        with quietly(), torch.device("cpu"):
            model, report = AutoModelForCausalLM.from_pretrained(
                source,
                config=config,
                dtype="auto",
                trust_remote_code=remote_code,
                use_kernels=False,
                ignore_mismatched_sizes=True,  # so that the report lists them
                output_loading_info=True,
            )
    except Exception as error:  # transformers, the hub's client and safetensors raise many kinds
        raise refusal(error) from None
    # transformers would fill these with random values, and only warn.
    if missing := sorted(report["missing_keys"]):
        raise refusal(f"its files lack {listed(missing, 1)}")
    for name, there, here in sorted(report["mismatched_keys"]):
        problem = f"{name} is {list(there)} in its files, and {list(here)} with model.options"
        raise refusal(problem)
    return dict(model.state_dict())


@contextmanager
def quietly() -> Iterator[None]:
    """Every rank loads the model, and each would print a progress bar and a report."""
    level = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, keys: bar(*args, **keys | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)
