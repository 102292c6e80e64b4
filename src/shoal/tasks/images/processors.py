"""Reads a preprocessor_config.json as the image processors of transformers do.

A key means different things to different processors, and each has defaults of its own. So only
known processors are read, and a key that is not understood is refused.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from shoal.errors import DataError, UnsupportedError
from shoal.tables.source import brief
from shoal.tasks.images.recipe import FILTERS, LONGEST_SIDE, ImageRecipe, Size
from shoal.tasks.model_files import JsonSettings

Config = dict[str, Any]

_IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
_COMMON = {
    "do_resize": True,
    "size": 224,
    # Whether a size of one number is both sides, or only the shorter.
    "default_to_square": True,
    "resample": 3,
    "do_center_crop": False,
    "crop_size": None,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_CROPS = {"default_to_square": False, "do_center_crop": True, "crop_size": 224}
_DEFAULTS: dict[str, Config] = {
    "Beit": {"crop_size": 224},
    "Bit": _CROPS | _CLIP,
    "Blip": {"size": 384, **_CLIP},
    "ChineseCLIP": _CROPS | _CLIP,
    "CLIP": {**_CROPS, **_CLIP},
    "ConvNext": {"size": 384, "default_to_square": False, "crop_pct": 0.875},
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224},
    "EfficientNet": {"size": 346, "crop_size": 289, "rescale_offset": False, "include_top": True},
    "Levit": _CROPS | _IMAGENET,
    "MobileNetV1": _CROPS | {"size": 256, "resample": 2},
    "MobileNetV2": _CROPS | {"size": 256, "resample": 2},
    "MobileViT": _CROPS | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": {**_CROPS, **_IMAGENET, "crop_pct": 0.9},
    "Segformer": {"size": 512, "resample": 2, **_IMAGENET},
    "Siglip": {"size": {"height": 224, "width": 224}, "default_to_square": False},
    "ViT": {"resample": 2},
}
# By the model_type in config.json, with underscores left out.
_BY_MODEL = {
    **{name.lower(): name for name in _DEFAULTS},
    **dict.fromkeys(("convnextv2", "cvt", "regnet", "resnet"), "ConvNext"),
    **dict.fromkeys(("swin", "swinv2", "vitmae", "vitmsn"), "ViT"),
    **dict.fromkeys(("dinov2", "focalnet"), "Bit"),
    "data2vec-vision": "Beit",
    "mobilevitv2": "MobileViT",
}
_TYPE_KEYS = ("image_processor_type", "feature_extractor_type")
# These change no pixel of an image that a pipeline has opened.
_WITHOUT_EFFECT = {
    *_TYPE_KEYS,
    *("processor_class", "transformers_version", "do_convert_rgb", "do_reduce_labels"),
    *("reduce_labels", "data_format", "return_tensors", "device", "disable_grouping"),
}
# From this size on, ConvNeXt's processor stretches instead of cropping.
_CONVNEXT_STRETCHES = 384
_USE_FLAGS = (
    "give --preprocessor none, and describe the preprocessing with --resize, --crop, "
    "--pixel-range, --mean and --std"
)


def read_processor(
    config: Config, file: Path, model_type: Callable[[], Any]
) -> tuple[ImageRecipe, str]:
    """The recipe in this file, and which processor's rules it was read by."""
    config = {key: value for key, value in config.items() if value is not None}
    family, reason = _family(config, str(file), model_type)
    defaults = _COMMON | _DEFAULTS[family]
    JsonSettings(file, config).refuse_others(defaults.keys() | _WITHOUT_EFFECT, _USE_FLAGS)
    return _Settings(defaults | config, str(file)).recipe(family), f"{family}'s processor{reason}"


def _family(config: Config, name: str, model_type: Callable[[], Any]) -> tuple[str, str]:
    if stated := next((str(config[key]) for key in _TYPE_KEYS if key in config), None):
        family = stated.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
        if family not in _DEFAULTS:
            raise UnsupportedError(
                f"{name} is for {brief(stated)}, which shoal does not implement", hint=_USE_FLAGS
            )
        return family, ""
    if known := _BY_MODEL.get(str(model_type()).replace("_", "")):
        return known, ", by the model_type in config.json"
    if "size" not in config or (config.get("do_center_crop") and isinstance(config["size"], int)):
        raise DataError(
            f"{name} names no image processor, without which its size cannot be told",
            hint=f"put the model's config.json beside it, or {_USE_FLAGS}",
        )
    return "ConvNext" if "crop_pct" in config else "ViT", ", assumed as the file names none"


class _Settings:
    def __init__(self, values: Config, name: str) -> None:
        self._values, self._name = values, name

    def recipe(self, family: str) -> ImageRecipe:
        resize, crop = None, None
        if self._is_on("do_center_crop"):
            if not isinstance(size := self._size("crop_size", square=True), tuple):
                raise self._bad("crop_size", "a height and a width")
            crop = size
        if self._is_on("do_resize"):
            resize, crop = self._geometry(family, crop)
        if self._values["resample"] not in range(len(FILTERS)):
            raise self._bad("resample", f"one of Pillow's filters, 0 to {len(FILTERS) - 1}")

        black, white = 0.0, 255.0
        if self._is_on("do_rescale"):
            black = -1.0 if self._is_on("rescale_offset") else 0.0
            white = black + 255 * self._positive("rescale_factor")
        mean, std = (0.0,), (1.0,)
        normalises = self._is_on("do_normalize") and family != "MobileViT"
        # With include_top, EfficientNet's processor divides once more.
        divisions = normalises + self._is_on("include_top")
        if divisions and not all(self._numbers("image_std")):
            raise self._bad("image_std", "free of zeros")
        return ImageRecipe(
            "bgr" if self._is_on("do_flip_channel_order") else "rgb",
            resize,
            FILTERS[int(self._values["resample"])],
            crop,
            pixel_range=(black, white),
            mean=self._numbers("image_mean") if normalises else mean,
            std=tuple(x**divisions for x in self._numbers("image_std")) if divisions else std,
        )

    def _geometry(self, family: str, crop: Size | None) -> tuple[int | Size, Size | None]:
        size = self._size("size", square=self._is_on("default_to_square"))
        if family == "ConvNext":
            if not isinstance(size, int):
                raise self._bad("size", "one number, or a shortest_edge")
            if size >= _CONVNEXT_STRETCHES:
                return (size, size), crop
            if crop not in (None, (size, size)):
                raise self._bad("crop_size", "the same as its size")
            return self._before_crop(size), (size, size)
        if family == "PoolFormer":
            height, width = (size, size) if isinstance(size, int) else size
            larger = self._before_crop(height), self._before_crop(width)
            return larger[0] if height == width else larger, crop
        if family == "Levit" and isinstance(size, int):
            return int(256 / 224 * size), crop
        return size, crop

    def _before_crop(self, side: int) -> int:
        larger = side / self._positive("crop_pct")
        if not 1 <= larger <= LONGEST_SIDE:
            raise self._bad("crop_pct", "a share such as 0.875")
        return int(larger)

    def _size(self, key: str, *, square: bool) -> int | Size:
        size: int | Size
        match self._values[key]:
            case int(side):
                size = (side, side) if square else side
            case [int(height), int(width)]:
                size = height, width
            case {"height": int(height), "width": int(width), **rest} if not any(rest.values()):
                size = height, width
            case {"shortest_edge": int(side), **rest} if not any(rest.values()):
                size = side
            case _:
                raise self._bad(key, "a height and a width, or a shortest_edge alone")
        if not all(1 <= n <= LONGEST_SIDE for n in (size if isinstance(size, tuple) else [size])):
            raise self._bad(key, f"from 1 to {LONGEST_SIDE:,} pixels")
        return size

    def _is_on(self, key: str) -> bool:
        if self._values.get(key, False) not in (True, False):
            raise self._bad(key, "true or false")
        return bool(self._values.get(key))

    def _numbers(self, key: str) -> tuple[float, ...]:
        value = self._values[key]
        numbers = value if isinstance(value, list) and value else [value]
        if not all(isinstance(x, int | float) and abs(x) < 1e9 for x in numbers):
            raise self._bad(key, "numbers")
        return tuple(map(float, numbers))

    def _positive(self, key: str) -> float:
        if len(numbers := self._numbers(key)) > 1 or numbers[0] <= 0:
            raise self._bad(key, "a number above 0")
        return numbers[0]

    def _bad(self, key: str, wanted: str) -> DataError:
        return DataError(
            f"{key} in {self._name} is {brief(self._values[key])}, but must be {wanted}",
            hint=f"correct the file, or {_USE_FLAGS}",
        )
