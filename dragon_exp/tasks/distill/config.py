"""Schema: the vision student, its images, its teacher and its artifacts."""

import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from dragon_exp.config.fields import Custom, Node, execution, result
from dragon_exp.config.paths import user_path
from dragon_exp.data.config import DataConfig, SizedModel
from dragon_exp.errors import UsageError
from dragon_exp.parallel.config import TensorConfig

if TYPE_CHECKING:
    from dragon_exp.config.schema import Config

TEACHERS = {
    "vits": "facebook/dinov2-small",
    "vitb": "facebook/dinov2-base",
    "vitl": "facebook/dinov2-large",
    "vitg": "facebook/dinov2-giant",
}


@dataclass
class VisionConfig(SizedModel):
    name: str = "dragon_vision"
    n_neurons: int = result(512, "Neurons over all heads.", least=2, below=2**31)
    image_size: int | None = result(None, "Side of its input; null is the data's.", least=1)
    patch_size: int | None = result(None, "Side of a patch; null is the teacher's.", least=1)
    n_features: int | None = result(None, "Width of its output; null is the teacher's.", least=1)


@dataclass
class ImagesConfig(DataConfig):
    name: str = "images"
    path: str | None = result(
        None, "A folder or glob of images; null is scikit-image's photographs.", by_content=True
    )
    val_path: str | None = result(
        None, "Validation images; null holds out some of `path`.", by_content=True
    )
    image_size: int = result(84, "Side of a crop, in pixels.", least=1, most=1036)
    crops: int = result(
        4096, "Crops to train on, rounded up to as many of each image.", least=1, below=2**31
    )
    min_area: float = result(
        0.02, "The least share of an image's largest square in a crop.", least=0.001, most=1
    )
    augment: bool = result(True, "Turn, mirror, recolour and blend the training crops.")
    val_fraction: float = result(
        0.2, "Share of the images held out, without `val_path`.", above=0, below=1
    )
    val_max_tokens: int = result(250_000, "Most patches in a validation.", least=1)
    cache_dir: str | None = execution(None, "Where features are cached; null is the user's cache.")


@dataclass
class DistillConfig(Node):
    name: str = "distill"
    teacher: str = result(
        "vits",
        "A DINOv2: `vits`, `vitb`, `vitl`, `vitg`, a Hugging Face name, or a folder.",
        by_content=True,
    )
    features: Literal["cached", "live"] = execution(
        "cached", "Keep the teacher's features on disk, or run it on every batch."
    )
    cache_max_gb: float = execution(10.0, "Refuse a run whose features would take more.", above=0)


@dataclass
class ArtifactsConfig(Node):
    name: str = "artifacts"
    format: Literal["images", "avi", "mp4"] = execution(
        "images", "A PNG, or a video with a frame for each layer."
    )
    every: int | None = execution(None, "Steps between artifacts, besides the last.", least=1)
    images: int = execution(4, "Held-out crops shown, a strip each.", least=1, most=16)


def check(config: "Config") -> None:
    model, data, task = config.model, config.data, config.task
    if isinstance(model, VisionConfig) and model.n_neurons % model.n_head:
        raise UsageError(
            f"model.n_neurons ({model.n_neurons}) must be a multiple of model.n_head "
            f"({model.n_head})."
        )
    if not isinstance(task, DistillConfig):
        nodes = {"model": model, "data": data}
        nodes |= {f"callbacks.{name}": node for name, node in config.callbacks.items()}
        for key, node in nodes.items():
            if isinstance(node, VisionConfig | ImagesConfig | ArtifactsConfig):
                raise UsageError(f"{key} ({node.name}) is for vision, and needs task=distill.")
        return
    if not isinstance(model, VisionConfig | Custom):
        raise UsageError(
            f"task=distill needs a model that reads images, not {model.name}. Use "
            "model=dragon_vision, or your own."
        )
    if not isinstance(data, ImagesConfig):
        raise UsageError("task=distill needs data=images. Name your own images with data.path.")
    if not task.teacher.strip():
        raise UsageError(f"task.teacher is empty. Give {', '.join(TEACHERS)}, a name or a folder.")
    if task.features == "live" and task.cache_max_gb != DistillConfig().cache_max_gb:
        raise UsageError("task.cache_max_gb has no effect with task.features=live. Remove it.")
    if isinstance(config.parallel, TensorConfig) and isinstance(model, VisionConfig):
        raise UsageError(
            f"parallel={config.parallel.name} does not split the vision student. Use parallel=fsdp."
        )


def local_teacher(name: str) -> Path | None:
    path = user_path(name, "task.teacher")
    return path if name not in TEACHERS and path.exists() else None


def require_extra(module: str, purpose: str) -> None:
    if importlib.util.find_spec(module) is None:
        raise UsageError(f"{purpose} needs an extra. In the checkout: pip install '.[vision]'")
