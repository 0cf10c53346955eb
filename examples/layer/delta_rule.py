"""A mixer that overwrites its memory: the delta rule (Schlag et al., arXiv 2102.11174).

A token reads what its neurons recall, and then moves that recollection towards its own value.
"""

import torch
import torch.nn.functional as F
from torch import nn

from dragon_exp import Mixer


class DeltaRule(Mixer):
    def __init__(self, n_embd, n_head, n_neurons, rate=0.5):
        super().__init__(n_embd, n_head, n_neurons)
        self.rate_logit = nn.Parameter(torch.full((n_head,), rate).logit())

    def state_shapes(self):
        return {"state": {"head": self.n_head, "neuron": self.head_size, "embd": self.n_embd}}

    def inputs(self, x, v, layer):
        return F.normalize(layer.rope(x), dim=-1), v, self.rate_logit.sigmoid()[:, None, None]

    def token(self, state, k, v, rate):
        (rho,) = state
        o = k @ rho
        return o, (rho + k.mT * rate * (v - o),)

    def chunk(self, state, k, v, rate):
        """Each write depends on the earlier ones in its chunk, which is a triangular system."""
        (rho,) = state
        scores, recalled = (k @ k.mT).tril(-1), k @ rho
        writes = torch.linalg.solve_triangular(
            rate * scores, rate * (v - recalled), upper=False, unitriangular=True
        )
        return recalled + scores @ writes, (rho + k.mT @ writes,)
