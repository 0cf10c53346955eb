"""Fine-tuning on rewards: sample groups of answers, and move towards the better ones of each."""

from collections.abc import Sequence
from itertools import islice
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor, nn

from dragon_exp.config.schema import Config
from dragon_exp.data.contracts import IGNORE
from dragon_exp.errors import UsageError
from dragon_exp.hardware.devices import to_device
from dragon_exp.models.contracts import Stateful, offers
from dragon_exp.runs.folder import check_format
from dragon_exp.seeds import derive_seed
from dragon_exp.step.contracts import Host, Loss, Metric
from dragon_exp.tasks.gdpo.advantages import Moments, advantages, token_losses
from dragon_exp.tasks.gdpo.config import GdpoConfig
from dragon_exp.tasks.gdpo.examples import Example, ExampleDataset, pad_pairs
from dragon_exp.tasks.gdpo.rewards import LARGEST, Reward
from dragon_exp.tasks.gdpo.rollouts import Answer, log_probabilities, model_passes, sample_answers

STATE_FORMAT = 1


class Rollout(NamedTuple):
    answer: Answer
    hard: float
    easy: float  # before the gate
    advantage: float = 0.0


class Gdpo:
    """A row is one answer. Each rank keeps all the batch's answers, so any layout can resume."""

    def __init__(self, config: Config, dataset: ExampleDataset) -> None:
        options, examples = cast(GdpoConfig, config.task), dataset.examples
        self.config, self.options, self.examples = config, options, examples
        self.hard = Reward("task.hard_reward", options.hard_reward, examples, -LARGEST)
        self.easy = None
        if options.easy_reward is not None:
            self.easy = Reward("task.easy_reward", options.easy_reward, examples, 0)
        if options.max_answer_tokens is None and examples.lacks_completion:
            raise UsageError("Not every prompt has a completion, so set task.max_answer_tokens.")
        self.limit = options.max_answer_tokens or max(1, examples.longest_completion)
        self.lockstep = config.parallel.gathers_for_each_pass(config.model)
        if config.trainer.compile is True:
            self._validate = torch.compiler.disable(self._validate)  # type: ignore[method-assign]
        self.round = -1  # which batch of rollouts is in use
        self.rollouts: list[Rollout] = []
        self.running: Moments | None = None
        self._prompts: dict[int, Example] = {}  # by their position in the training order

    def example(self, row: int) -> Example:
        """The example that this row of the current rollouts answers."""
        draw = (self.round * self.config.data.batch_size + row) // self.options.group_size
        if draw not in self._prompts:
            self._prompts[draw] = self.examples.train_example(draw)
        return self._prompts[draw]

    def prepare_step(self, step: int, batches: list[Any], host: Host) -> list[Any]:
        device, parts = batches[0]["rows"].device, [batch["rows"].tolist() for batch in batches]
        if step % self.options.updates_per_batch == 0:
            self.round, self._prompts = step // self.options.updates_per_batch, {}
            own = [each for rows in parts for each in self._roll_out(step, rows, device, host)]
            self._set_advantages([each for share in host.gather_rows(own) for each in share])
        return [to_device(self._batch(rows, device), device) for rows in parts]

    def sketch_step(self, step: int, batches: list[Any], host: Host) -> list[Any]:
        """For `plan`: `prepare_step` with the longest rows, without reading a tensor's values."""
        device, size = batches[0]["rows"].device, len(batches[0]["rows"])
        length = self.examples.longest_prompt + self.limit - 1

        def read(model: nn.Module) -> None:
            has_state = offers(model, Stateful) and not self.lockstep
            width = self.examples.longest_prompt if has_state else length
            rows = [[row // self.options.group_size] * width for row in range(size)]
            with model_passes(model, rows, device, self.lockstep) as steps:
                list(islice(steps, 2))

        host.run_model(read)
        numbers, tokens = (torch.zeros(size, length, dtype=t) for t in (torch.float32, torch.int64))
        batch = {"inputs": tokens, "targets": tokens, "logp_old": numbers, "sums": {}}
        return [to_device(batch | {"advantages": torch.zeros(size, 1)}, device) for _ in batches]

    def _roll_out(
        self, step: int, rows: list[int], device: torch.device, host: Host
    ) -> list[Rollout]:
        examples, temperature = [self.example(row) for row in rows], self.options.temperature
        seeds = [derive_seed("rollout", self.config.seed, step, row) for row in rows]
        answers = host.run_model(lambda m: self._sample(m, examples, seeds, temperature, device))
        return list(map(self._score, answers, examples, seeds))

    def _sample(
        self,
        model: nn.Module,
        examples: Sequence[Example],
        seeds: Sequence[int],
        temperature: float,
        device: torch.device,
    ) -> list[Answer]:
        draws = [np.random.default_rng(seed).random(self.limit, np.float32) for seed in seeds]
        uniform = torch.from_numpy(np.stack(draws)).to(device)
        prompts = [example.prompt_tokens.tolist() for example in examples]
        tokenizer, stop = self.examples.tokenizer, self.examples.stop
        return sample_answers(model, prompts, uniform, temperature, tokenizer, stop, self.lockstep)

    def _score(self, answer: Answer, example: Example, seed: int) -> Rollout:
        easy = self.easy(answer.text, example, derive_seed(seed)) if self.easy else 0.0
        return Rollout(answer, self.hard(answer.text, example, seed), easy)

    def _set_advantages(self, rollouts: list[Rollout]) -> None:
        rewards = torch.tensor([(each.hard, each.easy) for each in rollouts], dtype=torch.float64)
        hard, easy = rewards.view(-1, self.options.group_size, 2).unbind(-1)
        found, self.running = advantages(hard, easy, self.options, self.running)
        pairs = zip(rollouts, found.flatten().tolist(), strict=True)
        self.rollouts = [rollout._replace(advantage=advantage) for rollout, advantage in pairs]

    def _batch(self, rows: list[int], device: torch.device) -> dict[str, Any]:
        rollouts = [self.rollouts[row] for row in rows]
        pairs = [(self.example(r).prompt_tokens, self.rollouts[r].answer.tokens) for r in rows]
        length = max(len(prompt) + len(answer) for prompt, answer in pairs)
        if _needs_one_shape(self.config, device):
            length = self.examples.longest_prompt + self.limit
        batch = pad_pairs(pairs, length - 1)
        old = torch.zeros(batch["targets"].shape)
        logps = [x for each in rollouts for x in each.answer.logps]
        old[batch["targets"] != IGNORE] = torch.tensor(logps)
        return {
            **batch,
            "logp_old": old,
            "advantages": torch.tensor([[each.advantage] for each in rollouts]),
            "sums": {name: torch.tensor(float(x)) for name, x in self._sums(rollouts).items()},
        }

    def _sums(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        sums = {
            "hard_reward": sum(each.hard for each in rollouts),
            "solved": sum(each.hard >= 1 for each in rollouts),
            "answer_tokens": sum(len(each.answer.tokens) for each in rollouts),
        }
        if self.easy:
            sums["easy_reward"] = sum(each.easy for each in rollouts)
        if self.examples.stop:
            sums["cut_short"] = sum(not each.answer.has_stopped for each in rollouts)
        return sums

    def loss(self, model: nn.Module, batch: Any) -> Loss:
        if "held_out" in batch:
            return self._validate(model, batch["held_out"])
        if model.training:
            model.eval()  # turns dropout off, also in a backward pass that recomputes
        is_answer = batch["targets"] != IGNORE
        logits = model(batch["inputs"])[..., : self.examples.tokenizer.vocab_size]
        logp = log_probabilities(logits, batch["targets"].clamp(min=0), self.options.temperature)
        log_ratio = torch.where(is_answer, logp - batch["logp_old"], 0)
        losses, is_clipped = token_losses(log_ratio, batch["advantages"] * is_answer, self.options)
        metrics: dict[str, Metric] = {name: (x, len(logp)) for name, x in batch["sums"].items()}
        metrics |= {"clipped": is_clipped.sum(), "kl": log_ratio.detach().square().sum() / 2}
        return losses.sum(), is_answer.sum(), metrics

    def _validate(self, model: nn.Module, rows: Tensor) -> Loss:
        """The validation loss is 1 − the hard reward, since the policy loss is always about 0."""
        examples = [self.examples.val_example(row) for row in rows.tolist()]
        seeds = [derive_seed("held-out rollout", row) for row in rows.tolist()]
        answers = self._sample(model, examples, seeds, self.options.val_temperature, rows.device)
        with torch.autocast(rows.device.type, enabled=False):  # a reward may run its own model
            sums = self._sums(list(map(self._score, answers, examples, seeds)))
        return torch.tensor(len(rows) - sums["hard_reward"], device=rows.device), len(rows), sums

    def state_dict(self) -> dict[str, Any]:
        answers = [each.answer for each in self.rollouts]
        return {
            "format": STATE_FORMAT,
            "round": self.round,
            "running": self.running,
            "tokens": torch.tensor([x for each in answers for x in each.tokens], dtype=torch.int64),
            "logp_old": torch.tensor([x for each in answers for x in each.logps]),
            "rows": [(len(a.tokens), a.text, a.has_stopped, *rest) for a, *rest in self.rollouts],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        check_format("The checkpoint's batch of rollouts", state["format"], STATE_FORMAT)
        self.round, self.running = state["round"], state["running"] and Moments(*state["running"])
        self.rollouts, self._prompts = [], {}
        tokens, logps = iter(state["tokens"].tolist()), iter(state["logp_old"].tolist())
        for length, text, has_stopped, *rest in state["rows"]:
            answer = Answer([*islice(tokens, length)], [*islice(logps, length)], text, has_stopped)
            self.rollouts.append(Rollout(answer, *rest))


def _needs_one_shape(config: Config, device: torch.device) -> bool:
    """Whether batches must all have one shape: to be compiled, captured, or probed for memory."""
    trainer = config.trainer
    captures = device.type == "cuda" if trainer.capture == "auto" else trainer.capture
    is_probed = config.data.micro_batch_size == "auto" or config.memory.budget_mb is not None
    return trainer.compile is True or bool(captures) or is_probed
