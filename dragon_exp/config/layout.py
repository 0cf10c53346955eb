"""From `parallel` and the machine to a concrete layout: world = data × tensor × stages."""

from dataclasses import dataclass

from dragon_exp.config.schema import Config, ParallelConfig
from dragon_exp.errors import UsageError


@dataclass(frozen=True)
class Machine:
    gpus: int = 0
    bf16: bool = False
    mps: bool = False
    launched: int | None = None  # processes a node, when torchrun or srun started them

    @property
    def accelerator(self) -> str:
        return "cuda" if self.gpus else "mps" if self.mps else "cpu"


@dataclass(frozen=True)
class Layout:
    """The devices, ranks and precision of a run, with every `auto` resolved."""

    name: str
    accelerator: str
    backend: str
    precision: str
    devices: int
    num_nodes: int
    tensor: int
    stages: int
    virtual: int  # ranges of layers on each stage
    shard: int  # data ranks that share one copy of the weights, under FSDP
    micro_batch_size: int  # an upper bound, if memory probes have yet to choose it
    note: str | None = None  # why the run is not on the machine's accelerator

    @property
    def world(self) -> int:
        return self.devices * self.num_nodes

    @property
    def data(self) -> int:
        return self.world // (self.tensor * self.stages)

    def coordinates(self, rank: int) -> tuple[int, int, int]:
        """A rank's place along data, tensor and stages."""
        rest, stage = divmod(rank, self.stages)
        return (*divmod(rest, self.tensor), stage)


def resolve_layout(config: Config, machine: Machine) -> Layout:
    """The layout that `config` means on `machine`, or an error that says what would work."""
    parallel = config.parallel
    accelerator, note = _accelerator(config, machine)
    devices = _devices(parallel, accelerator, machine)
    world = devices * parallel.num_nodes
    (stages, virtual), tensor = parallel.pipeline_shape(), parallel.tensor_ranks(world)
    check_divides(stages, "parallel.pipeline_stages", world, "the number of ranks")
    check_divides(tensor, "parallel.tensor_size", world, "the number of ranks")
    data = world // (tensor * stages)
    parallel.check_sizes(config, tensor)

    backend: str = parallel.backend
    if backend == "auto":
        backend = "nccl" if accelerator == "cuda" else "gloo"
    if backend == "nccl" and accelerator != "cuda":
        raise UsageError("parallel.backend=nccl needs CUDA. Use parallel.backend=gloo.")
    if backend == "nccl" and devices > machine.gpus and not machine.launched:
        share = "" if stages > 1 else " share them with parallel.backend=gloo,"
        raise UsageError(
            f"parallel={parallel.name} with {devices} devices needs as many GPUs, and there are "
            f"{machine.gpus}. Lower parallel.devices,{share} or set trainer.accelerator=cpu."
        )
    if accelerator == "cuda" and backend == "gloo":
        parallel.check_cuda_on_gloo(world)
    _check_offload(config, accelerator)

    precision: str = config.trainer.precision
    if precision == "auto":
        precision = "bf16" if accelerator == "cuda" and machine.bf16 else "fp32"
    if precision == "bf16" and accelerator == "cuda" and not machine.bf16:
        raise UsageError("This GPU has no bf16. Use trainer.precision=fp16 or fp32.")
    if getattr(parallel, "param_dtype", None) not in (None, precision):
        raise UsageError("parallel.param_dtype=bf16 needs trainer.precision=bf16.")
    return Layout(
        parallel.name,
        accelerator,
        backend,
        precision,
        devices,
        parallel.num_nodes,
        tensor,
        stages,
        virtual,
        parallel.shard_ranks(devices, data),
        _micro_batch_size(config, data, stages, virtual),
        note,
    )


def _accelerator(config: Config, machine: Machine) -> tuple[str, str | None]:
    parallel, asked = config.parallel, config.trainer.accelerator
    found = machine.accelerator
    if asked not in ("auto", "cpu", found):
        raise UsageError(
            f"trainer.accelerator={asked}, but torch finds no such device. Use auto or cpu."
        )
    if asked == "cpu" or found == "cpu" or parallel.name == "single":
        return (found if asked == "auto" else asked), None
    stages, _ = parallel.pipeline_shape()
    if found == "mps":
        why = f"parallel={parallel.name} does not run on MPS"
    elif machine.gpus * parallel.num_nodes < stages and not machine.launched:
        why = f"{stages} pipeline stages need a GPU each, and there are {machine.gpus}"
    else:
        return found, None
    if asked == "auto" and parallel.devices == "auto":
        return "cpu", f"{why}, so this run uses CPU ranks."
    raise UsageError(f"{why}. Set trainer.accelerator=cpu, or parallel=single.")


def _devices(parallel: ParallelConfig, accelerator: str, machine: Machine) -> int:
    if parallel.name == "single":
        return 1
    if parallel.devices != "auto":
        return parallel.devices
    if machine.launched:
        return machine.launched
    if accelerator == "cuda":
        return machine.gpus
    return parallel.fewest_devices


def _micro_batch_size(config: Config, data: int, stages: int, virtual: int) -> int:
    batch, asked = config.data.batch_size, config.data.micro_batch_size
    if asked == "auto" and stages > 1:
        raise UsageError(
            f"parallel={config.parallel.name} fixes its schedule before it can probe. Set "
            "data.micro_batch_size to a number, or to null for two micro-batches a stage."
        )
    micro = asked if isinstance(asked, int) else None
    check_divides(data, "the number of data-parallel ranks", batch, "data.batch_size")
    share = batch // data
    if micro is not None:
        check_divides(micro, "data.micro_batch_size", share, "a rank's share of data.batch_size")
    # A pipeline needs a micro-batch for each stage, and idles less with twice as many.
    counts = [
        count
        for count in range(stages, share + 1)
        if share % count == 0 and (virtual == 1 or count % stages == 0)
    ]
    if micro is None and counts:
        wanted = 1 if stages == 1 else 2 * stages
        return share // min(counts, key=lambda count: abs(count - wanted))
    if micro is None or share // micro not in counts:
        need = "at least" if virtual == 1 else "a multiple of"
        raise UsageError(
            f"parallel={config.parallel.name} needs {need} {stages} micro-batches from a rank's "
            f"{share} rows. Lower data.micro_batch_size or raise data.batch_size."
        )
    return micro


def check_divides(part: int, part_name: str, whole: int, whole_name: str) -> None:
    if whole % part:
        raise UsageError(
            f"{whole_name} ({whole}) must be a multiple of {part_name} ({part}). Change either."
        )


def offloaded(config: Config) -> set[str]:
    """Which of `activations`, `optimizer` and `parameters` are kept on the host."""
    asked: str = config.memory.offload
    parts = set(config.parallel.offloadable) if asked == "all" else {asked} - {"none"}
    return parts | {"optimizer"} if "parameters" in parts else parts


def _check_offload(config: Config, accelerator: str) -> None:
    asked, possible = config.memory.offload, config.parallel.offloadable
    if asked == "none":
        return
    if asked not in (*possible, "all"):
        where = "fsdp, hsdp, hybrid or ZeRO 3" if asked == "parameters" else "deepspeed_zero"
        raise UsageError(
            f"memory.offload={asked} needs parallel={where}. This layout can offload "
            f"{' or '.join(possible)}."
        )
    if config.trainer.compile is True and "activations" in offloaded(config):
        raise UsageError(
            f"memory.offload={asked} would save no activations, since a compiled pass hands them "
            "over only at its end. Set trainer.compile=false, or use memory.recompute_every=1."
        )
    if accelerator != "cuda":
        raise UsageError(
            f"memory.offload={asked} moves tensors from a CUDA GPU to the host, and this run is "
            f"on {accelerator}. Set memory.offload=none, and try memory.recompute_every=1."
        )
