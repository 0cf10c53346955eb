"""Schema: parallel layouts and memory savers."""

from dataclasses import dataclass
from typing import Literal

from dragon_exp.config.fields import Node, execution, result

Narrow = Literal["bf16", "fp16"]
_MOST_RANKS = 2**16


@dataclass
class ParallelConfig(Node):
    name: str = "single"
    devices: Literal["auto"] | int = execution(
        "auto",
        "Processes a node: every GPU, or on CPU the fewest that the layout needs.",
        least=1,
        most=_MOST_RANKS,
    )
    num_nodes: int = execution(1, "Nodes, started by torchrun or srun.", least=1, most=_MOST_RANKS)
    backend: Literal["auto", "nccl", "gloo"] = execution(
        "auto", "NCCL on CUDA, otherwise gloo. On gloo, ranks may share a GPU."
    )
    timeout_minutes: float | None = execution(
        None,
        "How long a rank waits for the others in a collective; null is 10 on NCCL and 30 on gloo.",
        least=0.01,
        most=7 * 24 * 60,
    )


@dataclass
class DdpConfig(ParallelConfig):
    name: str = "ddp"
    bucket_cap_mb: float = execution(25.0, "Size of DDP's gradient buckets.", above=0, most=2**20)
    gradient_as_bucket_view: bool = execution(False, "Keep DDP's gradients in its buckets.")


@dataclass
class FsdpConfig(ParallelConfig):
    name: str = "fsdp"
    reshard_after_forward: bool = execution(
        True,
        "Free the gathered weights of a separate layer (a Dragon has none) after its forward pass.",
    )
    param_dtype: Literal["bf16"] | None = result(None, "Gather weights in this dtype. Lossy.")
    reduce_dtype: Literal["bf16"] | None = result(None, "Reduce gradients in this dtype. Lossy.")


@dataclass
class HsdpConfig(FsdpConfig):
    name: str = "hsdp"
    shard_size: Literal["auto"] | int = execution(
        "auto",
        "Ranks that shard one replica: a node's, or 2 on a single node.",
        least=1,
        most=_MOST_RANKS,
    )


@dataclass
class ZeroConfig(ParallelConfig):
    name: str = "deepspeed_zero"
    zero_stage: int = execution(
        2, "Shard optimizer state (1), gradients too (2), weights too (3).", least=1, most=3
    )


@dataclass
class PipelineConfig(ParallelConfig):
    name: str = "gpipe"
    pipeline_stages: int = execution(
        2, "Ranks in a pipeline; further ones are replicas.", least=2, most=_MOST_RANKS
    )
    transport_dtype: Narrow | None = result(None, "Send activations in this dtype. Lossy.")
    cache_summaries: bool = execution(
        True, "Under `interleaved`, send a block summary to each rank only once."
    )


@dataclass
class DeepSpeedPipelineConfig(PipelineConfig):
    name: str = "deepspeed_pipeline"


@dataclass
class InterleavedConfig(PipelineConfig):
    name: str = "interleaved"
    virtual_stages: int = execution(2, "Ranges of layers on each rank.", least=2, most=4096)


@dataclass
class TensorConfig(ParallelConfig):
    name: str = "tensor"
    tensor_size: Literal["auto"] | int = execution(
        "auto",
        "Ranks that split the neurons: all under `tensor`, 2 under `hybrid`.",
        least=1,
        most=_MOST_RANKS,
    )
    partition: Literal["head_aligned", "contiguous"] = execution(
        "head_aligned", "A rank holds whole heads, or a range of every head's neurons."
    )
    sequence_parallel: bool = execution(False, "Run the norms on a slice of the tokens.")


@dataclass
class HybridConfig(TensorConfig, FsdpConfig, DdpConfig):
    name: str = "hybrid"
    data_parallel: Literal["fsdp", "ddp"] = execution("fsdp", "What joins the tensor groups.")


@dataclass
class MemoryConfig:
    recompute_every: int = execution(
        0, "Keep only the input of every so many layers and recompute the rest; 0 is off.", least=0
    )
    lean: bool = execution(False, "Keep none of Dragon's neuron-sized activations for backward.")
    offload: Literal["none", "activations", "optimizer", "parameters", "all"] = execution(
        "none", "What waits in the host's memory instead of the GPU's."
    )
    budget_mb: float | None = execution(None, "The most MiB that a rank's tensors take.", above=0)
