"""The keys of `task=gdpo`, and of the data whose rows are a prompt and its answer."""

from dataclasses import dataclass
from typing import Any, Literal

from dragon_exp.config.custom import Custom
from dragon_exp.config.fields import MOST_FP32, execution, result
from dragon_exp.config.paths import absolute, absolute_if_local
from dragon_exp.config.schema import Config, DataConfig, TaskConfig
from dragon_exp.data.config import (
    SPLITS_BY_NAME,
    FilesConfig,
    check_encoding,
    check_held_out,
    unescape,
)
from dragon_exp.data.reading.finding import find_files
from dragon_exp.errors import UsageError

# By the grid's size. With more blanks, few puzzles have only one solution.
MOST_BLANKS = {4: 12, 9: 55}
ROLLOUTS_FILE = "rollouts.jsonl"


@dataclass
class ExamplesConfig(DataConfig):
    val_prompts: int = result(512, "Most prompts in a validation.", least=1)
    val_max_tokens: int = result(2_000_000, "Most tokens of prompts in a validation.", least=1)

    is_tokenized = True

    def validation_rows(self, longest_prompt: int) -> int:
        return min(self.val_prompts, max(1, self.val_max_tokens // longest_prompt))

    @property
    def stop_text(self) -> str | None:
        return "\n"

    def check(self, config: Config) -> None:
        if config.task.name not in ("lm", "gdpo") and not isinstance(config.task, Custom):
            raise UsageError(f"data={self.name} serves task=lm and task=gdpo. Choose one of them.")
        if config.parallel.sequence_parallel:
            raise UsageError(
                f"parallel.sequence_parallel splits rows of a set length, which data={self.name} "
                "does not have. Set it to false."
            )


@dataclass
class SudokuConfig(ExamplesConfig):
    name: str = "sudoku"
    size: int = result(4, "Cells in a row of the grid: 4 or 9.")
    blanks: int | None = result(None, "Empty cells in a puzzle; null is half of them.", least=1)

    implementation = "dragon_exp.tasks.gdpo.sudoku.build_sudoku"

    def check(self, config: Config) -> None:
        super().check(config)
        if self.size not in MOST_BLANKS:
            raise UsageError(f"data.size must be 4 or 9, not {self.size}.")
        if (self.blanks or 0) > MOST_BLANKS[self.size]:
            raise UsageError(
                f"data.blanks must be at most {MOST_BLANKS[self.size]} with data.size={self.size}, "
                "so that each puzzle has one solution."
            )


@dataclass
class PromptsConfig(FilesConfig, ExamplesConfig):
    name: str = "prompts"
    path: str | None = result(None, "JSON Lines: a file, folder or glob.", by_content=True)
    val_path: str | None = result(
        None, "Validation prompts; null holds out some of `path`.", by_content=True
    )
    splits_by_name: bool = result(True, SPLITS_BY_NAME, by_content=True)
    encoding: str = result("utf-8-sig", "Encoding of text and JSON Lines.", by_content=True)
    tokenizer: str = result(
        "bytes", "`bytes`, a Hugging Face name, or a tokenizer.json or its folder.", by_content=True
    )
    prompt_field: str = result("prompt", "The field that the model reads.")
    completion_field: str = result("completion", "The field with the right answer, if any.")
    stop: str | None = result("\n", "Text that ends an answer; `\\n` and `\\t` are understood.")
    max_prompt_tokens: int = result(2048, "A longer prompt is refused.", least=1)
    val_fraction: float = result(0.1, "Share held out, without `val_path`.", above=0, below=1)

    implementation = "dragon_exp.tasks.gdpo.prompts.build_prompts"
    only_validates = False  # in `eval --data`, where `path` is `val_path` too

    @property
    def stop_text(self) -> str | None:
        return self.stop and unescape(self.stop)

    def make_paths_absolute(self) -> None:
        self.path, self.val_path = absolute(self.path), absolute(self.val_path)
        self.tokenizer = absolute_if_local(self.tokenizer, ["bytes"])

    def apply_eval_flags(self, path: str | None, keys: dict[str, Any]) -> None:
        if path is None:
            return super().apply_eval_flags(path, keys)
        find_files(path, "--data", self)
        self.path, self.val_path, self.val_fraction = path, path, PromptsConfig().val_fraction
        self.only_validates = True
        self.val_prompts = 10**6  # the whole file, up to --max-tokens
        vars(self).update(keys)

    def check(self, config: Config) -> None:
        check_held_out(self.val_path, self.val_fraction, PromptsConfig().val_fraction)
        check_encoding(self.encoding)
        super().check(config)
        if self.path is None:
            raise UsageError("data=prompts needs data.path, a JSON Lines file of prompts.")
        if self.stop == "":
            raise UsageError("data.stop is empty. For answers of a fixed length, set it to null.")


@dataclass
class GdpoConfig(TaskConfig):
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

    implementation = "dragon_exp.tasks.gdpo.task.Gdpo"
    eval_keys = ("max_answer_tokens", "val_temperature")
    callbacks = ("dragon_exp.tasks.gdpo.rollout_log.RolloutLog",)
    files = (ROLLOUTS_FILE,)

    def check(self, config: Config) -> None:
        data = config.data
        if not isinstance(data, ExamplesConfig):
            raise UsageError(
                "task=gdpo needs prompts. Set data=sudoku, or data=prompts data.path=FILE."
            )
        if data.batch_size % self.group_size:
            raise UsageError(
                f"data.batch_size ({data.batch_size}) counts answers, so it must be a multiple of "
                f"task.group_size ({self.group_size}). Change either."
            )
        if config.parallel.is_pipeline:
            raise UsageError(
                f"task=gdpo samples from the whole model, which no rank of parallel="
                f"{config.parallel.name} holds. Use parallel=fsdp or tensor."
            )
        if not self.hard_weight and not (self.easy_weight and self.easy_reward):
            raise UsageError("No reward has any weight. Set task.hard_weight above 0.")
        self._check_unused_keys()

    def _check_unused_keys(self) -> None:
        has_easy = self.easy_reward is not None
        for key, is_used, need in (
            ("gate", has_easy, "a task.easy_reward"),
            ("easy_weight", has_easy, "a task.easy_reward"),
            ("gate_threshold", self.gate == "fixed", "task.gate=fixed"),
            ("gate_percentile", has_easy, "a task.easy_reward"),
            ("gate_percentile", self.gate == "percentile", "task.gate=percentile"),
            ("advantage_ema_decay", self.algorithm == "gdpo", "task.algorithm=gdpo"),
        ):
            if not is_used and getattr(self, key) != getattr(GdpoConfig(), key):
                raise UsageError(
                    f"task.{key} has no effect without {need}. Set that, or remove it."
                )


CHOICES = [SudokuConfig, PromptsConfig, GdpoConfig]
