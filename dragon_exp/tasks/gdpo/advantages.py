"""From rewards to advantages, and from advantages to a loss.

GDPO is from Liu et al., arXiv 2601.05242, and GRPO from Shao et al., arXiv 2402.03300.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from dragon_exp.tasks.gdpo.config import GdpoConfig

EPS = 1e-6
LOG_RATIO_LIMIT = 20.0


class Moments(NamedTuple):
    mean: float
    variance: float


def apply_gate(hard: Tensor, easy: Tensor, config: GdpoConfig) -> Tensor:
    """The easy rewards [prompts, answers], with 0 where the hard one is under the threshold."""
    if config.gate == "off":
        return easy
    if config.gate == "fixed":
        return easy.masked_fill(hard < config.gate_threshold, 0)
    return easy.masked_fill(hard < hard.quantile(config.gate_percentile, -1, keepdim=True), 0)


def standardize_in_groups(rewards: Tensor) -> Tensor:
    rewards = rewards - rewards[:, :1]  # so that equal rewards give exactly 0, however large
    variance, mean = torch.var_mean(rewards, -1, correction=0, keepdim=True)
    return (rewards - mean) / (variance + EPS).sqrt()


def advantages(
    hard: Tensor, easy: Tensor, config: GdpoConfig, running: Moments | None = None
) -> tuple[Tensor, Moments | None]:
    """The advantages of the global batch's rewards [prompts, answers], and the new `running`."""
    easy = apply_gate(hard, easy, config)
    if config.algorithm == "grpo":
        found = standardize_in_groups(config.hard_weight * hard + config.easy_weight * easy)
    else:
        hard, easy = standardize_in_groups(hard), standardize_in_groups(easy)
        found = config.hard_weight * hard + config.easy_weight * easy
        moments = Moments(float(found.mean()), float(found.var(correction=0)))
        if (decay := config.advantage_ema_decay) is not None:
            pairs = zip(running or moments, moments, strict=True)
            running = moments = Moments(*(decay * old + (1 - decay) * new for old, new in pairs))
        found = (found - moments.mean) / (moments.variance + EPS) ** 0.5
    if config.advantage_clip is not None:
        found = found.clamp(-config.advantage_clip, config.advantage_clip)
    return found, running


def token_losses(log_ratio: Tensor, advantage: Tensor, config: GdpoConfig) -> tuple[Tensor, Tensor]:
    """Each token's loss, and whether the clip zeroes its gradient."""
    ratio = log_ratio.clamp(-LOG_RATIO_LIMIT, LOG_RATIO_LIMIT).exp()
    clip = float("inf") if config.ratio_clip is None else config.ratio_clip
    gain, clipped = ratio * advantage, ratio.clamp(1 - clip, 1 + clip) * advantage
    return -config.policy_weight * torch.minimum(gain, clipped), clipped < gain
