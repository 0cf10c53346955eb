"""A tiny random DINOv2, some images, and tiny runs on them."""

import numpy as np
import torch
from PIL import Image
from torch import nn

from tests.support import TINY, Lab, merged

SETTINGS = [
    *(each for each in TINY if not each.startswith("data.")),
    "task=distill",
    "model.n_layer=3",
    "data.image_size=12",
    "data.batch_size=8",
    "data.crops=40",
    "data.val_max_tokens=100",  # 11 crops of 9 patches
]


def write_teacher(folder, seed=0, width=24, **options):
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(seed)
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
    config = Dinov2Config(hidden_size=width, initializer_range=0.2, **sizes)
    Dinov2Model(config).save_pretrained(folder, **options)
    return folder


def blobs(seed, width=40, height=30):
    coarse = np.random.default_rng(seed).integers(256, size=(4, 5, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height))


def write_images(folder, seeds=range(10)):
    folder.mkdir(parents=True)
    for seed in seeds:
        blobs(seed, 30 + 3 * seed, 50 - 2 * seed).save(folder / f"{seed}.png")
    return folder


class Studio(Lab):
    """`corpora` holds the images, the teacher and the cache."""

    def overrides(self, *more, name="run"):
        places = {"data.path": "images", "task.teacher": "teacher", "data.cache_dir": "cache"}
        paths = [f"{key}={self.corpora / place}" for key, place in places.items()]
        return merged(*SETTINGS, *paths, f"run.root={self.folder}", f"run.name={name}", *more)


class Flat(nn.Module):
    """A user's own student."""

    def __init__(self, width=24):
        super().__init__()
        self.project = nn.Linear(3 * 12 * 12, 10 * width)

    def forward(self, pixels):
        return self.project(pixels.flatten(1)).unflatten(1, (10, -1))
