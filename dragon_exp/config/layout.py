"""From `parallel` and the machine to a concrete layout: world = data × tensor × stages."""

from dataclasses import dataclass

from dragon_exp.config.memory import check_offload
from dragon_exp.config.schema import Config
from dragon_exp.data.config import DragonConfig, SizedModel, TextConfig
from dragon_exp.errors import UsageError
from dragon_exp.parallel import config as kinds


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
    """What each `auto` became."""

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
    micro_batch_size: int  # where probes choose it, the most, until they have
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
    stages = parallel.pipeline_stages if isinstance(parallel, kinds.PipelineConfig) else 1
    virtual = parallel.virtual_stages if isinstance(parallel, kinds.InterleavedConfig) else 1
    tensor = _tensor_size(parallel, world)
    _divides(stages, "parallel.pipeline_stages", world, "the number of ranks")
    _divides(tensor, "parallel.tensor_size", world, "the number of ranks")
    data = world // (tensor * stages)
    _check_model(config, tensor, stages * virtual)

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
    if accelerator == "cuda" and backend == "gloo" and stages > 1:
        raise UsageError(
            "gloo cannot send CUDA tensors down a pipeline. Use parallel.backend=nccl."
        )
    shares_weights = getattr(parallel, "zero_stage", None) == 3 and world > 1
    if accelerator == "cuda" and backend == "gloo" and shares_weights:
        # It stages CUDA tensors through the host, and copies a rank's own gradient over the sum.
        raise UsageError(
            "DeepSpeed's ZeRO 3 sums CUDA gradients wrongly on gloo. Use parallel.backend=nccl, "
            "parallel.zero_stage=2 or parallel=fsdp."
        )

    check_offload(config, accelerator)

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
        _shard_size(parallel, devices, data),
        _micro_batch_size(config, data, stages, virtual),
        note,
    )


def fewest_ranks(parallel: kinds.ParallelConfig) -> int:
    """The fewest ranks that make the layout real."""
    if isinstance(parallel, kinds.PipelineConfig):
        return parallel.pipeline_stages
    if isinstance(parallel, kinds.TensorConfig):
        size = 2 if parallel.tensor_size == "auto" else parallel.tensor_size
        return size * (2 if isinstance(parallel, kinds.HybridConfig) else 1)
    if isinstance(parallel, kinds.HsdpConfig):
        return 2 * (2 if parallel.shard_size == "auto" else parallel.shard_size)
    return 1 if parallel.name == "single" else 2


def _accelerator(config: Config, machine: Machine) -> tuple[str, str | None]:
    parallel, asked = config.parallel, config.trainer.accelerator
    found = machine.accelerator
    if asked not in ("auto", "cpu", found):
        raise UsageError(
            f"trainer.accelerator={asked}, but torch finds no such device. Use auto or cpu."
        )
    if asked == "cpu" or found == "cpu" or parallel.name == "single":
        return (found if asked == "auto" else asked), None
    stages = getattr(parallel, "pipeline_stages", 1)
    if found == "mps":
        why = f"parallel={parallel.name} does not run on MPS"
    elif machine.gpus * parallel.num_nodes < stages and not machine.launched:
        why = f"{stages} pipeline stages need a GPU each, and there are {machine.gpus}"
    else:
        return found, None
    if asked == "auto" and parallel.devices == "auto":
        return "cpu", f"{why}, so this run uses CPU ranks."
    raise UsageError(f"{why}. Set trainer.accelerator=cpu, or parallel=single.")


def _devices(parallel: kinds.ParallelConfig, accelerator: str, machine: Machine) -> int:
    if parallel.name == "single":
        return 1
    if parallel.devices != "auto":
        return parallel.devices
    if machine.launched:
        return machine.launched
    if accelerator == "cuda":
        return machine.gpus
    return -(-fewest_ranks(parallel) // parallel.num_nodes)


def _tensor_size(parallel: kinds.ParallelConfig, world: int) -> int:
    if not isinstance(parallel, kinds.TensorConfig):
        return 1
    if isinstance(parallel, kinds.HybridConfig):
        return min(2, world) if parallel.tensor_size == "auto" else parallel.tensor_size
    if parallel.tensor_size not in ("auto", world):
        raise UsageError(
            f"parallel=tensor splits over all {world} ranks, not parallel.tensor_size="
            f"{parallel.tensor_size}. Make them equal, or use parallel=hybrid."
        )
    return world


def _shard_size(parallel: kinds.ParallelConfig, devices: int, data: int) -> int:
    if not isinstance(parallel, kinds.HsdpConfig):
        return data if getattr(parallel, "data_parallel", parallel.name) == "fsdp" else 1
    size = parallel.shard_size
    if size == "auto":
        size = devices if parallel.num_nodes > 1 else min(2, data)
    _divides(size, "parallel.shard_size", data, "the number of ranks")
    return size


def _check_model(config: Config, tensor: int, ranges: int) -> None:
    model, parallel = config.model, config.parallel
    if isinstance(model, SizedModel) and model.n_layer < ranges:
        raise UsageError(
            f"parallel={parallel.name} cuts the layers into {ranges} ranges, but model.n_layer is "
            f"{model.n_layer}. Use fewer stages or more layers."
        )
    if not isinstance(parallel, kinds.TensorConfig):
        return
    if isinstance(model, DragonConfig):
        check_split(parallel, tensor, model.n_head, model.n_neurons // model.n_head)
    if parallel.sequence_parallel and isinstance(config.data, TextConfig):
        _divides(tensor, "parallel.tensor_size", config.data.seq_len, "data.seq_len")


def check_split(parallel: kinds.TensorConfig, ranks: int, heads: int, neurons: int) -> None:
    """Refuse a partition that `heads` heads of `neurons` neurons each do not allow."""
    if parallel.partition == "head_aligned" and heads % ranks:
        raise UsageError(
            f"{ranks} ranks cannot each hold whole heads of model.n_head={heads}. "
            "Change either, or set parallel.partition=contiguous."
        )
    if parallel.partition == "contiguous" and neurons % (2 * ranks):
        raise UsageError(
            f"{ranks} ranks cannot split a head's {neurons} neurons between rotary pairs. "
            f"Make model.n_neurons a multiple of {2 * ranks * heads}."
        )


def _micro_batch_size(config: Config, data: int, stages: int, virtual: int) -> int:
    batch, asked = config.data.batch_size, config.data.micro_batch_size
    if asked == "auto" and stages > 1:
        raise UsageError(
            f"parallel={config.parallel.name} fixes its schedule before it can probe. Set "
            "data.micro_batch_size to a number, or to null for two micro-batches a stage."
        )
    micro = asked if isinstance(asked, int) else None
    _divides(data, "the number of data-parallel ranks", batch, "data.batch_size")
    share = batch // data
    if micro is not None:
        _divides(micro, "data.micro_batch_size", share, "a rank's share of data.batch_size")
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


def _divides(part: int, part_name: str, whole: int, whole_name: str) -> None:
    if whole % part:
        raise UsageError(
            f"{whole_name} ({whole}) must be a multiple of {part_name} ({part}). Change either."
        )
