"""The `custom` choices: users' own classes, named by `_target_`."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from dragon_exp.config.fields import result
from dragon_exp.config.schema import (
    CallbackConfig,
    Config,
    DataConfig,
    ModelConfig,
    Node,
    OptimizerConfig,
    ScheduleConfig,
    TaskConfig,
)
from dragon_exp.errors import UsageError


@dataclass
class Custom(Node):
    """Keys that the schema does not know go to the constructor of the user's class."""

    name: str = "custom"
    _target_: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def has_own_code(self) -> bool:
        return True

    @property
    def foreign_code(self) -> str:
        return self._target_


@dataclass
class CustomModel(Custom, ModelConfig):
    # Only the model itself can tell, so these are checked once it is built.
    has_state = is_splittable = has_neurons = True


@dataclass
class CustomData(Custom, DataConfig):
    val_fraction: float = result(0.1, "Share of a map-style dataset held out.", above=0, below=1)

    implementation = "dragon_exp.data.custom.build_custom_dataset"


@dataclass
class CustomTask(Custom, TaskConfig):
    implementation = "dragon_exp.step.custom_task.build_custom_task"


@dataclass
class CustomOptimizer(Custom, OptimizerConfig):
    implementation = "dragon_exp.optim.build.build_custom"
    takes_split_matrices = False


@dataclass
class CustomSchedule(Custom, ScheduleConfig):
    warmup_steps: int = result(0, "Steps of linear warm-up.", least=0)


@dataclass
class CustomCallback(Custom, CallbackConfig):
    """Without torch, only a class's name can tell that it is one of Lightning's kinds."""

    @property
    def ends_runs(self) -> bool:  # type: ignore[override]
        return self._target_.endswith("EarlyStopping")

    @property
    def changes_result(self) -> bool:  # type: ignore[override]
        return self._target_.endswith(("EarlyStopping", "WeightAveraging"))


CHOICES = [CustomModel, CustomData, CustomTask, CustomOptimizer, CustomSchedule, CustomCallback]


def custom_nodes(config: Config) -> Iterator[tuple[str, Custom]]:
    """Each node that names a user's class, with its key."""
    nodes = vars(config) | {f"callbacks.{name}": node for name, node in config.callbacks.items()}
    nodes |= {f"groups.{name}.schedule": group.schedule for name, group in config.groups.items()}
    for group in ("task", "model"):  # such as a reward, or a mixer
        nodes |= {f"{group}.{name}": node for name, node in vars(nodes[group]).items()}
    return ((key, node) for key, node in nodes.items() if isinstance(node, Custom))


def require_trust(node: object, source: object, trusted: bool) -> None:
    """A stored config may name any code, so only its user can allow the import."""
    for each in (node, *vars(node).values()):
        if isinstance(each, Node) and each.foreign_code and not trusted:
            raise UsageError(
                f"Opening {source} would import and run {each.foreign_code}. If you trust it, pass "
                "--trust-code (in Python, trust_code=True)."
            )
