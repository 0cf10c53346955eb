"""The one-process Lightning strategy, which is also the base class of every parallel layout."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.strategies import ParallelStrategy
from torch import Tensor, nn

from dragon_exp.config.layout import Layout, offloaded
from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.lightning_internals import sync_tensor
from dragon_exp.models.base import evaluating
from dragon_exp.models.build import Values
from dragon_exp.models.contracts import Layered, Staged, require_intact
from dragon_exp.optim.build import build_optimizer, muon_matrices
from dragon_exp.optim.groups import Groups
from dragon_exp.optim.optimizers import local
from dragon_exp.parallel.ranks import Ranks
from dragon_exp.step.contracts import Task
from dragon_exp.step.gradients import MicroBatch, Sums, add_up
from dragon_exp.step.objective import ModelCall, Objective
from dragon_exp.step.offload import activations_on_host
from dragon_exp.step.recompute import recompute

T = TypeVar("T")


class Strategy(ParallelStrategy):
    """Takes a model on the CPU or on meta, and keeps this rank's part of each parameter."""

    gradient_divisor = 1
    optimizer: torch.optim.Optimizer

    def __init__(self, config: Config, layout: Layout, ranks: Ranks) -> None:
        super().__init__(
            parallel_devices=[ranks.device], cluster_environment=LightningEnvironment()
        )
        self.config, self.layout, self.ranks = config, layout, ranks
        self.data_rank, self.tensor_rank, self.stage = layout.coordinates(ranks.rank)
        self.rng_stream = (self.data_rank, self.stage)
        self.offloaded = offloaded(config)
        # Of the ranks that work on the same rows, only one reports their loss.
        self.reports = self.tensor_rank == 0 and self.stage == layout.stages - 1

    @classmethod
    def check_support(cls, config: Config, layout: Layout, model: nn.Module, task: Task) -> None:
        """Refuse a model or a task that does not offer what this layout needs."""
        if not config.memory.recompute_every:
            return
        if not isinstance(model, Staged | Layered):
            raise UsageError(
                "memory.recompute_every needs a model that offers stages(). Set it to 0."
            )
        require_intact(model, Staged, "memory.recompute_every")

    def prepare(self, objective: Objective, groups: Groups, values: Values | None = None) -> None:
        """Distribute the model and build its optimizer. `values` fills a model on meta.

        Every parameter that will ever train must be trainable here: DDP and FSDP ignore one for
        good if it is frozen when they wrap the model.
        """
        model = objective.model
        self.objective, self.groups = objective, groups
        self.runner: nn.Module = objective
        self.matrices = muon_matrices(self.config.optimizer, model)
        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        names = {id(parameter): name for name, parameter in model.named_parameters()}
        self._names, self._values = names, values
        tied = model.named_parameters(remove_duplicate=False)
        self.aliases = {name: names[id(p)] for name, p in tied if name != names[id(p)]}
        for name in groups.owners:
            model.get_parameter(name).requires_grad_(not groups.config_of(name).always_frozen)
        self.parameters = self.distribute(model)
        self.optimizer = self.make_optimizer()
        self._values = None  # it may hold a file's weights

    def distribute(self, model: nn.Module) -> dict[str, nn.Parameter]:
        """Put the model on its devices, and return the parameters that this rank holds."""
        if self.config.memory.recompute_every:
            recompute(model, self.config.memory.recompute_every)
        return self.wrap(model)

    def wrap(self, model: nn.Module) -> dict[str, nn.Parameter]:
        self.fill(model.parameters())
        return dict(model.to(self.root_device).named_parameters())

    def fill(self, parameters: Iterable[nn.Parameter]) -> None:
        """Materialize the parameters that are on meta, reading one whole tensor at a time."""
        for parameter in parameters:
            if not parameter.is_meta:
                continue
            data = torch.empty_like(parameter, device=self.root_device)
            if data.numel():
                assert self._values is not None
                name = self._names[id(parameter)]
                data.copy_(self.unsharded_part(name, self._values(name)))
            filled = nn.Parameter(data, parameter.requires_grad)
            vars(filled).update(vars(parameter))
            torch.utils.swap_tensors(parameter, filled)  # in place, so tied weights stay tied

    def make_optimizer(self) -> torch.optim.Optimizer:
        return build_optimizer(self.config, self.parameters, self.groups, self.matrices, self)

    def set_trainable(self, names: Sequence[str]) -> None:
        for name, parameter in self.parameters.items():
            parameter.requires_grad_(name in names)

    # The step

    def backward_passes(self, batches: Sequence[MicroBatch], scale: float) -> Sums:
        parts = []
        for index, batch in enumerate(batches):
            with self.pass_context(last=index == len(batches) - 1):
                with self.activation_context():
                    sums = Sums(*self.runner(*batch))
                self.run_backward(sums.loss if scale == 1 else sums.loss * scale)
            parts.append(sums._replace(loss=sums.loss.detach()))
        return add_up(parts if self.reports else [], self.root_device)

    def pass_context(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext()

    def activation_context(self) -> AbstractContextManager[Any]:
        """The context of a forward pass, which decides where its saved tensors are kept."""
        on_host = "activations" in self.offloaded
        return activations_on_host(self.root_device) if on_host else nullcontext()

    def run_backward(self, loss: Tensor) -> None:
        loss.backward()

    def gradients(self) -> list[tuple[Tensor, int]]:
        held = self.parameters.items()
        return [(local(p.grad), self.copies(name)) for name, p in held if p.grad is not None]

    def copies(self, name: str) -> int:
        """How many ranks hold each element of a parameter."""
        return self.world_size

    def update(self) -> None:
        self.optimizer.step()
        self.discard()

    def discard(self) -> None:
        self.optimizer.zero_grad()

    def close(self) -> None:
        """Free the weights and the optimizer's state, even if a library still refers to them."""
        self.optimizer.state.clear()
        for parameter in self.parameters.values():
            if type(parameter) is nn.Parameter:
                parameter.data = parameter.new_empty(0)

    def share_buffers(self) -> None:
        """Give every rank the buffers that a checkpoint takes: rank 0's running statistics."""
        if self.layout.data > 1 and self.layout.stages == 1:
            for name, buffer in self.objective.model.named_buffers():
                if name in self.shapes:
                    dist.broadcast(buffer, 0)

    def evaluate(self, batch: MicroBatch) -> Sums | None:
        sums = Sums(*self.infer(*batch))
        return sums if self.reports else None

    def infer(self, data: Any, keys: Tensor | None = None) -> Any:
        """A forward pass with no backward pass."""
        return self.runner(data, keys)

    def release(self) -> None:
        """Free the weights that `infer` has left gathered."""

    def on_validation_end(self) -> None:
        self.release()

    @property
    def rows(self) -> range:
        share = self.config.data.batch_size // self.layout.data
        return range(self.data_rank * share, (self.data_rank + 1) * share)

    def run_model(self, work: Callable[[nn.Module], T]) -> T:
        call = ModelCall(work)
        with torch.no_grad(), evaluating(self.objective):
            self.infer(call)
        self.release()
        return call.result

    def gather_rows(self, value: T) -> list[T]:
        return self.ranks.all_gather(value)[:: self.layout.tensor * self.layout.stages]

    def sum_over_world(self, values: Tensor) -> Tensor:
        if self.world_size > 1:
            dist.all_reduce(values)
        return values

    def watch_replay(self) -> None:
        """Follow a replay with a collective, since NCCL's watchdog cannot see inside a graph."""
        if self.layout.backend == "nccl":
            self.sum_over_world(torch.zeros(1, device=self.root_device))

    def sum_metrics(self, metrics: dict[str, Tensor]) -> dict[str, float]:
        totals: dict[str, float] = {}
        for part in self.ranks.all_gather({name: float(x) for name, x in metrics.items()}):
            for name, value in part.items():
                totals[name] = totals.get(name, 0.0) + value
        return totals

    # Gathering and splitting tensors. Every rank that holds the parameter must call `whole`.

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        return tensor

    def part(self, name: str, whole: Tensor) -> Tensor:
        """This rank's part of a whole tensor, on the optimizer's device."""
        return self.unsharded_part(name, whole).to(self.root_device)

    def unsharded_part(self, name: str, whole: Tensor) -> Tensor:
        """The part that this rank's passes compute with, before FSDP or ZeRO shards it."""
        return whole

    def optimized(self, name: str) -> Tensor:
        """The tensor that the optimizer updates for a parameter, and keys its state by."""
        return self.parameters[name]

    def whole_weight(self, name: str) -> Tensor:
        return self.whole(name, self.parameters[name].detach())

    def writer(self, name: str) -> int:
        """The rank that contributes this tensor to a checkpoint."""
        return 0

    def first_name(self, name: str) -> str:
        """The name under which `parameters` has a weight. Only a tied weight has others."""
        return self.aliases.get(name, name)

    def held_weights(self) -> dict[str, Tensor]:
        """This rank's part of each entry of the model's state dict, if it has one."""
        held = dict(self.objective.model.named_buffers(remove_duplicate=False)) | self.parameters
        return {
            name: held[first] for name in self.shapes if (first := self.first_name(name)) in held
        }

    def whole_weights(self) -> Iterator[tuple[str, Tensor]]:
        """The `held_weights`, gathered one at a time."""
        for name, tensor in self.held_weights().items():
            first = self.first_name(name)
            yield name, self.whole_weight(first) if first in self.parameters else tensor

    def held_bytes(self) -> int:
        """Parameters and optimizer state on this rank, each storage counted once."""
        state = [x for entry in self.optimizer.state.values() for x in entry.values()]
        tensors = [local(x) for x in (*self.held_tensors(), *state) if isinstance(x, Tensor)]
        storages = (tensor.untyped_storage() for tensor in tensors)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def held_tensors(self) -> list[Tensor]:
        return [parameter.detach() for parameter in self.parameters.values()]

    # What Lightning asks of a strategy

    def setup(self, trainer: Trainer) -> None:
        self.optimizers = [self.optimizer]

    def setup_environment(self) -> None:
        """`Ranks` has chosen the device and joined the others."""

    def model_to_device(self) -> None:
        """`prepare` has already moved the model."""

    def teardown(self) -> None:
        """Drop the captured step: NCCL cannot shut down while a graph holds its collectives.

        The model stays on its devices, for the callbacks that end a run.
        """
        if program := getattr(self.lightning_module, "program", None):
            program.drop_graph()

    @property
    def root_device(self) -> torch.device:
        return self.ranks.device

    @property
    def global_rank(self) -> int:
        return self.ranks.rank

    @property
    def local_rank(self) -> int:
        return self.ranks.local_rank

    @property
    def node_rank(self) -> int:
        return self.ranks.rank // self.layout.devices

    @property
    def world_size(self) -> int:
        return self.ranks.world

    def barrier(self, name: str | None = None) -> None:
        self.ranks.all_max([0])

    def broadcast(self, obj: T, src: int = 0) -> T:
        return self.ranks.broadcast(obj, src)

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        if not isinstance(tensor, Tensor) or self.world_size == 1:
            return tensor
        return sync_tensor(tensor, group, reduce_op)


def build_strategy(config: Config, layout: Layout, ranks: Ranks) -> Strategy:
    return cast(Strategy, config.parallel.load()(config, layout, ranks))


def require_of_layout(holds: object, layout: Layout, need: str) -> None:
    if not holds:
        raise UsageError(f"parallel={layout.name} needs {need}. Use parallel=fsdp or ddp.")
