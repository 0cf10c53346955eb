"""Checks that span several keys, and need no model, data or device."""

import io
import re
import sys
from dataclasses import is_dataclass
from pathlib import Path

from dragon_exp.config.fields import Custom, keys_of
from dragon_exp.config.instantiate import custom_nodes
from dragon_exp.config.schema import Config
from dragon_exp.config.sections import EarlyStoppingConfig
from dragon_exp.data.config import DragonConfig, GptConfig, SizedModel, TextConfig
from dragon_exp.errors import UsageError
from dragon_exp.models.dragon import config as residual
from dragon_exp.models.dragon.lowbit import config as quant
from dragon_exp.optim.config import MuonConfig, NoamConfig
from dragon_exp.parallel import config as kinds
from dragon_exp.config.layout import Machine, resolve_layout
from dragon_exp.tasks.distill import config as distill
from dragon_exp.tasks.gdpo import config as gdpo
from dragon_exp.tasks.lm import config as neurons
from dragon_exp.tasks.stream import config as stream
from dragon_exp.train.loggers import config as wandb

MOST_STEP_TOKENS = 2**30  # their ids alone take 8 GiB
MOST_NAME_BYTES = 255  # on ext4, XFS, APFS and most other file systems
_PATHS = ("cache_dir", "root", "dir", "init_from")  # besides those that name data


def check(config: Config) -> None:
    """A task's refusal of a layout comes before the layout's own needs, which would hide it."""
    features = (each.check for each in (stream, gdpo, distill, residual, quant, neurons, wandb))
    last = (_parallel, _main, _run, _credentials)
    for part in (_text, _model, check_data, _dataset, _optimization, *features, *last):
        part(config)


def _model(config: Config) -> None:
    model = config.model
    if isinstance(model, DragonConfig | GptConfig):
        key = "n_neurons" if isinstance(model, DragonConfig) else "n_embd"
        if getattr(model, key) % (2 * model.n_head):
            raise UsageError(
                f"model.{key} ({getattr(model, key)}) must be a multiple of {2 * model.n_head}, "
                "which is twice model.n_head, since each head rotates pairs."
            )
    if isinstance(model, DragonConfig) and model.decay_slopes is not None:
        if model.decay == "none":
            raise UsageError("model.decay_slopes needs model.decay=alibi or learned.")
        if len(model.decay_slopes) != model.n_head:
            raise UsageError(f"model.decay_slopes needs a slope for each of {model.n_head} heads.")


def check_data(config: Config) -> None:
    data = config.data
    if not isinstance(data, TextConfig | gdpo.PromptsConfig | distill.ImagesConfig):
        return
    if data.val_path is not None and data.val_fraction != type(data)().val_fraction:
        raise UsageError("data.val_fraction has no effect beside data.val_path. Set only one.")
    if isinstance(data, distill.ImagesConfig):
        return
    try:
        io.TextIOWrapper(io.BytesIO(), data.encoding)
    except (LookupError, ValueError):
        raise UsageError(
            f"data.encoding={data.encoding} is not a text encoding. Try utf-8, cp1252 or utf-16."
        ) from None
    if not isinstance(data, TextConfig):
        return
    if data.batch_size * data.seq_len > MOST_STEP_TOKENS:
        raise UsageError(
            f"A step of data.batch_size × data.seq_len is {data.batch_size * data.seq_len:,} "
            f"tokens, and the limit is {MOST_STEP_TOKENS:,}. Lower either."
        )
    if data.url is not None and not re.fullmatch("[0-9a-f]{64}", data.sha256 or ""):
        raise UsageError("data.url needs data.sha256, in 64 lower-case hexadecimal digits.")
    if data.sha256 is not None and data.url is None:
        raise UsageError("data.sha256 checks a download. Set data.url too, or remove it.")


def _dataset(config: Config) -> None:
    data, defaults = config.data, TextConfig()
    if not isinstance(data, TextConfig):
        return
    given = [key for key in keys_of(data) if getattr(data, key) != getattr(defaults, key)]
    if data.dataset is None:
        if keys := [key for key in given if key.startswith("dataset_")]:
            raise UsageError(f"data.{keys[0]} needs data.dataset. Set that too, or remove it.")
        return
    if not data.dataset.strip():
        raise UsageError("data.dataset is empty. Give a name on huggingface.co, or a folder.")
    displaced = {"path": "dataset", "url": "dataset"}
    if data.val_path is None:
        displaced["encoding"] = "dataset"
    if data.dataset_val_split is not None:
        displaced |= {"val_path": "dataset_val_split", "val_fraction": "dataset_val_split"}
    for key, winner in displaced.items():
        if key in given:
            raise UsageError(f"data.{key} has no effect beside data.{winner}. Set only one.")
    if data.dataset_val_split == data.dataset_split:
        raise UsageError("data.dataset_val_split is the split that is trained on. Name another.")


def _optimization(config: Config) -> None:
    optimizer = config.optimizer
    if optimizer.clip_norm is not None and optimizer.clip_value is not None:
        raise UsageError(
            "optimizer.clip_norm and optimizer.clip_value are both set. Set one of them to null."
        )
    patterns = {f"groups.{name}.match": group.match for name, group in config.groups.items()}
    if isinstance(optimizer, MuonConfig):
        patterns["optimizer.match"] = optimizer.match
    for key, pattern in patterns.items():
        if pattern and pattern.startswith("re:"):
            try:
                re.compile(pattern.removeprefix("re:"))
            except (re.error, OverflowError) as error:
                raise UsageError(f"{key} is not a regular expression: {error}.") from None
    for name, group in config.groups.items():
        if None not in (group.freeze_from, group.freeze_until) and not group.frozen_at(
            group.freeze_from or 0
        ):
            raise UsageError(f"groups.{name}.freeze_until must be above its freeze_from.")
    for schedule in (config.schedule, *(group.schedule for group in config.groups.values())):
        needs_size = isinstance(schedule, NoamConfig) and schedule.model_size is None
        if needs_size and not isinstance(config.model, SizedModel):
            raise UsageError("The noam schedule needs its model_size with your own model.")


def _parallel(config: Config) -> None:
    parallel = config.parallel
    if parallel.name == "single":
        if parallel.devices not in ("auto", 1) or parallel.num_nodes > 1:
            raise UsageError("parallel=single is one process. For more, use parallel=ddp or fsdp.")
        if parallel.backend != "auto":
            raise UsageError("parallel.backend has no effect on one process. Use parallel=ddp.")
        if parallel.timeout_minutes is not None:
            raise UsageError(
                "parallel.timeout_minutes has no effect on one process. Use parallel=ddp."
            )
    if isinstance(parallel, kinds.TensorConfig) and isinstance(config.model, GptConfig):
        raise UsageError(
            f"parallel={parallel.name} splits Dragon's neurons, and does not split a GPT. "
            "Use parallel=fsdp."
        )
    if isinstance(parallel, kinds.TensorConfig) and isinstance(config.optimizer, Custom):
        raise UsageError(
            f"Under parallel={parallel.name} your optimizer would see parts of matrices, and "
            "might compute something else. Use parallel=fsdp."
        )
    if isinstance(parallel, kinds.HybridConfig):
        unused = kinds.DdpConfig() if parallel.data_parallel == "fsdp" else kinds.FsdpConfig()
        for key in keys_of(unused).keys() - keys_of(kinds.ParallelConfig).keys():
            if getattr(parallel, key) != getattr(unused, key):
                raise UsageError(f"parallel.{key} needs parallel.data_parallel={unused.name}.")
    if isinstance(parallel, kinds.ZeroConfig):
        if isinstance(config.optimizer, MuonConfig | Custom):
            raise UsageError(
                "ZeRO gives the optimizer flat slices of the weights, which suits only adamw, "
                "bitnet and sgd. Muon needs whole matrices. Use parallel=fsdp."
            )
        for name, group in config.groups.items():
            if group.freezes and not group.always_frozen and group.freeze_until != 0:
                raise UsageError(
                    f"ZeRO cannot freeze or thaw groups.{name} in mid-run. Use parallel=fsdp."
                )
    if parallel.name == "single" or parallel.devices != "auto":
        # The sizes do not depend on the machine then, so check them on one that lacks nothing.
        mps = config.trainer.accelerator == "mps"
        resolve_layout(config, Machine(gpus=0 if mps else 2**20, bf16=True, mps=mps))


def _main(config: Config) -> None:
    """Each rank is a new process, which finds `__main__` again only in a file."""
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


def _run(config: Config) -> None:
    trainer, name = config.trainer, config.run.name
    if getattr(config.logger, "log_model", False) and not config.checkpoint.keep_best:
        raise UsageError("logger.log_model needs a best checkpoint. Set checkpoint.keep_best=1.")
    if trainer.max_seconds == 0:
        raise UsageError("trainer.max_time must be above 0.")
    if name is not None and config.run.dir is None and name in ("", ".", "..", "latest"):
        raise UsageError(f"run.name={name} cannot name a folder of its own. Choose another.")
    for key in ("root", "name") if config.run.dir is None else ("dir",):
        parts = Path(getattr(config.run, key) or "").parts
        if any(len(part.encode(errors="replace")) > MOST_NAME_BYTES for part in parts):
            raise UsageError(
                f"run.{key} is too long: a folder's name has at most {MOST_NAME_BYTES} bytes. "
                "Shorten it."
            )
    for key, callback in config.callbacks.items():
        if isinstance(callback, EarlyStoppingConfig) and not trainer.val_every:
            raise UsageError(f"callbacks.{key} needs validations. Set trainer.val_every.")


def _text(config: Config) -> None:
    """A shell can pass bytes that are not UTF-8. Files may be named so, but nothing else."""
    texts = {"run.dir": Path(config.run.dir or "").name}  # it names the run
    nodes = {k: v for k, v in vars(config).items() if is_dataclass(v)}
    nodes |= {f"callbacks.{name}": node for name, node in config.callbacks.items()}
    for section, node in nodes.items():
        names = (name for name, key in keys_of(node).items() if not key.options.get("by_content"))
        texts |= {f"{section}.{name}": getattr(node, name) for name in names if name not in _PATHS}
    for key, value in texts.items():
        for text in value if isinstance(value, list) else [value]:
            if isinstance(text, str) and re.search("[\ud800-\udfff]", text):
                raise UsageError(f"{key} is not UTF-8 text: {text!a}. Type it as UTF-8.")


def _credentials(config: Config) -> None:
    """The config is stored in the run and sent to W&B, so it must hold no secret."""
    secret = re.compile(r"(^|_)(api_?key|password|secret|(access|auth|hf)_token)$")
    for key, node in custom_nodes(config):
        for name, value in node.arguments.items():
            if value and isinstance(value, str) and secret.search(str(name).lower()):
                raise UsageError(
                    f"{key}.{name} would be stored with the run. Have your class read it from "
                    "the environment."
                )
    if isinstance(config.data, TextConfig) and re.match(r"\w+://[^/?#]+@", config.data.url or ""):
        raise UsageError("data.url holds a login. Download the file yourself and set data.path.")
