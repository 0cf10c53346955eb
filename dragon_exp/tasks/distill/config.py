"""The keys of `task=distill`: the student, its images, its teacher and its artifacts."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dragon_exp.config.custom import Custom
from dragon_exp.config.fields import execution, result
from dragon_exp.config.paths import absolute, absolute_if_local, user_path
from dragon_exp.config.schema import CallbackConfig, Config, Node, TaskConfig
from dragon_exp.data.config import FilesConfig, check_held_out
from dragon_exp.errors import UsageError
from dragon_exp.models.config import SizedModel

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

    implementation = "dragon_exp.tasks.distill.model.DragonVision"
    title = "the vision student"
    reads_tokens = False

    def resolve(self, config: Config) -> None:
        pkgutil.resolve_name("dragon_exp.tasks.distill.dataset.resolve_student_sizes")(config)

    def check(self, config: Config) -> None:
        if self.n_neurons % self.n_head:
            raise UsageError(
                f"model.n_neurons ({self.n_neurons}) must be a multiple of model.n_head "
                f"({self.n_head})."
            )
        _require_distill("model", self, config)


@dataclass
class ImagesConfig(FilesConfig):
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

    implementation = "dragon_exp.tasks.distill.dataset.ImageDataset"
    blank_implementation = "dragon_exp.tasks.distill.dataset.BlankImages"
    fingerprint_of = "data or the teacher"
    fingerprint_mismatch = "the images or the teacher differ (data.path, val_path or task.teacher)"
    replaced_by_eval_data = ()  # the baselines still read data.path

    def make_paths_absolute(self) -> None:
        self.path, self.val_path = absolute(self.path), absolute(self.val_path)
        self.cache_dir = absolute(self.cache_dir)

    def apply_eval_flags(self, path: str | None, keys: dict[str, Any]) -> None:
        if "encoding" in keys:
            raise UsageError("--encoding is for text, and this run reads images.")
        if path is not None:
            self.val_path, self.val_fraction = path, ImagesConfig().val_fraction
        vars(self).update(keys)

    def check(self, config: Config) -> None:
        check_held_out(self.val_path, self.val_fraction, ImagesConfig().val_fraction)
        _require_distill("data", self, config)


@dataclass
class DistillConfig(TaskConfig):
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

    implementation = "dragon_exp.tasks.distill.task.Distillation"
    default_model = "dragon_vision"
    eval_keys = ("teacher", "features", "cache_max_gb")
    progress_formats = (("val/mean/loss", "(mean feature {:.4f})"),)
    plan_note = "The teacher is not counted."

    def hub_files(self) -> dict[str, list[str]]:
        files = [TEACHERS.get(self.teacher, self.teacher), "config.json", "model.safetensors"]
        return {} if local_teacher(self.teacher) else {"teacher": files}

    def make_paths_absolute(self) -> None:
        self.teacher = absolute_if_local(self.teacher, TEACHERS)

    def check(self, config: Config) -> None:
        if config.model.reads_tokens and not isinstance(config.model, Custom):
            raise UsageError(
                f"task=distill needs a model that reads images, not {config.model.name}. Use "
                "model=dragon_vision, or your own."
            )
        if not isinstance(config.data, ImagesConfig):
            raise UsageError("task=distill needs data=images. Name your own images with data.path.")
        if not self.teacher.strip():
            raise UsageError(
                f"task.teacher is empty. Give {', '.join(TEACHERS)}, a name or a folder."
            )
        if self.features == "live" and self.cache_max_gb != DistillConfig().cache_max_gb:
            raise UsageError("task.cache_max_gb has no effect with task.features=live. Remove it.")


@dataclass
class ArtifactsConfig(CallbackConfig):
    name: str = "artifacts"
    format: Literal["images", "avi", "mp4"] = execution(
        "images", "A PNG, or a video with a frame for each layer."
    )
    every: int | None = execution(None, "Steps between artifacts, besides the last.", least=1)
    images: int = execution(4, "Held-out crops shown, a strip each.", least=1, most=16)

    implementation = "dragon_exp.tasks.distill.artifacts.Artifacts"

    def check(self, config: Config) -> None:
        _require_distill(self.key_in(config), self, config)


CHOICES = [VisionConfig, ImagesConfig, DistillConfig, ArtifactsConfig]


def _require_distill(key: str, node: Node, config: Config) -> None:
    if not isinstance(config.task, DistillConfig):
        raise UsageError(f"{key} ({node.name}) is for vision, and needs task=distill.")


def local_teacher(name: str) -> Path | None:
    path = user_path(name, "task.teacher")
    return path if name not in TEACHERS and path.exists() else None
