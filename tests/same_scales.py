"""A callback for test_lowbit_runs.py, in a file of its own so that a rank imports little."""

import torch
from lightning.pytorch import Callback

from dragon_exp.models.contracts import Share
from dragon_exp.models.dragon.lowbit.config import MATRICES
from dragon_exp.models.dragon.lowbit.weights import quantize


class SameScales(Callback):
    """Fails unless, before each step, a rank has the very scales of the whole matrices."""

    def on_train_batch_start(self, trainer, module, *_):
        model = module.objective.model
        share, everything = model.share, Share(range(model.n_head), range(model.head_size))
        for name in MATRICES:
            ours = quantize(name, model.get_parameter(name), model.quant, share).scales
            whole = quantize(name, trainer.strategy.whole_weight(name), model.quant, everything)
            assert torch.equal(ours, whole.scales[share.heads if len(whole.scales) > 1 else [0]])
        module.log("own/checked", 1)
