"""The numbers that an image becomes. benchmarks/pipelines.py compares them with transformers'."""

import io
import os
import struct
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps
from tasks.images.pictures import VIT, as_vit, encoded, picture, save, write_json, write_mirror

from shoal.errors import ShoalError
from shoal.tasks.images.decoding import decode
from shoal.tasks.images.processors import read_processor
from shoal.tasks.images.recipe import ImageRecipe

ONE = "photos/0.png"
PIXELS = np.float32(picture(0))
PLANES = PIXELS.transpose(2, 0, 1)


@pytest.fixture
def fed(run):
    """The tensor that the first image became."""
    write_mirror()
    return lambda arguments=ONE: np.array(run(arguments)[0]["y"])


@pytest.fixture
def no_config(folder):
    os.remove("preprocessor_config.json")


def test_the_settings_may_be_part_of_a_larger_processors(fed):
    alone = fed()
    os.remove("preprocessor_config.json")
    write_json("processor_config.json", {"image_processor": VIT, "processor_class": "CLIP"})
    np.testing.assert_array_equal(fed(), alone)


def recipe_of(model_type=None, **config):
    return read_processor(config, "the file", lambda: model_type)[0]


@pytest.mark.parametrize(
    ("processor", "config", "expected"),
    [
        ("ConvNextFeatureExtractor", {"size": 224}, (256, (224, 224), "bicubic")),
        ("ConvNextImageProcessor", {"size": 384}, ((384, 384), None, "bicubic")),
        ("ViTImageProcessorFast", {"size": 96, "do_pad": None}, ((96, 96), None, "bilinear")),
        ("CLIPFeatureExtractor", {"size": 99, "crop_size": 98}, (99, (98, 98), "bicubic")),
        ("BitImageProcessor", {"size": {"shortest_edge": 256}}, (256, (224, 224), "bicubic")),
        ("MobileNetV2ImageProcessor", {}, (256, (224, 224), "bilinear")),
        ("DeiTImageProcessor", {}, ((256, 256), (224, 224), "bicubic")),
        ("BeitImageProcessor", {"resample": 2}, ((224, 224), None, "bilinear")),
        ("LevitImageProcessor", {}, (256, (224, 224), "bicubic")),
        ("PoolFormerImageProcessor", {"size": 224}, (248, (224, 224), "bicubic")),
    ],
)
def test_each_processor_reads_its_size_in_its_own_way(processor, config, expected):
    recipe = recipe_of(image_processor_type=processor, **config)
    assert (recipe.resize, recipe.crop, recipe.resample) == expected


def test_a_file_that_names_no_processor():
    assert recipe_of(size=224).resize == (224, 224)
    assert recipe_of("clip", size=224, do_center_crop=True).resize == 224
    with pytest.raises(ShoalError, match="names no image processor"):
        recipe_of(size=224, do_center_crop=True)


@pytest.mark.parametrize(
    "setting",
    [
        {"image_processor_type": "DetrImageProcessor"},
        {"do_pad": True},
        {"size": {"shortest_edge": 800, "longest_edge": 1333}},
        {"size": 10**9},
        {"size": "224"},
        {"resample": 9},
        {"do_resize": "false"},
        {"image_std": [1, 0, 1]},
        {"image_mean": [float("nan")]},
        {"rescale_factor": [1, 2]},
    ],
    ids=str,
)
def test_what_is_not_understood_is_refused(setting):
    [(key, value)] = setting.items()
    with pytest.raises(ShoalError, match=value if key == "image_processor_type" else key):
        recipe_of(**VIT | setting)


def test_the_shorter_side_is_resized_and_the_centre_kept(fed, run):
    mean, std = [0.1, 0.2, 0.3], [0.5, 0.6, 0.7]
    config = {"size": 8, "crop_pct": 0.8, "image_mean": mean, "image_std": std}
    write_json("preprocessor_config.json", config)
    kept = np.float32(picture(0).resize((16, 10), Image.Resampling.BICUBIC))[1:9, 4:12]
    np.testing.assert_allclose(fed(), ((kept / 255 - mean) / std).transpose(2, 0, 1), atol=1e-6)
    assert "shorter side resized to 10 (bicubic); centre cropped to 8x8" in run.told
    assert "ConvNext's processor, assumed" in run.told


def test_rotation_grey_palette_alpha_and_cmyk(run):
    write_mirror()
    exif, upright = Image.Exif(), picture()
    exif[ExifTags.Base.Orientation] = 6
    clear = upright.copy()
    clear.putalpha(0)
    grey, palette = upright.convert("L"), upright.quantize(16)
    cases = {
        "turned.png": (encoded(upright.transpose(Image.Transpose.ROTATE_90), exif=exif), upright),
        "grey.png": (encoded(grey), grey),
        "palette.png": (encoded(palette, transparency=bytes(range(16))), palette),
        "alpha.png": (encoded(clear), upright),
        "cmyk.tif": (encoded(upright.convert("CMYK"), "TIFF"), upright),
        "bits.png": (encoded(upright.convert("1")), upright.convert("1")),
        "pages.tif": (encoded(upright, "TIFF", save_all=True, append_images=[picture(1)]), upright),
    }
    os.mkdir("kinds")
    for name, (content, _) in cases.items():
        Path("kinds", name).write_bytes(content)
    found = {Path(row["path"]).name: row["y"] for row in run("kinds")}
    for name, (_, expected) in cases.items():
        np.testing.assert_allclose(found[name], as_vit(expected), atol=1e-6, err_msg=name)
    assert "1 row with several frames or pages, such as kinds/pages.tif" in run.told


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "TIFF", "WEBP"])
def test_every_orientation_is_applied_once(kind):
    for orientation in range(10):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        content = encoded(picture(), kind, exif=exif)
        expected = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
        np.testing.assert_array_equal(decode(content, ImageRecipe()).pixels, expected)


def test_damaged_exif_does_not_reject_a_sound_image():
    turned, resolution_as_text = (274, 3, 1, b"\6"), (282, 2, 3, b"72")
    tags = b"".join(struct.pack("<HHI4s", *tag) for tag in (turned, resolution_as_text))
    mistyped = encoded(picture(), "JPEG", exif=b"Exif\0\0II*\0\x08\0\0\0\2\0" + tags + bytes(4))
    assert decode(mistyped, ImageRecipe()).pixels.shape == (21, 13, 3)
    for unreadable in (b"not EXIF", b"II*\0"):
        pixels = decode(encoded(picture(), exif=unreadable), ImageRecipe()).pixels
        np.testing.assert_array_equal(pixels, picture())


@pytest.mark.parametrize(
    ("pixels", "values", "gamma", "expected"),
    [
        ("Bgr8", "NominalRange_0_255", "SRGB", PLANES[::-1]),
        ("RGB8", "normalized_1_1", "srgb", PLANES / 127.5 - 1),
        ("Rgb8", "NominalRange_16_235", "SRGB", 16 + PLANES * 219 / 255),
        ("Gray8", "Normalized_0_1", "SRGB", np.float32(picture(0).convert("L"))[None] / 255),
        ("Bgra8", "NominalRange_0_255", "SRGB", np.stack([*PLANES[::-1], np.full((13, 21), 255)])),
        ("Rgb8", "Normalized_0_1", "Linear", (PLANES / 255) ** 2.2),
    ],
    ids=["bgr", "signed", "video", "grey", "alpha", "linear"],
)
def test_the_models_metadata(fed, run, no_config, pixels, values, gamma, expected):
    keys = ("image.bitmappixelformat", "Image.NominalPixelRange", "Image.ColorSpaceGamma")
    metadata = dict(zip(keys, (pixels, values, gamma), strict=True))
    write_mirror(f"float[n,{len(expected)},13,21]", metadata=metadata)
    np.testing.assert_allclose(fed(), expected, atol=0.01 if gamma == "Linear" else 1e-4)
    assert "preprocessing from the model's metadata" in run.told
    assert "assumed, as nothing states it: stretching" in run.told


def test_a_file_comes_before_metadata_and_flags_before_both(fed):
    write_mirror(metadata={"Image.NominalPixelRange": "NominalRange_0_255"})
    np.testing.assert_allclose(fed(), as_vit(picture(0)), atol=1e-6)
    np.testing.assert_allclose(fed(f"{ONE} --std 0.25"), 2 * as_vit(picture(0)), atol=1e-6)
    flags = "--preprocessor none --pixel-range 0,255 --mean 1,2,3 --channels bgr --crop 3x5"
    expected = PLANES[::-1, 5:8, 8:13] - np.array([1, 2, 3])[:, None, None]
    np.testing.assert_array_equal(fed(f"{ONE} {flags}"), expected)


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("uint8[n,13,21,3]", PIXELS),
        ("int32[1,3,h,w]", PLANES),
        ("float16[n,h,w,3]", PIXELS),
        ("double[n,h,w,channels]", PIXELS),
        ("float[n,13,21]", np.float32(picture(0).convert("L"))),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_layouts_and_types(fed, no_config, kind, expected):
    write_mirror(kind)
    flags = "" if "int" in kind else "--pixel-range 0,255"
    np.testing.assert_array_equal(fed(f"{ONE} {flags}"), expected)


def test_a_processors_file_serves_a_grey_model_and_one_of_bytes(fed):
    write_json("preprocessor_config.json", VIT | {"image_mean": [0.5] * 3})
    write_mirror("float[n,1,8,8]")
    np.testing.assert_allclose(fed(), as_vit(picture(0).convert("L"))[:1], atol=1e-6)
    write_mirror("uint8[n,3,8,8]")
    np.testing.assert_allclose(fed(), (as_vit(picture(0)) + 1) * 127.5, atol=1e-3)


def test_an_unclear_layout_needs_a_denotation_or_a_flag(fed, run, no_config):
    write_mirror("uint8[a,b,c,d]")
    run(ONE, status=1)
    assert "--layout" in run.told
    np.testing.assert_array_equal(fed(f"{ONE} --layout nchw"), PLANES)
    write_mirror("uint8[a,b,c,d]", denotations=["DATA_BATCH", "", "", "DATA_CHANNEL"])
    np.testing.assert_array_equal(fed(), PIXELS)


def test_images_of_different_sizes_are_fed_as_they_are(run, no_config):
    write_mirror("uint8[n,h,w,3]")
    save("photos/1.png", 1, size=(5, 4))
    assert [np.shape(row["y"]) for row in run()] == [(13, 21, 3), (4, 5, 3), (13, 21, 3)]


def test_a_crop_larger_than_the_image_is_padded(fed):
    write_mirror("uint8[n,h,w,3]")
    expected = np.pad(PIXELS, [(2, 1), (0, 0), (0, 0)])
    np.testing.assert_array_equal(fed(f"{ONE} --preprocessor none --crop 16x21"), expected)


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        ("--preprocessor none", 1, "nothing says which values"),
        ("--preprocessor missing.json", 1, "missing.json is not a file"),
        ("--preprocessor photos/0.png", 1, "not UTF-8"),
        ("--resize 9x9", 1, "makes images of 9x9, but the model's input 'x' takes 8x8"),
        ("--resize 9", 1, "makes images of any size"),
        ("--channels grey", 1, "makes 1 channel"),
        ("--mean 1,2,3,4", 1, "a mean of 4 values for 3 channels"),
        ("--layout nhwc", 1, "no axis of 1, 3 or 4 channels where nhwc"),
        ("--text path", 1, "--text does not go with"),
        ("--std 0", 2, "other than 0"),
        ("--mean nan", 2, "--mean is 'nan'"),
        ("--resample soft", 2, "one of nearest"),
    ],
)
def test_preprocessing_that_cannot_be_right(run, flags, status, message):
    run(f"photos {flags}", status)
    assert message in run.told


def test_every_level_is_exactly_as_transformers_computes_it():
    recipe = ImageRecipe(
        channels="grey", pixel_range=(0, 255 * (1 / 255)), mean=(0.485,), std=(0.229,)
    )
    theirs = (np.float32(np.arange(256) * (1 / 255)) - np.float32(0.485)) / np.float32(0.229)
    np.testing.assert_array_equal(recipe.values(np.dtype(np.float32)), [theirs])
