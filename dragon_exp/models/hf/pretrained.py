"""The weights of `model.pretrained`."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM
from transformers.utils import logging

from dragon_exp.models.hf.architecture import build_config
from dragon_exp.models.hf.config import HfConfig
from dragon_exp.models.hf.config_file import cannot_load


def read_pretrained(keys: HfConfig) -> dict[str, Tensor]:
    """The state dict, in the files' own dtype. transformers downloads and renames the tensors."""
    assert keys.pretrained
    config = build_config(keys, None)
    try:
        with _quietly(), torch.device("cpu"):
            model, report = AutoModelForCausalLM.from_pretrained(
                keys.pretrained,
                config=config,
                dtype="auto",
                trust_remote_code=keys.remote_code,
                use_kernels=False,
                ignore_mismatched_sizes=True,  # so that the report lists them
                output_loading_info=True,
            )
    except Exception as error:  # transformers, the hub's client and safetensors raise many kinds
        raise cannot_load(keys.pretrained, error) from None
    # transformers would fill these with random values, and only warn.
    if missing := sorted(report["missing_keys"]):
        more = f" and {len(missing) - 1} more" * (len(missing) > 1)
        raise cannot_load(keys.pretrained, f"its files lack {missing[0]}{more}")
    for name, there, here in sorted(report["mismatched_keys"]):
        problem = f"{name} is {list(there)} in its files, and {list(here)} with model.options"
        raise cannot_load(keys.pretrained, problem)
    return dict(model.state_dict())


@contextmanager
def _quietly() -> Iterator[None]:
    """Every rank loads the model, and each would print a progress bar and a report."""
    level = logging.get_verbosity()
    hook = logging.set_tqdm_hook(lambda bar, args, keys: bar(*args, **keys | {"disable": True}))
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)
