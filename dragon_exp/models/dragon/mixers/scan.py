"""The chunked form of a memory that decays by one factor a head and token.

For each token: ρ ← e^ℓ ρ, then o = q · ρ, then ρ ← ρ + kᵀ v. So a token does not read itself.
"""

from torch import Tensor

from dragon_exp.models.dragon.mixers.documents import ONE, Documents, running_sum


def scan(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, rho: Tensor, documents: Documents = ONE
) -> tuple[Tensor, Tensor]:
    """o [B, H, T, D] and the new ρ [B, H, n, D]. q and k are [B, H, T, n], and ℓ [B, H, T, 1]."""
    total = running_sum(log_decay)
    last = total[..., -1:, :]  # taken later, it would round ℓ's gradient differently
    o = attend(q, k, v, log_decay, documents) + read(q, total, rho, documents)
    return o, write(k, v, total, last, rho, documents)


def read(q: Tensor, total: Tensor, rho: Tensor, documents: Documents) -> Tensor:
    """What each token reads of the ρ before its chunk. `total` is the running sum of ℓ."""
    return documents.first(total.exp()) * (q @ rho)


def write(
    k: Tensor, v: Tensor, total: Tensor, last: Tensor, rho: Tensor, documents: Documents
) -> Tensor:
    """The ρ after the chunk. `last` is the sum of ℓ over the whole chunk."""
    written = documents.last((last - total).exp()) * v
    return documents.carried(last.exp()) * rho + k.mT @ written


def attend(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, documents: Documents = ONE
) -> Tensor:
    """What each token reads of the earlier tokens in its own chunk."""
    return scores(q, k, log_decay, documents) @ v


def scores(q: Tensor, k: Tensor, log_decay: Tensor, documents: Documents) -> Tensor:
    """[B, H, T, T]: q_t · k_s for s < t, decayed from s to t."""
    total = running_sum(log_decay)
    # Above the diagonal the exponent is positive and could overflow, so it is masked first.
    return (documents.within(q @ k.mT) * (total - total.mT).tril(-1).exp()).tril(-1)
