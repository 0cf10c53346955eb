"""Schema: fine-tuning on rewards, and the data whose rows are a prompt and its answer."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from dragon_exp.config.fields import MOST_FP32, Custom, Node, execution, result
from dragon_exp.data.config import DataConfig, LmConfig
from dragon_exp.errors import UsageError
from dragon_exp.parallel import config as kinds

if TYPE_CHECKING:
    from dragon_exp.config.schema import Config

# Beyond these, few puzzles have only one solution.
MOST_BLANKS = {4: 12, 9: 55}


@dataclass
class ExamplesConfig(DataConfig):
    val_prompts: int = result(512, "Most prompts in a validation.", least=1)
    val_max_tokens: int = result(2_000_000, "Most tokens of prompts in a validation.", least=1)

    def validation_rows(self, longest_prompt: int) -> int:
        return min(self.val_prompts, max(1, self.val_max_tokens // longest_prompt))

    @property
    def stop_text(self) -> str | None:
        """What ends an answer."""
        return "\n"


@dataclass
class SudokuConfig(ExamplesConfig):
    name: str = "sudoku"
    size: int = result(4, "Cells in a row of the grid: 4 or 9.")
    blanks: int | None = result(None, "Empty cells in a puzzle; null is half of them.", least=1)


@dataclass
class PromptsConfig(ExamplesConfig):
    name: str = "prompts"
    path: str | None = result(None, "JSON Lines: a file, folder or glob.", by_content=True)
    val_path: str | None = result(
        None, "Validation prompts; null holds out some of `path`.", by_content=True
    )
    encoding: str = result("utf-8-sig", "Encoding of text and JSON Lines.", by_content=True)
    tokenizer: str = result(
        "bytes", "`bytes`, a Hugging Face name, or a tokenizer.json or its folder.", by_content=True
    )
    prompt_field: str = result("prompt", "The field that the model reads.")
    completion_field: str = result("completion", "The field with the right answer, if any.")
    stop: str | None = result("\n", "Text that ends an answer; `\\n` and `\\t` are understood.")
    max_prompt_tokens: int = result(2048, "A longer prompt is refused.", least=1)
    val_fraction: float = result(0.1, "Share held out, without `val_path`.", above=0, below=1)

    @property
    def stop_text(self) -> str | None:
        return self.stop and self.stop.replace("\\n", "\n").replace("\\t", "\t")


@dataclass
class GdpoConfig(Node):
    name: str = "gdpo"
    algorithm: Literal["gdpo", "grpo"] = result(
        "gdpo", "Standardize each reward and then their sum, or only their sum."
    )
    group_size: int = result(8, "Answers to each prompt, each a row of the batch.", least=2)
    updates_per_batch: int = result(2, "Steps on each batch of answers.", least=1)
    max_answer_tokens: int | None = result(
        None, "Where an answer is cut; null fits the longest completion.", least=1, most=2**16
    )
    temperature: float = result(1.0, "Of the answers that are trained on.", above=0)
    val_temperature: float = result(0.0, "Of the held-out answers; 0 is greedy.", least=0)
    hard_reward: Literal["exact_match", "sudoku_solved"] | Custom = result(
        "exact_match", "The goal: a built-in, or your function as `_target_`."
    )
    easy_reward: Literal["matching_characters", "sudoku_rules"] | Custom | None = result(
        "matching_characters", "Partial credit, 0 or more: a built-in, a `_target_`, or null."
    )
    hard_weight: float = result(1.0, "The hard reward's weight.", least=0)
    easy_weight: float = result(1.0, "The easy reward's weight.", least=0)
    gate: Literal["off", "fixed", "percentile"] = result(
        "percentile", "The easy reward is 0 where the hard one is under this kind of threshold."
    )
    gate_threshold: float = result(1.0, "The threshold of the `fixed` gate.")
    gate_percentile: float = result(
        0.5, "That of `percentile`, as a quantile of the group's hard rewards.", least=0, most=1
    )
    advantage_ema_decay: float | None = result(
        None, "Standardize by running averages; null uses each batch's own.", least=0, below=1
    )
    advantage_clip: float | None = result(None, "Clamp advantages to ± this.", above=0)
    ratio_clip: float | None = result(
        0.2, "Clip a token's probability ratio to 1 ± this; null does not.", above=0, most=MOST_FP32
    )
    policy_weight: float = result(1.0, "A factor on the loss.", above=0)
    shown_answers: int = execution(16, "Rollouts recorded at each validation.", least=0)


def check(config: "Config") -> None:
    _data(config)
    if isinstance(config.task, GdpoConfig):
        _task(config.task, config)
        _unused(config.task)


def _data(config: "Config") -> None:
    data = config.data
    if not isinstance(data, ExamplesConfig):
        return
    if type(config.task) not in (LmConfig, GdpoConfig, Custom):
        raise UsageError(f"data={data.name} serves task=lm and task=gdpo. Choose one of them.")
    if getattr(config.parallel, "sequence_parallel", False):
        raise UsageError(
            f"parallel.sequence_parallel splits rows of a set length, which data={data.name} "
            "does not have. Set it to false."
        )
    if isinstance(data, SudokuConfig):
        if data.size not in MOST_BLANKS:
            raise UsageError(f"data.size must be 4 or 9, not {data.size}.")
        if (data.blanks or 0) > MOST_BLANKS[data.size]:
            raise UsageError(
                f"data.blanks must be at most {MOST_BLANKS[data.size]} with data.size={data.size}, "
                "so that each puzzle has one solution."
            )
    if isinstance(data, PromptsConfig):
        if data.path is None:
            raise UsageError("data=prompts needs data.path, a JSON Lines file of prompts.")
        if data.stop == "":
            raise UsageError("data.stop is empty. For answers of a fixed length, set it to null.")


def _task(task: GdpoConfig, config: "Config") -> None:
    data = config.data
    if not isinstance(data, ExamplesConfig):
        raise UsageError(
            "task=gdpo needs prompts. Set data=sudoku, or data=prompts data.path=FILE."
        )
    if data.batch_size % task.group_size:
        raise UsageError(
            f"data.batch_size ({data.batch_size}) counts answers, so it must be a multiple of "
            f"task.group_size ({task.group_size}). Change either."
        )
    if isinstance(config.parallel, kinds.PipelineConfig):
        raise UsageError(
            f"task=gdpo samples from the whole model, which no rank of parallel="
            f"{config.parallel.name} holds. Use parallel=fsdp or tensor."
        )
    if not task.hard_weight and not (task.easy_weight and task.easy_reward):
        raise UsageError("No reward has any weight. Set task.hard_weight above 0.")


def _unused(task: GdpoConfig) -> None:
    has_easy = task.easy_reward is not None
    for key, is_used, need in (
        ("gate", has_easy, "a task.easy_reward"),
        ("easy_weight", has_easy, "a task.easy_reward"),
        ("gate_threshold", task.gate == "fixed", "task.gate=fixed"),
        ("gate_percentile", has_easy, "a task.easy_reward"),
        ("gate_percentile", task.gate == "percentile", "task.gate=percentile"),
        ("advantage_ema_decay", task.algorithm == "gdpo", "task.algorithm=gdpo"),
    ):
        if not is_used and getattr(task, key) != getattr(GdpoConfig(), key):
            raise UsageError(f"task.{key} has no effect without {need}. Set that, or remove it.")
