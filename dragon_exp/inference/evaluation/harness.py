"""Our language models in EleutherAI's lm-evaluation-harness. Needs the extra `eval`."""

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm_eval import simple_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.tasks import TaskManager
from rich.console import Console
from rich.progress import track

from dragon_exp.errors import UsageError, suggest
from dragon_exp.inference.limits import Request
from dragon_exp.inference.trained import Trained
from dragon_exp.runs.rows import is_number
from dragon_exp.tasks.lm.generation import Sampling
from dragon_exp.tasks.lm.likelihood import Pair, Score, Scorer

_GENERATION_KEYS = {"until", "max_gen_toks", "do_sample", "temperature", "top_k", "top_p"}
_AT_ONCE = 512  # requests between two updates of the progress bar


class HarnessModel(TemplateLM):
    """The harness splits a text into context and continuation, as it does for its own models."""

    def __init__(self, trained: Trained, scorer: Scorer) -> None:
        super().__init__()
        self.trained, self.scorer = trained, scorer
        generator = trained.generator(Request(0), Sampling())
        self._encode, self._start = generator.tokenizer.encode, generator.start_tokens()

    @property
    def eot_token_id(self) -> int:
        """What a text without a context follows."""
        return self._start[-1]

    def tok_encode(self, string: str, *_: Any, **__: Any) -> list[int]:
        return self._encode(string)

    def _loglikelihood_tokens(self, requests: Sequence[Any], **_: Any) -> list[Score]:
        return self._score([(context or self._start, rest) for _, context, rest in requests])

    def loglikelihood_rolling(self, requests: Sequence[Any], **_: Any) -> list[float]:
        pairs = [([self.eot_token_id], self._encode(each.args[0])) for each in requests]
        return [score.log_probability for score in self._score(pairs)]

    def _score(self, pairs: Sequence[Pair]) -> list[Score]:
        return [score for part in _parts(pairs, "Scoring") for score in self.scorer.score(part)]

    def generate_until(self, requests: Sequence[Any], **_: Any) -> list[str]:
        alike, repeats, texts = defaultdict(list), Counter[tuple[str, str]](), dict[int, str]()
        for index, request in enumerate(requests):
            prompt, options = request.args[0], json.dumps(normalize_gen_kwargs(request.args[1]))
            alike[options, repeats[prompt, options]].append(index)
            repeats[prompt, options] += 1  # each repeat of a request samples with another seed
        for (options, seed), indices in alike.items():
            generator = self.trained.generator(*self._settings(json.loads(options), seed))
            for part in _parts(indices, "Generating"):
                written = generator.write([requests[index].args[0] for index in part])
                texts |= {index: each.text for index, each in zip(part, written, strict=True)}
        return [texts[index] for index in range(len(requests))]

    def _settings(self, options: dict[str, Any], seed: int) -> tuple[Request, Sampling]:
        if unknown := sorted(options.keys() - _GENERATION_KEYS):
            raise UsageError(
                f"A task generates with {unknown[0]}, which our sampler lacks. Remove it from the "
                "task's generation_kwargs."
            )
        request = Request(
            options["max_gen_toks"],
            window=self.scorer.window,
            stop=[text for text in options["until"] if text],
            batch_size=self.scorer.batch_size,
        )
        if not options["do_sample"]:
            return request, Sampling(temperature=0)
        top_k = options.get("top_k") or 0  # tasks switch it off with 0 or -1
        temperature = float(options.get("temperature", 1))
        return request, Sampling(temperature, max(top_k, 0) or None, options.get("top_p"), seed)


def _parts(items: Sequence[Any], title: str) -> Any:
    parts = [items[start : start + _AT_ONCE] for start in range(0, len(items), _AT_ONCE)]
    console = Console(stderr=True)
    return track(parts, title, console=console, transient=True, disable=not console.is_terminal)


def find_tasks(names: Sequence[str], folder: Path | None) -> TaskManager:
    """A name is that of a task, a group or a tag, or else the path of a task's YAML file."""
    manager = TaskManager(include_path=folder, include_defaults=False)
    named = [name for name in names if not Path(name).is_file()]
    if any(name not in manager.all_subtasks for name in named):
        manager = TaskManager(include_path=folder)  # reads thousands of files
    for name in named:
        if name not in manager.all_tasks:
            raise UsageError(
                f"--tasks: there is no task or file {name}.{suggest(name, manager.all_tasks)} "
                "`lm-eval ls tasks` lists the harness's own, and --include-path adds yours."
            )
    return manager


def run_tasks(
    model: HarnessModel,
    names: Sequence[str],
    manager: TaskManager,
    limit: int | None,
    shots: int | None,
) -> dict[str, Any]:
    """Each task's and each group's metrics. A metric's `_stderr` is there if it has one."""
    try:
        found = simple_evaluate(
            model,
            tasks=list(names),
            task_manager=manager,
            limit=limit,
            num_fewshot=shots,
            log_samples=False,
        )
    except (UsageError, RuntimeError, MemoryError):
        raise
    except Exception as error:  # a task's file or data set can fail in many ways
        cause = f"{type(error).__name__}: {' '.join(str(error).split()):.400}".rstrip(".")
        raise UsageError(
            f"The harness cannot run {','.join(names)}: {cause}. Check the task's file, and that "
            "its data can be reached."
        ) from None
    tasks = {
        task: {
            key.removesuffix(",none"): float(value)
            for key, value in metrics.items()
            if "," in key and isinstance(value, int | float) and is_number(float(value))
        }
        for task, metrics in found["results"].items()
    }
    examples = {task: sizes["effective"] for task, sizes in found["n-samples"].items()}
    return {"tasks": tasks, "examples": examples, "shots": dict(found["n-shot"])}
