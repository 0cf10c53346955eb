"""Match a frozen teacher's features of an image."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor, nn

from dragon_exp.config.schema import Config
from dragon_exp.errors import UsageError
from dragon_exp.kernels.layer import norm
from dragon_exp.step.contracts import Loss
from dragon_exp.tasks.distill.dataset import ImageDataset


def feature_errors(predicted: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The MSE of the layer-normed patches, and 1 − cosine of the class tokens, summed over rows."""
    patches = (norm(predicted[:, 1:]) - norm(wanted[:, 1:])).square().mean((1, 2))
    classes = 1 - F.cosine_similarity(predicted[:, 0], wanted[:, 0], dim=-1)
    return patches.sum(), classes.sum()


class Distillation(nn.Module):
    """The features come with the batch, so the teacher is outside the step and its capture."""

    def __init__(self, config: Config, dataset: ImageDataset) -> None:
        super().__init__()
        self.teacher = dataset.teacher  # so that it follows the task to the rank's device

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Loss:
        return self.score(model(self.inputs(batch)), batch)

    def inputs(self, batch: Mapping[str, Tensor]) -> Tensor:
        return batch["pixels"]

    def score(self, outputs: Tensor, batch: Mapping[str, Tensor]) -> Loss:
        wanted = batch["features"]
        if outputs.shape != wanted.shape:
            raise UsageError(
                f"The model wrote {list(outputs.shape)}, and the teacher {list(wanted.shape)}: "
                "rows, the class token and then the patches, and the teacher's width."
            )
        patches, classes = feature_errors(outputs.float(), wanted)
        metrics = {"patch_mse": patches, "class_error": classes}
        if (by_position := batch.get("mean")) is not None:
            overall = by_position.clone()
            overall[:, 1:] = by_position[:, 1:].mean(1, keepdim=True)
            mean_patches, mean_classes = feature_errors(overall, wanted)
            metrics |= {
                "mean/loss": mean_patches + mean_classes,
                "mean/patch_mse": mean_patches,
                "mean/class_error": mean_classes,
                "position_mean/patch_mse": feature_errors(by_position, wanted)[0],
            }
        return patches + classes, len(wanted), metrics
