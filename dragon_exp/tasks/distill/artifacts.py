"""The student's features of some held-out crops, drawn now and then and at the end."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from dragon_exp.checkpoint.snapshot import gather_weights
from dragon_exp.config.schema import Config
from dragon_exp.config.sections import WandbConfig
from dragon_exp.errors import UsageError
from dragon_exp.models.build import construct
from dragon_exp.models.contracts import Staged
from dragon_exp.runs.console import log
from dragon_exp.runs.folder import RunFolder
from dragon_exp.runs.media import Picture, Video
from dragon_exp.tasks.distill.config import ArtifactsConfig, require_extra
from dragon_exp.tasks.distill.dataset import ImageDataset
from dragon_exp.tasks.distill.drawing import draw, write_picture, write_video
from dragon_exp.train.callbacks.base import StepCallback


def artifact_configs(config: Config) -> dict[str, ArtifactsConfig]:
    return {k: v for k, v in config.callbacks.items() if isinstance(v, ArtifactsConfig)}


def check_artifacts(config: Config, model: nn.Module) -> None:
    for name, node in artifact_configs(config).items():
        if node.format != "images":
            key = f"callbacks.{name}.format={node.format}"
            require_extra("av", key)
            if not isinstance(model, Staged) or len(model.stages()) < 3:
                raise UsageError(f"{key} needs a model whose stages() have layers. Use images.")


def after_each_layer(model: Staged, pixels: Tensor) -> list[Tensor]:
    """What the output stage makes of the stream at each depth. The last is the model's output."""
    first, *layers, last = model.stages()
    x, outputs = first.run(pixels, None), []
    for layer in layers:
        x = layer.run(x, None)
        outputs.append(last.run(x, None))
    return outputs


class Artifacts(StepCallback):
    """Rank 0 draws from a whole copy of the student, which every layout can put together."""

    def __init__(
        self, name: str, config: ArtifactsConfig, folder: RunFolder, before: Callable[[], None]
    ) -> None:
        self.name, self.config, self.folder, self.before = name, config, folder, before

    def on_step_end(self) -> None:
        if not self.is_due(self.config.every):
            return
        step = self.module.step
        self.before()
        weights = gather_weights(self.strategy)
        if self.strategy.is_global_zero:
            try:
                self.module.media[self.name] = self._write(weights)
            except (OSError, torch.OutOfMemoryError) as error:
                log.warning(f"No artifact at step {step}: {error}")

    @torch.no_grad()
    def _write(self, weights: dict[str, Tensor]) -> Picture | Video:
        config, dataset = self.module.config, self.module.batches.dataset
        assert isinstance(dataset, ImageDataset)
        rows = range(min(self.config.images, dataset.validation_rows))
        batch = dataset.examples(dataset.crops(rows, held_out=True))
        pixels, teacher = batch["pixels"], batch["features"].cpu()
        model = construct(config.model, None)
        model.load_state_dict(weights)
        model.eval().to(self.strategy.root_device)
        inputs = pixels.to(self.strategy.root_device)
        path = self.folder.path / "artifacts" / f"{self.name}-{self.module.step:08}.png"
        path.parent.mkdir(exist_ok=True)
        if self.config.format == "images":
            write_picture(path, draw(pixels, model(inputs).cpu(), teacher))
            return Picture(path)
        assert isinstance(model, Staged)
        outputs = enumerate(after_each_layer(model, inputs), start=1)
        sheets = [draw(pixels, x.cpu(), teacher, f", layer {depth}") for depth, x in outputs]
        path = path.with_suffix(f".{self.config.format}")
        write_video(path, sheets)
        if path.suffix == ".avi" and isinstance(config.logger, WandbConfig):  # it plays no AVI
            write_video(path := path.with_suffix(".mp4"), sheets)
        return Video(path)
