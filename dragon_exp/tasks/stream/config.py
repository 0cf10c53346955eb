"""Schema: next-token prediction with carried state, and its checks."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from dragon_exp.config.fields import result
from dragon_exp.data.config import GptConfig, LmConfig, TextConfig
from dragon_exp.errors import UsageError
from dragon_exp.parallel.config import PipelineConfig

if TYPE_CHECKING:
    from dragon_exp.config.schema import Config

VAL_STRETCH = 64  # a stretch is read in order, so a longer one leaves fewer rows to share out


@dataclass
class StreamConfig(LmConfig):
    name: str = "lm_stream"
    stretch: int | None = result(
        None,
        "Windows that a row reads before its state is reset; null is its share of the corpus.",
        least=1,
    )
    val_stretch: int | None = result(
        None, f"The same in validation; null is `stretch`, or else {VAL_STRETCH}.", least=1
    )
    chunk: int | None = result(
        None, "Tokens in one pass, where the gradient is cut; null is a whole window.", least=1
    )


def stream_of(config: "Config") -> StreamConfig | None:
    return config.task if isinstance(config.task, StreamConfig) else None


def check(config: "Config") -> None:
    task, data = stream_of(config), config.data
    if task is None:
        return
    if not isinstance(data, TextConfig):
        raise UsageError(
            "task=lm_stream reads a text in order, and your dataset's rows have none. "
            "Use data=text, or task=lm."
        )
    if isinstance(config.model, GptConfig):
        raise UsageError("task=lm_stream carries a model's state, and a GPT has none. Use task=lm.")
    if isinstance(config.parallel, PipelineConfig):
        raise UsageError(
            f"task=lm_stream does not run under parallel={config.parallel.name}: a pipeline's "
            "stages take and return no state. Use parallel=fsdp or tensor."
        )
    if task.chunk and data.seq_len % task.chunk:
        raise UsageError(
            f"data.seq_len ({data.seq_len}) must be a multiple of task.chunk ({task.chunk}). "
            "Change either."
        )
