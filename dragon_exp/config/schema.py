"""The whole config, and the base class of each group of choices.

A choice is a dataclass beside the code that it configures. Its annotated attributes are its keys.
Its other attributes state what it supports, and shared code reads those, not the choice's class.
"""

import pkgutil
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

from dragon_exp.config.choices import default_choice
from dragon_exp.config.fields import MOST_FP32, execution, result
from dragon_exp.config.sections import CheckpointConfig, MemoryConfig, RunConfig, TrainerConfig
from dragon_exp.errors import UsageError

MAX_RANKS = 2**16
DECAY_RAMP = "If set, the decay goes linearly to this over the schedule's second half."


@dataclass
class Node:
    """One choice of a config group. Stored runs know a built-in by `name`, not by module path."""

    name: str = ""

    config_group = ""
    implementation = ""  # the dotted path of what builds it, which may import torch

    @property
    def has_own_code(self) -> bool:
        """Whether it names a user's class or function, itself or in one of its keys."""
        return False

    @property
    def foreign_code(self) -> str | None:
        """The code that only --trust-code lets a stored config run."""
        return None

    def hub_files(self) -> dict[str, list[str]]:
        """For each key that names a model on huggingface.co: its repository, then its files."""
        return {}

    def is_set(self, key: str) -> bool:
        """Whether a key has another value than its default."""
        return bool(getattr(self, key) != getattr(type(self)(), key))

    def load(self) -> Any:
        return pkgutil.resolve_name(":".join(self.implementation.rsplit(".", 1)))

    def check(self, config: "Config") -> None:
        """Raise `UsageError` if this node's keys do not fit each other or the rest of `config`."""

    def make_paths_absolute(self) -> None:
        """Change the keys that name files, so that they mean the same in any folder."""

    def resolve(self, config: "Config") -> None:
        """Fill in the keys that default to another key's value, before the config is stored."""


@dataclass
class ModelConfig(Node):
    """`implementation` takes the vocabulary's size if the model reads tokens, and then the keys."""

    config_group = "model"
    title = "your model"  # in messages
    reads_tokens = True
    has_state = False  # it offers `Stateful`, which task=lm_stream needs
    is_splittable = False  # it offers `Splittable`, which tensor parallelism needs
    has_neurons = False  # Dragon's neurons, which memory.lean and callbacks=neurons need
    shares_layer_weights = False
    is_from_library = False  # so its code may branch on values, or freeze and skip parameters
    conversion = ""  # the dotted path of what fits run.init_from's weights, if of its own kind
    # Keys that only some models have.
    n_layer = cast(int | None, None)
    n_embd = cast(int | None, None)
    executor = cast(str | None, None)
    quant = cast(Any, None)

    @property
    def own_tokenizer(self) -> str | None:
        """The default of data.tokenizer."""
        return None

    def keys_when_trusted(self) -> dict[str, Any]:
        """The keys that --trust-code sets."""
        return {}

    def keep_as_stored(self, stored: "ModelConfig") -> None:
        """Take what `resolve` filled in at the first launch of the run that continues."""

    @classmethod
    def for_subclass(cls) -> Any:
        """The config class of a user's subclass of this model, or None if it takes none."""
        return None

    def shrunk(self) -> "ModelConfig":
        """The config of a model with the same code, small enough to try out on a CPU."""
        return self

    def defaults_to_try(self) -> dict[str, dict[str, Any]]:
        """For each key that is set and that a subclass could ignore, the changes that undo it."""
        return {}

    def check_splittable(self, layout: str) -> None:
        """Raise `UsageError` if a key rules out tensor parallelism."""

    def neuron_shape(self) -> tuple[int, int] | None:
        """The heads, and the neurons in each, that tensor parallelism would split."""
        return None

    def compilable_width(self) -> int:
        """For a model that offers `compile_layers`, the stream's width summed over the layers."""
        return 0

    def flops_per_token(self, vocab_size: int, seq_len: int) -> int | None:
        """In the matrix products of a forward and a backward pass, without recomputation."""
        return None


@dataclass
class DataConfig(Node):
    """`implementation` takes the config and the stored weights in use, and returns a `Dataset`."""

    batch_size: int = result(16, "Rows in a step, over all ranks.", least=1, most=2**22)
    micro_batch_size: Literal["auto"] | int | None = execution(
        None,
        "Rows in one pass on one rank; `auto` is the most that fit, and null as many as the "
        "layout and `memory.budget_mb` allow.",
        least=1,
    )
    workers: int | None = execution(
        None,
        "Processes on each rank that read batches ahead; null is a DataModule's own number, and "
        "otherwise 0.",
        least=0,
        most=256,
    )

    config_group = "data"
    blank_implementation = ""  # for `plan`: the same shapes, without reading the data
    is_tokenized = False  # by a tokenizer that checkpoints store
    # For the messages that say that the data has changed.
    fingerprint_of = "data"
    fingerprint_mismatch = (
        "the text or its tokens differ (data.path, val_path, encoding, tokenizer or reader_version)"
    )
    # The keys that `eval --data` takes the place of, besides those of validation.
    replaced_by_eval_data = cast(tuple[str, ...], ("path", "url", "sha256", "dataset", "sources"))
    # Keys that only some data has. Data with a `seq_len` is one long text, cut into rows.
    seq_len = cast(int | None, None)
    tokenizer = cast(str | None, None)
    cache_dir = cast(str | None, None)
    reader_version = cast(int | None, None)

    @property
    def stop_text(self) -> str | None:
        """The text that ends a generated answer."""
        return None

    def keep_reading_as(self, stored: "DataConfig") -> None:
        """Read files by the rules that the stored run began with, so as to find the same data."""

    def drop_history(self, step: int) -> None:
        """For a fork at `step` to inherit: make keys that vary by step start from their values."""

    def add_history(self, step: int, parent: "DataConfig") -> None:
        """For a fork at `step`: make those keys have the parent's values before it."""

    def apply_eval_flags(self, path: str | None, keys: dict[str, Any]) -> None:
        """Take `eval`'s --data, and the keys that its other flags set."""
        if path is not None or keys:
            raise UsageError(f"The data options do not apply to a run on data={self.name}.")


class Stretches(NamedTuple):
    """How many consecutive windows of text a row reads, in training and in validation."""

    train: int | None  # None is the row's share of the corpus
    val: int


@dataclass
class TaskConfig(Node):
    """`implementation` takes the config and the dataset, and returns a `Task`."""

    config_group = "task"
    predicts_text = False  # it scores each next token, so samples and callbacks=neurons apply
    carries_state = False
    calls_hooks = False  # those of a LightningModule, and a DataModule's transfer hooks
    adopts_model = ""  # the dotted path of a function that `adopt_model` calls
    experiment = "dragon_exp.training.module.Experiment"  # the run's LightningModule
    isolates_documents = False  # it tells the model where each document of a row starts
    default_model = "dragon_tiny"  # its default preset, which run.init_from's model replaces
    eval_keys = cast(tuple[str, ...], ())  # the keys that `eval` may override
    callbacks = cast(tuple[str, ...], ())  # dotted paths of the callbacks that it always uses
    files = cast(tuple[str, ...], ())  # the files that it adds to the run's folder
    progress_formats = cast(tuple[tuple[str, str], ...], ())  # its metrics on the progress line
    plan_note = ""  # what `plan` leaves out

    @property
    def stretches(self) -> Stretches | None:
        return None


@dataclass
class OptimizerConfig(Node):
    """`implementation` takes the config, the parameter groups and the layout's `Shards`."""

    lr: float = result(1e-3, "Peak learning rate.", least=0)
    weight_decay: float = result(0.1, "Weight decay, on every tensor.", least=0)
    weight_decay_final: float | None = result(None, DECAY_RAMP, least=0)
    clip_norm: float | None = result(None, "Clip the global gradient norm to this.", above=0)
    clip_value: float | None = result(
        None, "Or clip each gradient element to ± this.", above=0, most=MOST_FP32
    )

    config_group = "optimizer"
    adopts_model = ""  # as for a task. `implementation` then gets the model in place of `Shards`
    is_elementwise = False  # it gives the same result on flat slices of the weights, as in ZeRO
    takes_split_matrices = True  # it gives the same result under tensor parallelism
    state_copies = 0  # the fewest tensors of state that it keeps for each weight

    def check(self, config: "Config") -> None:
        if self.clip_norm is not None and self.clip_value is not None:
            raise UsageError(
                "optimizer.clip_norm and optimizer.clip_value are both set. Set one of them "
                "to null."
            )


@dataclass
class ScheduleConfig(Node):
    warmup_steps: int = result(20, "Steps of linear warm-up.", least=0)
    total_steps: int | None = result(
        None, "Length of the schedule; null is `trainer.max_steps` at the first launch.", least=1
    )

    config_group = "schedule"

    def fork_at(self, step: int) -> None:
        """Fill in the keys that default to the step at which the run is forked."""


@dataclass
class GroupConfig:
    match: str | None = result(
        None,
        "A glob, a module's name, or `re:` and a regular expression; null is the group's name.",
    )
    lr_scale: float = result(1.0, "Factor on the learning rate.", least=0)
    weight_decay: float | None = result(None, "The group's own weight decay.", least=0)
    schedule: ScheduleConfig | None = result(None, "Its own schedule: a name, or a mapping.")
    freeze_from: int | None = result(None, "First frozen step; 0 if only the end is set.", least=0)
    freeze_until: int | None = result(None, "The step at which it thaws; null is never.", least=0)

    @property
    def freezes(self) -> bool:
        return self.freeze_from is not None or self.freeze_until is not None

    def frozen_at(self, step: int) -> bool:
        """Whether the update that follows `step` completed ones leaves this group alone."""
        thawed = self.freeze_until is not None and step >= self.freeze_until
        return self.freezes and step >= (self.freeze_from or 0) and not thawed

    @property
    def always_frozen(self) -> bool:
        return self.freeze_from == 0 and self.freeze_until is None


@dataclass
class ParallelConfig(Node):
    """`implementation` is the layout's `Strategy`."""

    devices: Literal["auto"] | int = execution(
        "auto",
        "Processes a node: every GPU, or on CPU the fewest that the layout needs.",
        least=1,
        most=MAX_RANKS,
    )
    num_nodes: int = execution(1, "Nodes, started by torchrun or srun.", least=1, most=MAX_RANKS)
    backend: Literal["auto", "nccl", "gloo"] = execution(
        "auto", "NCCL on CUDA, otherwise gloo. On gloo, ranks may share a GPU."
    )
    timeout_minutes: float | None = execution(
        None,
        "How long a rank waits for the others in a collective; null is 10 on NCCL and 30 on gloo.",
        least=0.01,
        most=7 * 24 * 60,
    )

    config_group = "parallel"
    shards_weights = True  # a rank holds only a part of the model or of its optimizer
    is_pipeline = False
    can_capture = True  # its step can be a CUDA graph
    uses_deepspeed = False
    plan_note = ""  # what `plan` leaves out
    sequence_parallel = False  # a key of tensor parallelism

    @property
    def fewest_ranks(self) -> int:
        """The fewest ranks on which this layout splits anything."""
        return 2

    @property
    def fewest_devices(self) -> int:
        """`fewest_ranks`, for each node."""
        return -(-self.fewest_ranks // self.num_nodes)

    @property
    def offloadable(self) -> list[str]:
        """The values of memory.offload that it supports, from the one that offloads least."""
        return ["activations"]

    def pipeline_shape(self) -> tuple[int, int]:
        """The stages, and the ranges of layers on each."""
        return 1, 1

    def tensor_ranks(self, world: int) -> int:
        """How many ranks split the neurons."""
        return 1

    def shard_ranks(self, devices: int, data: int) -> int:
        """How many of the `data` data-parallel ranks share one copy of the weights under FSDP."""
        return 1

    def gathers_for_each_pass(self, model: ModelConfig) -> bool:
        """Whether each forward pass gathers weights, so that all ranks must make equally many."""
        return False

    def check_sizes(self, config: "Config", tensor_ranks: int) -> None:
        """Refuse a model or rows that these ranks cannot divide."""

    def check_cuda_on_gloo(self, world: int) -> None:
        """Refuse, if the layout does not work on GPUs without NCCL."""


@dataclass
class CallbackConfig(Node):
    """`implementation` is a `StepCallback`, which takes the callback's name and this node."""

    config_group = "callbacks"
    ends_runs = False  # it may end a run at a validation, so trainer.val_every is a result key
    averages = False  # it validates and saves an average of the weights
    changes_result = False  # the keys of this user's class are result keys

    def is_active(self, config: "Config") -> bool:
        return True

    def key_in(self, config: "Config") -> str:
        """`callbacks.NAME`, for messages."""
        return next(f"callbacks.{name}" for name, node in config.callbacks.items() if node is self)


@dataclass
class LoggerConfig(Node):
    """`implementation` is a `RunLogger`, which takes the config and the run's folder."""

    config_group = "logger"
    preload = cast(tuple[str, ...], ())  # slow imports, which a sweep does once for all jobs
    plays_avi = True

    def join_group(self, name: str) -> None:
        """Show this run among the others of a sweep or a bundle."""


def _choice(group: str) -> Any:
    return field(default_factory=lambda: default_choice(group))


@dataclass
class Config:
    seed: int = result(0, "Seeds weights, data order and dropout.", least=0, below=2**62)
    model: ModelConfig = _choice("model")
    data: DataConfig = _choice("data")
    task: TaskConfig = _choice("task")
    optimizer: OptimizerConfig = _choice("optimizer")
    schedule: ScheduleConfig = _choice("schedule")
    groups: dict[str, GroupConfig] = field(default_factory=dict)
    parallel: ParallelConfig = _choice("parallel")
    memory: MemoryConfig = field(default_factory=MemoryConfig)
    callbacks: dict[str, CallbackConfig] = field(default_factory=dict)
    logger: LoggerConfig = _choice("logger")
    trainer: TrainerConfig = field(default_factory=TrainerConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    run: RunConfig = field(default_factory=RunConfig)

    def schedules(self) -> list[ScheduleConfig]:
        """The run's schedule, and then those of the groups that have their own."""
        return [self.schedule, *(each.schedule for each in self.groups.values() if each.schedule)]

    def nodes(self) -> list[Node]:
        """Every choice, in the order of their checks.

        The layout is last: if a task refuses a layout, that error is clearer than the layout's own.
        """
        trained = (self.model, self.data, self.optimizer, *self.schedules(), self.task)
        return [*trained, *self.callbacks.values(), self.logger, self.parallel]
