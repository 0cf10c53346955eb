"""A fixed set of crops of some images, each with a teacher's features as its targets."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from PIL.Image import Image
from torch import Tensor

from dragon_exp.config.schema import Config
from dragon_exp.data.order import locate
from dragon_exp.data.reading.sources import cache_folder, short_hash
from dragon_exp.errors import RunError, UsageError
from dragon_exp.kernels.layer import norm
from dragon_exp.runs.console import log
from dragon_exp.runs.stored import StoredModel
from dragon_exp.seeds import derive_seed
from dragon_exp.tasks.distill.config import DistillConfig, ImagesConfig
from dragon_exp.tasks.distill.feature_cache import FeatureCache
from dragon_exp.tasks.distill.images import augment, blend, find_pictures, random_crop, read_picture
from dragon_exp.tasks.distill.teacher import Teacher

CROPS_FORMAT = 1  # part of the cache's key: raise it if a change alters any crop's pixels
HELD_OUT_CROPS = 64  # the most from each image
BASELINE_CROPS = 512  # training crops over which the teacher's features are averaged
_CHUNK = 16  # crops that the teacher reads at once, outside a step


class Crop(NamedTuple):
    image: str  # the hash of its file
    number: int
    held_out: bool

    @property
    def name(self) -> str:
        return f"{self.image[:2]}/{self.image}-{'val' if self.held_out else 'train'}-{self.number}"


class ImageDataset:
    """A batch has `pixels` [B, 3, S, S] in 0..1, and `features` [B, 1 + patches, width].

    Neither the crops nor the split depend on the run's seed or on a file's name, so runs share
    their validation set and their cache.
    """

    def __init__(self, config: Config, source: StoredModel | None = None) -> None:
        data, task = cast(ImagesConfig, config.data), cast(DistillConfig, config.task)
        self.data, self.seed = data, config.seed
        cache = cache_folder(data)
        self.files = find_pictures(data.path, "data.path", data)
        if data.val_path is None:
            count = max(1, round(data.val_fraction * len(self.files)))
            held_out = dict(list(self.files.items())[-count:])
        else:
            held_out = find_pictures(data.val_path, "data.val_path", data)
        self.held_out = list(held_out)
        self.train = [image for image in self.files if image not in held_out]
        self.files |= held_out
        if not self.train:
            raise UsageError(
                "No image of data.path is left to train on, since whole images are held out and "
                "copies count once. Give more, or hold out fewer (data.val_fraction, "
                "data.val_path, or the --data of eval)."
            )
        self.teacher = teacher = Teacher(task.teacher)
        self.teacher_digest = teacher.digest(cache)
        patches = _patches_across(data, teacher) ** 2
        self.training_rows = -(-data.crops // len(self.train)) * len(self.train)
        most = max(1, data.val_max_tokens // patches)
        self.validation_rows = min(HELD_OUT_CROPS * len(self.held_out), most)
        self.fingerprint = short_hash(repr((self.train, self.held_out, self.teacher_digest)))

        rows = self.training_rows + self.validation_rows
        self.feature_bytes = rows * (1 + patches) * teacher.width * 4
        self.cache: FeatureCache | None = None
        if task.features == "cached":
            if self.feature_bytes > task.cache_max_gb * 1e9:
                raise UsageError(
                    f"The features of {rows:,} crops would take {self.feature_bytes / 1e9:.4g} GB, "
                    f"over task.cache_max_gb ({task.cache_max_gb:g}). Raise that, lower "
                    "data.crops, or set task.features=live."
                )
            recipe = (CROPS_FORMAT, data.image_size, data.min_area, data.augment)
            parts = (self.teacher_digest, self.train, recipe, metadata.version("pillow"))
            key = short_hash(repr(parts))
            self.cache = FeatureCache(cache / "features" / key, (1 + patches, teacher.width))
        # Images are read at a size where even the smallest crop needs no enlarging.
        self._side = math.ceil(data.image_size / math.sqrt(data.min_area))

    def __getstate__(self) -> dict[str, Any]:
        """For a worker that is not forked. It only reads pixels, and fills caches of its own."""
        left_out = ("teacher", "mean", "_picture", "_pixels")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    # Each of these two caches holds about 256 MB.
    @cached_property
    def _picture(self) -> Callable[[Path, int], Image]:
        return lru_cache(2**28 // (6 * self._side**2))(read_picture)

    @cached_property
    def _pixels(self) -> Callable[[Crop], NDArray[np.uint8]]:
        return lru_cache(2**28 // (3 * self.data.image_size**2))(self._crop_pixels)

    def batch(self, step: int, rows: range) -> dict[str, Tensor]:
        return self.finish_batch(self.start_batch(step, rows))

    def validation_batch(self, rows: range) -> dict[str, Tensor]:
        return self.finish_batch(self.start_batch(None, rows))

    def start_batch(self, step: int | None, rows: range) -> tuple[list[Crop], Tensor]:
        if step is None:
            crops = self.crops(rows, held_out=True)
        else:
            draws = (step * self.data.batch_size + row for row in rows)
            indices = [locate(self.seed, self.training_rows, draw)[1] for draw in draws]
            crops = self.crops(indices, held_out=False)
        return crops, self.pixels(crops)

    def finish_batch(self, started: tuple[list[Crop], Tensor]) -> dict[str, Tensor]:
        """Validation rows also get `mean`, the baselines' prediction, shaped like `features`."""
        crops, pixels = started
        batch = {"pixels": pixels, "features": self.features(crops, pixels)}
        return batch | {"mean": self.mean.repeat(len(crops), 1, 1)} if crops[0].held_out else batch

    def crops(self, rows: Sequence[int], held_out: bool) -> list[Crop]:
        """Consecutive rows cycle through the images."""
        images = self.held_out if held_out else self.train
        return [Crop(images[row % len(images)], row // len(images), held_out) for row in rows]

    def examples(self, crops: Sequence[Crop]) -> dict[str, Tensor]:
        pixels = self.pixels(crops)
        return {"pixels": pixels, "features": self.features(crops, pixels)}

    def pixels(self, crops: Sequence[Crop]) -> Tensor:
        stacked = torch.from_numpy(np.stack([self._pixels(crop) for crop in crops]))
        return stacked.permute(0, 3, 1, 2).contiguous() / 255

    def features(self, crops: Sequence[Crop], pixels: Tensor) -> Tensor:
        if self.cache is None:
            return cast(Tensor, self.teacher(pixels))
        names = [crop.name for crop in crops]
        return self.cache.get(names, lambda missing: self.teacher(pixels[missing]))

    @cached_property
    def mean(self) -> Tensor:
        """[1 + patches, width]: each token's mean over training crops, normed as the loss does."""
        crops = self.crops(range(min(self.training_rows, BASELINE_CROPS)), held_out=False)
        sums = []
        for chunk in _chunks(crops):
            x = self.examples(chunk)["features"].cpu()
            sums.append(torch.cat((F.normalize(x[:, :1], dim=-1), norm(x[:, 1:])), dim=1).sum(0))
        return torch.stack(sums).sum(0) / len(crops)

    def prepare_cache(self, accelerator: str) -> dict[str, Any]:
        """Cache the features of every crop. `cached` is true if all of them were there already."""
        if self.cache is None:
            return {}
        self.teacher.to(accelerator)
        crops = self.crops(range(self.training_rows), held_out=False)
        crops += self.crops(range(self.validation_rows), held_out=True)
        missing = sorted(crop for crop in crops if not self.cache.has(crop.name))
        if missing:
            log.info(f"Running the teacher on {len(missing):,} crops")
        for chunk in _chunks(missing):
            self.examples(chunk)
            if not self.cache.has(chunk[-1].name):
                raise RunError(f"Cannot write to {self.cache.folder}. Set data.cache_dir.")
        return {"cached": not missing}

    def spec_entries(self) -> dict[str, Any]:
        return {
            "train_images": len(self.train),
            "val_images": len(self.held_out),
            "train_crops": self.training_rows,
            "val_crops": self.validation_rows,
            "teacher": self.teacher_digest,
            "feature_bytes": self.feature_bytes,
            "feature_cache": str(self.cache.folder) if self.cache else None,
        }

    def summary_line(self) -> str:
        sizes = (
            f"{self.training_rows:,} crops of {len(self.train):,} images to train on, "
            f"{self.validation_rows:,} of {len(self.held_out):,} to validate on"
        )
        if self.cache is None:
            return f"{sizes}; the teacher runs live"
        return f"{sizes}; {self.feature_bytes / 1e6:,.1f} MB of features in {self.cache.folder}"

    def check_sources(self) -> None:
        self.teacher.check(cache_folder(self.data))

    def _crop_pixels(self, crop: Crop) -> NDArray[np.uint8]:
        seed = derive_seed("crop", *crop)
        if crop.held_out or not self.data.augment:
            is_whole = crop.held_out and crop.number == 0
            return self._crop(crop.image, None if is_whole else seed)
        pixels = augment(self._crop(crop.image, seed), derive_seed("vary", seed))
        if seed % 2:
            return pixels
        # Blend in a second crop. With few images, a student would learn only to tell them apart.
        seed = derive_seed("other", seed)
        image = self.train[seed % len(self.train)]
        other = augment(self._crop(image, seed), derive_seed("vary", seed))
        return blend(pixels, other, derive_seed("blend", seed))

    def _crop(self, image: str, seed: int | None) -> NDArray[np.uint8]:
        picture = self._picture(self.files[image], self._side)
        return random_crop(picture, self.data.image_size, self.data.min_area, seed)


class BlankImages(ImageDataset):
    """For `plan`: batches of the right shapes, without reading a crop or running the teacher."""

    @cached_property
    def mean(self) -> Tensor:
        return torch.empty(1 + _patches_across(self.data, self.teacher) ** 2, self.teacher.width)

    def pixels(self, crops: Sequence[Crop]) -> Tensor:
        return torch.empty(len(crops), 3, self.data.image_size, self.data.image_size)

    def features(self, crops: Sequence[Crop], pixels: Tensor) -> Tensor:
        return torch.empty(len(crops), *self.mean.shape)


def resolve_student_sizes(config: Config) -> None:
    """Copy the student's sizes from its data and teacher, so that it later loads without them."""
    model = config.model
    data, task = cast(ImagesConfig, config.data), cast(DistillConfig, config.task)
    teacher = Teacher(task.teacher)
    for key, size, source in (
        ("image_size", data.image_size, "data.image_size"),
        ("patch_size", teacher.patch_size, f"the patch size of task.teacher={task.teacher}"),
        ("n_features", teacher.width, f"the width of task.teacher={task.teacher}"),
    ):
        if getattr(model, key) not in (None, size):
            raise UsageError(
                f"model.{key} is {getattr(model, key)}, but {source} is {size}. Change that, or "
                f"set model.{key}=null."
            )
        setattr(model, key, size)


def _patches_across(data: ImagesConfig, teacher: Teacher) -> int:
    grid, rest = divmod(data.image_size, teacher.patch_size)
    if rest:
        raise UsageError(
            f"data.image_size ({data.image_size}) must be a multiple of the teacher's patch size "
            f"({teacher.patch_size}), such as {(grid + 1) * teacher.patch_size}."
        )
    return grid


def _chunks(crops: list[Crop]) -> Iterator[list[Crop]]:
    return (crops[start : start + _CHUNK] for start in range(0, len(crops), _CHUNK))
