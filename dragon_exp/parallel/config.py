"""The keys of each parallel layout, and what it supports."""

import math
import pkgutil
from dataclasses import dataclass
from typing import Any, Literal

from dragon_exp.config.fields import execution, keys_of, result
from dragon_exp.config.layout import check_divides
from dragon_exp.config.schema import MAX_RANKS, Config, ModelConfig, ParallelConfig
from dragon_exp.errors import UsageError

Narrow = Literal["bf16", "fp16"]


@dataclass
class SingleConfig(ParallelConfig):
    name: str = "single"

    implementation = "dragon_exp.parallel.base.Strategy"
    shards_weights = False

    @property
    def fewest_ranks(self) -> int:
        return 1

    def check(self, config: Config) -> None:
        if self.devices not in ("auto", 1) or self.num_nodes > 1:
            raise UsageError("parallel=single is one process. For more, use parallel=ddp or fsdp.")
        for key in ("backend", "timeout_minutes"):
            if self.is_set(key):
                raise UsageError(f"parallel.{key} has no effect on one process. Use parallel=ddp.")


@dataclass
class DdpConfig(ParallelConfig):
    name: str = "ddp"
    bucket_cap_mb: float = execution(25.0, "Size of DDP's gradient buckets.", above=0, most=2**20)
    gradient_as_bucket_view: bool = execution(False, "Keep DDP's gradients in its buckets.")

    implementation = "dragon_exp.parallel.ddp.DdpStrategy"
    shards_weights = False


@dataclass
class FsdpConfig(ParallelConfig):
    name: str = "fsdp"
    reshard_after_forward: bool = execution(
        True,
        "Free the gathered weights of a separate layer (a Dragon has none) after its forward pass.",
    )
    param_dtype: Literal["bf16"] | None = result(None, "Gather weights in this dtype. Lossy.")
    reduce_dtype: Literal["bf16"] | None = result(None, "Reduce gradients in this dtype. Lossy.")

    implementation = "dragon_exp.parallel.fsdp.FsdpStrategy"

    @property
    def offloadable(self) -> list[str]:
        return ["activations", "parameters"]

    def shard_ranks(self, devices: int, data: int) -> int:
        return data

    def gathers_for_each_pass(self, model: ModelConfig) -> bool:
        return not model.shares_layer_weights


@dataclass
class HsdpConfig(FsdpConfig):
    name: str = "hsdp"
    shard_size: Literal["auto"] | int = execution(
        "auto",
        "Ranks that shard one replica: a node's, or 2 on a single node.",
        least=1,
        most=MAX_RANKS,
    )

    @property
    def fewest_ranks(self) -> int:
        return 2 * (2 if self.shard_size == "auto" else self.shard_size)

    def shard_ranks(self, devices: int, data: int) -> int:
        size = self.shard_size
        if size == "auto":
            size = devices if self.num_nodes > 1 else min(2, data)
        check_divides(size, "parallel.shard_size", data, "the number of ranks")
        return size


@dataclass
class ZeroConfig(ParallelConfig):
    name: str = "deepspeed_zero"
    zero_stage: int = execution(
        2, "Shard optimizer state (1), gradients too (2), weights too (3).", least=1, most=3
    )

    implementation = "dragon_exp.parallel.deepspeed.zero.ZeroStrategy"
    can_capture = False
    uses_deepspeed = True
    plan_note = (
        "DeepSpeed's engine is not traced: its share of the memory and the bytes sent follow its "
        "rules, at their most."
    )

    @property
    def offloadable(self) -> list[str]:
        return ["activations", "optimizer", *["parameters"] * (self.zero_stage == 3)]

    def gathers_for_each_pass(self, model: ModelConfig) -> bool:
        return self.zero_stage == 3

    def check(self, config: Config) -> None:
        if not config.optimizer.is_elementwise:
            raise UsageError(
                "ZeRO gives the optimizer flat slices of the weights, which suits only adamw, "
                "bitnet and sgd. Muon needs whole matrices. Use parallel=fsdp."
            )
        for name, group in config.groups.items():
            if group.freezes and not group.always_frozen and group.freeze_until != 0:
                raise UsageError(
                    f"ZeRO cannot freeze or thaw groups.{name} in mid-run. Use parallel=fsdp."
                )

    def check_cuda_on_gloo(self, world: int) -> None:
        # gloo moves CUDA tensors through the host, and a rank's own gradient overwrites the sum.
        if self.zero_stage == 3 and world > 1:
            raise UsageError(
                "DeepSpeed's ZeRO 3 sums CUDA gradients wrongly on gloo. Use "
                "parallel.backend=nccl, parallel.zero_stage=2 or parallel=fsdp."
            )


@dataclass
class PipelineConfig(ParallelConfig):
    name: str = "gpipe"
    pipeline_stages: int = execution(
        2, "Ranks in a pipeline; further ones are replicas.", least=2, most=MAX_RANKS
    )
    transport_dtype: Narrow | None = result(None, "Send activations in this dtype. Lossy.")
    cache_summaries: bool = execution(
        True, "Under `interleaved`, send a block summary to each rank only once."
    )

    implementation = "dragon_exp.parallel.pipeline.torch_engine.TorchPipelineStrategy"
    is_pipeline = True
    can_capture = False
    plan_note = "The pipeline engine's own buffers are not traced."

    @property
    def fewest_ranks(self) -> int:
        return self.pipeline_stages

    def pipeline_shape(self) -> tuple[int, int]:
        return self.pipeline_stages, 1

    def check_sizes(self, config: Config, tensor_ranks: int) -> None:
        layers, ranges = config.model.n_layer, math.prod(self.pipeline_shape())
        if layers is not None and layers < ranges:
            raise UsageError(
                f"parallel={self.name} cuts the layers into {ranges} ranges, but model.n_layer is "
                f"{layers}. Use fewer stages or more layers."
            )

    def check_cuda_on_gloo(self, world: int) -> None:
        raise UsageError(
            "gloo cannot send CUDA tensors down a pipeline. Use parallel.backend=nccl."
        )


@dataclass
class DeepSpeedPipelineConfig(PipelineConfig):
    name: str = "deepspeed_pipeline"

    implementation = "dragon_exp.parallel.deepspeed.pipeline.DeepSpeedPipelineStrategy"
    uses_deepspeed = True


@dataclass
class InterleavedConfig(PipelineConfig):
    name: str = "interleaved"
    virtual_stages: int = execution(2, "Ranges of layers on each rank.", least=2, most=4096)

    def pipeline_shape(self) -> tuple[int, int]:
        return self.pipeline_stages, self.virtual_stages


@dataclass
class TensorConfig(ParallelConfig):
    name: str = "tensor"
    tensor_size: Literal["auto"] | int = execution(
        "auto",
        "Ranks that split the neurons: all under `tensor`, 2 under `hybrid`.",
        least=1,
        most=MAX_RANKS,
    )
    partition: Literal["head_aligned", "contiguous"] = execution(
        "head_aligned", "A rank holds whole heads, or a range of every head's neurons."
    )
    sequence_parallel: bool = execution(False, "Run the norms on a slice of the tokens.")

    implementation = "dragon_exp.parallel.tensor.TensorStrategy"

    @property
    def fewest_ranks(self) -> int:
        return 2 if self.tensor_size == "auto" else self.tensor_size

    def tensor_ranks(self, world: int) -> int:
        if self.tensor_size not in ("auto", world):
            raise UsageError(
                f"parallel=tensor splits over all {world} ranks, not parallel.tensor_size="
                f"{self.tensor_size}. Make them equal, or use parallel=hybrid."
            )
        return world

    def check(self, config: Config) -> None:
        if not config.model.is_splittable:
            raise UsageError(
                f"parallel={self.name} splits Dragon's neurons, and does not split "
                f"{config.model.title}. Use parallel=fsdp."
            )
        config.model.check_splittable(self.name)
        if not config.optimizer.takes_split_matrices:
            raise UsageError(
                f"Under parallel={self.name} your optimizer would see parts of matrices, and "
                "might compute something else. Use parallel=fsdp."
            )

    def check_sizes(self, config: Config, tensor_ranks: int) -> None:
        if shape := config.model.neuron_shape():
            self.check_split(tensor_ranks, *shape)
        if self.sequence_parallel and config.data.seq_len:
            check_divides(tensor_ranks, "parallel.tensor_size", config.data.seq_len, "data.seq_len")

    def check_split(self, ranks: int, heads: int, neurons: int) -> None:
        """Refuse a partition that `heads` heads of `neurons` neurons each do not allow."""
        if self.partition == "head_aligned" and heads % ranks:
            raise UsageError(
                f"{ranks} ranks cannot each hold whole heads of model.n_head={heads}. "
                "Change either, or set parallel.partition=contiguous."
            )
        if self.partition == "contiguous" and neurons % (2 * ranks):
            raise UsageError(
                f"{ranks} ranks cannot split a head's {neurons} neurons between rotary pairs. "
                f"Make model.n_neurons a multiple of {2 * ranks * heads}."
            )


@dataclass
class HybridConfig(TensorConfig, FsdpConfig, DdpConfig):
    name: str = "hybrid"
    data_parallel: Literal["fsdp", "ddp"] = execution("fsdp", "What joins the tensor groups.")

    shards_weights = True

    def load(self) -> Any:
        kind = "TensorFsdpStrategy" if self.data_parallel == "fsdp" else "TensorDdpStrategy"
        return pkgutil.resolve_name(f"dragon_exp.parallel.tensor.{kind}")

    @property
    def _data_layout(self) -> ParallelConfig:
        """The data-parallel layout across the tensor groups."""
        return FsdpConfig() if self.data_parallel == "fsdp" else DdpConfig()

    @property
    def fewest_ranks(self) -> int:
        return 2 * super().fewest_ranks

    @property
    def offloadable(self) -> list[str]:
        return self._data_layout.offloadable

    def tensor_ranks(self, world: int) -> int:
        return min(2, world) if self.tensor_size == "auto" else self.tensor_size

    def shard_ranks(self, devices: int, data: int) -> int:
        return self._data_layout.shard_ranks(devices, data)

    def gathers_for_each_pass(self, model: ModelConfig) -> bool:
        return self._data_layout.gathers_for_each_pass(model)

    def check(self, config: Config) -> None:
        super().check(config)
        unused = DdpConfig() if self.data_parallel == "fsdp" else FsdpConfig()
        for key in keys_of(unused).keys() - keys_of(ParallelConfig).keys():
            if self.is_set(key):
                raise UsageError(f"parallel.{key} needs parallel.data_parallel={unused.name}.")


CHOICES = [
    SingleConfig,
    DdpConfig,
    FsdpConfig,
    HsdpConfig,
    ZeroConfig,
    DeepSpeedPipelineConfig,
    PipelineConfig,
    InterleavedConfig,
    TensorConfig,
    HybridConfig,
]
