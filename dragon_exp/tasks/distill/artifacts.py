"""A callback that draws the student's features of a few held-out crops."""

from typing import cast

import torch
from torch import Tensor, nn

from dragon_exp.checkpoint.snapshot import gather_weights
from dragon_exp.data.contracts import Dataset
from dragon_exp.errors import UsageError, require_extra
from dragon_exp.models.build import construct
from dragon_exp.models.contracts import Staged
from dragon_exp.runs.console import log
from dragon_exp.runs.files import replacing
from dragon_exp.runs.media import Picture, Video
from dragon_exp.tasks.distill.config import ArtifactsConfig
from dragon_exp.tasks.distill.dataset import ImageDataset
from dragon_exp.tasks.distill.drawing import draw, write_video
from dragon_exp.training.callbacks.averaging import averaged_weights
from dragon_exp.training.callbacks.base import Order, StepCallback


def after_each_layer(model: Staged, pixels: Tensor) -> list[Tensor]:
    """The output stage's result on the residual stream after each layer."""
    first, *layers, last = model.stages()
    x, outputs = first.run(pixels, None), []
    for layer in layers:
        x = layer.run(x, None)
        outputs.append(last.run(x, None))
    return outputs


class Artifacts(StepCallback):
    """Rank 0 draws with a gathered copy of the student, so this works on every layout."""

    order = Order.SHOW

    def __init__(self, name: str, config: ArtifactsConfig) -> None:
        self.name, self.config = name, config

    def check_before_launch(self, model: nn.Module, dataset: Dataset) -> None:
        if self.config.format != "images":
            key = f"callbacks.{self.name}.format={self.config.format}"
            require_extra(key, "av", "vision")
            if not isinstance(model, Staged) or len(model.stages()) < 3:
                raise UsageError(f"{key} needs a model whose stages() have layers. Use images.")

    def on_step_end(self) -> None:
        if not self.is_due(self.config.every):
            return
        step = self.module.step
        self.module.clock.pause()
        with averaged_weights(self.module):
            weights = gather_weights(self.strategy)
        if self.strategy.is_global_zero:
            try:
                self.module.media[self.name] = self._write(weights)
            except (OSError, torch.OutOfMemoryError) as error:
                log.warning(f"No artifact at step {step}: {error}")

    @torch.no_grad()
    def _write(self, weights: dict[str, Tensor]) -> Picture | Video:
        config, dataset = self.module.config, cast(ImageDataset, self.module.batches.dataset)
        rows = range(min(self.config.images, dataset.validation_rows))
        batch = dataset.examples(dataset.crops(rows, held_out=True))
        pixels, teacher = batch["pixels"], batch["features"].cpu()
        model = construct(config.model, None)
        model.load_state_dict(weights)
        model.eval().to(self.strategy.root_device)
        inputs = pixels.to(self.strategy.root_device)
        path = self.module.folder.path / "artifacts" / f"{self.name}-{self.module.step:08}.png"
        path.parent.mkdir(exist_ok=True)
        if self.config.format == "images":
            with replacing(path) as temporary:
                draw(pixels, model(inputs).cpu(), teacher).save(temporary, "PNG")
            return Picture(path)
        assert isinstance(model, Staged)
        outputs = enumerate(after_each_layer(model, inputs), start=1)
        sheets = [draw(pixels, x.cpu(), teacher, f", layer {depth}") for depth, x in outputs]
        path = path.with_suffix(f".{self.config.format}")
        write_video(path, sheets)
        if path.suffix == ".avi" and not config.logger.plays_avi:
            write_video(path := path.with_suffix(".mp4"), sheets)
        return Video(path)
