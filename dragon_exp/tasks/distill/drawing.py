"""Pictures of a student's features beside its teacher's, and videos of them."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageDraw
from torch import Tensor

from dragon_exp.kernels.layer import norm
from dragon_exp.runs.files import replacing

TILE, GAP, HEADER = 160, 4, 20  # pixels; H.264 needs even sides
FRAMES_PER_SECOND = 2
_CODECS = {"mp4": ("libx264", "yuv420p"), "avi": ("mjpeg", "yuvj420p")}


def colours(features: Tensor, teacher: Tensor) -> Tensor:
    """RGB [P, 3] in 0..1 for patches [P, W], along the teacher's first three principal axes.

    Both models use the same axes, so a student that matches the teacher gets the same colours.
    """
    features, teacher = (x - x.mean(0) for x in (norm(features), norm(teacher)))
    axes = torch.linalg.svd(teacher, full_matrices=False).Vh[:3]
    axes = axes * axes.gather(1, axes.abs().argmax(1, keepdim=True)).sign()  # fix the sign
    scores = F.pad(features @ axes.T, (0, 3 - len(axes)))
    spread = scores.square().mean().sqrt().clamp(min=1e-4)
    return (0.5 + scores / (4 * spread)).clamp(0, 1)


def norm_map(features: Tensor) -> Tensor:
    """Grey [P, 3], from black for the smallest feature norm to white for the largest."""
    sizes = features.norm(dim=-1, keepdim=True)
    return ((sizes - sizes.min()) / (sizes.max() - sizes.min()).clamp(min=1e-6)).expand(-1, 3)


def draw(pixels: Tensor, student: Tensor, teacher: Tensor, note: str = "") -> Image.Image:
    """A row of tiles for each image in pixels [B, 3, S, S]. The features are [B, 1 + P, W]."""
    pitch, grid = TILE + GAP, math.isqrt(teacher.shape[1] - 1)
    sheet = Image.new("RGB", (4 * pitch - GAP, HEADER + len(pixels) * pitch - GAP), "white")
    labels = ("input", f"student norms{note}", f"student PCA{note}", "teacher PCA")
    for column, label in enumerate(labels):
        ImageDraw.Draw(sheet).text((column * pitch + 2, 2), label, "black", font_size=12)
    for row, (ours, theirs) in enumerate(zip(student[:, 1:], teacher[:, 1:], strict=True)):
        maps = (norm_map(ours), colours(ours, theirs), colours(theirs, theirs))
        tiles = (pixels[row].permute(1, 2, 0), *(each.reshape(grid, grid, 3) for each in maps))
        for column, tile in enumerate(tiles):
            image = Image.fromarray((tile.nan_to_num() * 255).round().byte().numpy())
            method = Image.Resampling.NEAREST if column else Image.Resampling.BICUBIC
            sheet.paste(image.resize((TILE, TILE), method), (column * pitch, HEADER + row * pitch))
    return sheet


def write_video(path: Path, sheets: Sequence[Image.Image]) -> None:
    import av

    kind = path.suffix[1:]
    codec, layout = _CODECS[kind]
    with (
        replacing(path) as temporary,
        temporary.open("wb") as file,
        av.open(file, "w", kind) as out,
    ):
        stream: Any = out.add_stream(codec, rate=FRAMES_PER_SECOND)
        (stream.width, stream.height), stream.pix_fmt = sheets[0].size, layout
        stream.codec_context.qmax = 4 if kind == "avi" else 20  # or the patches' edges blur
        for sheet in sheets:
            out.mux(stream.encode(av.VideoFrame.from_ndarray(np.asarray(sheet), "rgb24")))
        out.mux(stream.encode())
