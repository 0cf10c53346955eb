"""Image files as people save them, their crops, the teacher and its cache."""

import json
import pickle
import shutil

import numpy as np
import pytest
import tifffile
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from dragon_exp import UsageError
from dragon_exp.config.schema import Config
from dragon_exp.tasks.distill.config import DistillConfig, ImagesConfig
from dragon_exp.tasks.distill.dataset import ImageDataset
from dragon_exp.tasks.distill.feature_cache import FeatureCache
from dragon_exp.tasks.distill.images import find_pictures, random_crop, read_picture
from dragon_exp.tasks.distill.teacher import Teacher
from tests.tasks.distill.support import blobs, write_images, write_teacher

COLOUR = blobs(0)
GREY = COLOUR.convert("L")
DEEP = np.asarray(GREY).astype(np.uint16) * 257
PALETTE = COLOUR.quantize(16)


def saved(folder, name, image, **options):
    image.save(folder / name, **options)
    return np.asarray(read_picture(folder / name, 100)).astype(int)


@pytest.fixture
def dataset(materials, tmp_path):
    def make(seed=0, teacher=materials / "teacher", features="cached", **keys):
        keys = {"path": str(materials / "images"), "cache_dir": str(tmp_path / "cache")} | keys
        data = ImagesConfig(image_size=12, crops=30, batch_size=8, **keys)
        task = DistillConfig(teacher=str(teacher), features=features)
        return ImageDataset(Config(seed=seed, data=data, task=task))

    return make


@pytest.mark.parametrize(
    ("name", "image", "expected", "tolerance"),
    [
        ("colour.BMP", COLOUR, COLOUR, 0),
        ("grey.png", GREY, GREY, 0),
        ("grey and alpha.png", GREY.convert("LA"), GREY, 0),
        ("opaque.png", COLOUR.convert("RGBA"), COLOUR, 0),
        ("palette.gif", PALETTE, PALETTE, 0),
        ("one bit.png", GREY.convert("1"), GREY.convert("1"), 0),
        ("16 bits.png", Image.fromarray(DEEP), GREY, 0),
        ("16 bits.pgm", Image.fromarray(DEEP), GREY, 0),
        ("big-endian.tif", Image.fromarray(DEEP.astype(">u2")), GREY, 0),
        ("floats.tif", Image.fromarray((DEEP / 65535).astype(np.float32)), GREY, 0),
        ("print.jpg", COLOUR.convert("CMYK"), COLOUR, 5),
        ("web.webp", COLOUR, COLOUR, 8),
        ("web.avif", COLOUR, COLOUR, 8),
    ],
)
def test_each_kind_of_file_gives_its_picture(tmp_path, name, image, expected, tolerance):
    difference = saved(tmp_path, name, image) - np.asarray(expected.convert("RGB"))
    assert np.abs(difference).mean() <= tolerance


def test_what_is_transparent_is_white(tmp_path):
    assert (saved(tmp_path, "a.png", Image.new("RGBA", (2, 2), (9, 9, 9, 0))) == 255).all()
    assert (saved(tmp_path, "b.png", Image.new("LA", (2, 2), (0, 51))) == 204).all()
    pixels = saved(tmp_path, "c.png", PALETTE, transparency=3)
    assert ((pixels == 255).all(-1) == (np.asarray(PALETTE) == 3)).all()


def test_deep_grey_in_which_zero_is_white(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", 65535 - DEEP, photometric="miniswhite")
    assert (np.asarray(read_picture(tmp_path / "a.tif", 100).convert("L")) == GREY).all()


@pytest.mark.parametrize("image", [COLOUR, GREY], ids=["colour", "grey"])
@pytest.mark.parametrize("kind", ["jpg", "png", "tif"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_rotated_photograph_is_upright(tmp_path, image, kind, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    turned = Image.fromarray(np.rot90(np.asarray(image), turns))
    pixels = saved(tmp_path, f"a.{kind}", turned, exif=exif)
    assert np.abs(pixels - np.asarray(image.convert("RGB"))).mean() <= (8 if kind == "jpg" else 0)


@given(st.integers(1, 300), st.integers(1, 300), st.none() | st.integers(0))
def test_any_size_gives_a_square_from_inside_the_image(width, height, seed):
    pixels = random_crop(Image.new("RGB", (width, height), (90, 120, 150)), 12, 0.02, seed)
    assert pixels.shape == (12, 12, 3) and (pixels == [90, 120, 150]).all()


def test_a_large_photograph_is_reduced(tmp_path):
    assert saved(tmp_path, "a.jpg", COLOUR.resize((2000, 1000))).shape == (100, 200, 3)


def test_unreadable_files_are_named_and_other_files_left_out(tmp_path, capsys):
    folder = write_images(tmp_path / "images", range(2))
    for name in ("notes.txt", ".hidden.png"):
        (folder / name).write_text("no image")
    assert len(find_pictures(str(folder), "data.path", ImagesConfig())) == 2
    assert "notes.txt (1 in all)" in capsys.readouterr().out
    (folder / "0.png").write_bytes((folder / "0.png").read_bytes()[:200])
    (folder / "empty.jpg").touch()
    (folder / "phone.HEIC").write_bytes(b"\0\0\0\x18ftypheic" + bytes(40))
    Image.fromarray(DEEP.astype(np.float32)).save(folder / "depth.tif")
    Image.fromarray(DEEP // 16).save(folder / "12 bits.png")
    with pytest.raises(UsageError) as refusal:
        find_pictures(str(folder), "data.path", ImagesConfig())
    for name in ("0.png: image file is trunc", "empty.jpg", "phone.HEIC", "depth.tif: its values"):
        assert str(folder / name) in str(refusal.value)
    assert "12 bits.png: its values end at" in str(refusal.value)
    with pytest.raises(UsageError, match="has no images"):
        find_pictures(str(folder / "*.txt"), "data.path", ImagesConfig())


def test_whole_images_are_held_out_whatever_their_names_and_the_seed(dataset, materials, tmp_path):
    for index, file in enumerate(2 * sorted((materials / "images").iterdir(), reverse=True)):
        (tmp_path / "copies" / str(index)).mkdir(parents=True)
        shutil.copy(file, tmp_path / "copies" / str(index) / "photo.PNG")
    first, copies = dataset(), dataset(seed=1, path=str(tmp_path / "copies"))
    assert (len(first.train), len(first.held_out), len(first.files)) == (8, 2, 10)
    assert (copies.held_out, copies.fingerprint) == (first.held_out, first.fingerprint)

    def epoch(data):
        rows = torch.cat([data.batch(step, range(8))["pixels"] for step in range(4)])
        return [row.numpy().tobytes() for row in rows]

    assert len({*epoch(first)}) == first.training_rows == 32
    assert {*epoch(copies)} == {*epoch(first)} and epoch(copies) != epoch(first)
    assert first.batch(1, range(3, 5))["pixels"].equal(first.batch(1, range(8))["pixels"][3:5])
    chosen = dataset(val_path=str(materials / "images" / "[0-2].png"))
    assert sorted(chosen.files[image].stem for image in chosen.train) == [*"3456789"]
    with pytest.raises(UsageError, match="left to train on"):
        dataset(path=str(materials / "images" / "0.png"))


def test_no_training_crop_has_a_part_of_a_held_out_image(dataset):
    data, blind = dataset(), dataset()
    blind.files = {image: blind.files[image] for image in blind.train}
    for step in range(4):
        assert blind.batch(step, range(8))["pixels"].equal(data.batch(step, range(8))["pixels"])


def test_the_baseline_is_the_mean_of_the_training_crops(dataset):
    data = dataset()
    features = torch.cat([data.batch(step, range(8))["features"] for step in range(4)])
    patches = features[:, 1:] - features[:, 1:].mean(-1, keepdim=True)
    patches /= patches.std(-1, correction=0, keepdim=True)
    classes = features[:, 0] / features[:, 0].norm(dim=-1, keepdim=True)
    for mean in data.validation_batch(range(2))["mean"]:
        torch.testing.assert_close(mean[1:], patches.mean(0))
        torch.testing.assert_close(mean[0], classes.mean(0))


def test_the_cache_has_its_stated_size_and_mends_itself(dataset):
    live, cached = dataset(features="live"), dataset()
    assert [cached.prepare_cache("cpu")["cached"] for _ in range(2)] == [False, True]
    files = sorted(cached.cache.folder.glob("*/*"))
    # Each file ends in a checksum of 4 bytes.
    assert (
        sum(file.stat().st_size - 4 for file in files) == cached.feature_bytes == 160 * 10 * 24 * 4
    )
    warm = dataset()
    warm.teacher = None
    torch.testing.assert_close(warm.batch(0, range(8)), live.batch(0, range(8)))
    for file in files[::2]:
        file.write_bytes(file.read_bytes()[:100])
    torch.testing.assert_close(cached.validation_batch(range(9)), live.validation_batch(range(9)))
    assert not cached.prepare_cache("cpu")["cached"]
    assert sum(file.stat().st_size - 4 for file in files) == cached.feature_bytes


def test_the_cache_serves_no_other_teacher_or_crops(dataset, tmp_path):
    dataset().batch(0, range(8))
    other, fewer = write_teacher(tmp_path / "other", seed=1), {"val_fraction": 0.3}
    for change in ({"teacher": other}, {"min_area": 0.5}, {"augment": False}, fewer):
        live = dataset(features="live", **change).batch(0, range(8))
        torch.testing.assert_close(dataset(**change).batch(0, range(8)), live)


def test_a_cache_that_cannot_be_written_costs_only_time(dataset, capsys):
    data = dataset()
    data.cache.folder.rmdir()
    data.cache.folder.touch()
    torch.testing.assert_close(data.batch(0, range(8)), dataset(features="live").batch(0, range(8)))
    assert capsys.readouterr().err.count("the teacher runs live") == 1
    with pytest.raises(UsageError, match="Cannot cache features"):
        dataset()


def test_a_sharded_teacher_is_the_whole_one(materials, tmp_path):
    write_teacher(tmp_path, max_shard_size="20KB")
    assert not (tmp_path / "model.safetensors").exists()
    pixels = torch.rand(2, 3, 12, 12)
    assert Teacher(str(tmp_path))(pixels).equal(Teacher(str(materials / "teacher"))(pixels))


def test_a_teacher_is_read_from_whole_safetensors_and_runs_no_code(materials, tmp_path):
    folder, pixels = shutil.copytree(materials / "teacher", tmp_path / "t"), torch.rand(1, 3, 8, 8)
    file, expected = folder / "model.safetensors", Teacher(str(folder))(pixels)
    config, weights = json.loads((folder / "config.json").read_text()), load_file(file)
    weights = {name: x.clone() for name, x in weights.items()}

    def refused(reason):
        with pytest.raises(UsageError, match=f"Cannot load task.teacher=.*{reason}"):
            Teacher(str(folder))(pixels)

    (folder / "own.py").write_text("raise SystemExit")
    own = {"auto_map": {"AutoModel": "own.Model"}, "attn_implementation": "own"}
    (folder / "config.json").write_text(json.dumps(config | own), encoding="utf-8-sig")
    assert Teacher(str(folder))(pixels).equal(expected)
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": "1"}))
    refused("num_hidden_layers")
    (folder / "config.json").write_text(json.dumps(config)[:-1])
    refused("config.json is not JSON")
    (folder / "config.json").write_text(json.dumps(config))
    save_file({k: v for k, v in weights.items() if k != "layernorm.bias"}, file)
    refused("lack layernorm.bias")
    file.write_bytes(file.read_bytes()[:-8])
    refused("no whole model.safetensors")
    file.unlink()
    torch.save(weights, folder / "pytorch_model.bin")
    refused("no whole model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"model_type": "vit"}))
    refused("is vit, not dinov2")


@pytest.mark.parametrize("change", [{"min_area": 0.5}, {"augment": False}], ids=str)
def test_the_crop_keys_change_the_pixels(dataset, change):
    usual, changed = (dataset(**keys).batch(0, range(8))["pixels"] for keys in ({}, change))
    assert not changed.equal(usual)


def test_zeroed_features_are_computed_again(tmp_path):
    cache, features = FeatureCache(tmp_path, (2, 3)), torch.arange(6.0).view(1, 2, 3)
    cache.get(["crop"], lambda _: features)
    assert cache.get(["crop"], None).equal(features)
    (tmp_path / "crop").write_bytes(bytes((tmp_path / "crop").stat().st_size))
    assert cache.get(["crop"], lambda _: features).equal(features)


def test_a_worker_that_is_not_forked_gets_a_copy_without_the_teacher(dataset):
    images = dataset()
    batch = images.batch(3, range(4))
    copy = pickle.loads(pickle.dumps(images))
    assert not hasattr(copy, "teacher")
    assert images.finish_batch(copy.start_batch(3, range(4)))["pixels"].equal(batch["pixels"])
