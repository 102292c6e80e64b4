"""Decides how images are preprocessed, and tells where each choice came from.

The wrong preprocessing gives plausible answers and no error, so the range of the values is never
assumed, and whatever else has to be is told.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.base.plurals import counted
from shoal.errors import InputError
from shoal.model.reading.declared import declared
from shoal.tasks.images.image_input import ImageInput, image_input
from shoal.tasks.images.metadata import read_metadata
from shoal.tasks.images.options import ImageOptions
from shoal.tasks.images.processors import read_processor
from shoal.tasks.images.recipe import CHANNELS, ImageRecipe, spell_size
from shoal.tasks.model_files import beside, model_config, read_object

if TYPE_CHECKING:
    from shoal.runtime.model import Model

_CONFIG = "preprocessor_config.json"
_NESTED = "image_processor"
_BY_COUNT = {1: "grey", 3: "rgb", 4: "rgba", None: "rgb"}
Fields = dict[str, Any]


def choose_preprocessing(
    model: Any, engine: Model, options: ImageOptions, note: Callable[[str], None]
) -> tuple[ImageInput, ImageRecipe]:
    """From a processor's file, or else the model's metadata. Flags override either."""
    if options.recipe:
        return image_input(
            engine.signature.inputs, options.layout, lambda _: [], None
        ), options.recipe
    only_flags, file = options.preprocessor == "none", None
    if not only_flags:
        file = Path(options.preprocessor) if options.preprocessor else processor_file(model)
    target = image_input(
        engine.signature.inputs,
        options.layout,
        lambda name: declared(engine.info.source, engine.info.cache).denotations.get(name, []),
        "nchw" if file else None,
    )
    flags, assumed = _flags(options), ""
    if file:
        recipe, rules = read_processor(
            _image_settings(file), file, lambda: model_config(model).get("model_type", str)
        )
        recipe, origins = replace(_adapted(recipe, target), **flags), [f"{file} ({rules})"]
    else:
        stated = {} if only_flags else read_metadata(engine.signature.metadata.custom_metadata_map)
        recipe, assumed = _completed(stated | flags, target)
        origins = ["the model's metadata"] if stated else []
    origins += [", ".join(f"--{field.replace('_', '-')}" for field in flags)] if flags else []
    origin = " and ".join(origins) or "the input's type and shape"
    _check_fit(recipe, target, origin)
    tensor = f"{target.layout.upper()} {target.dtype}"
    note(f"preprocessing from {origin}: {recipe.describe()}; fed as {tensor}")
    if assumed:
        note(assumed)
    return target, recipe


def processor_file(model: Any) -> Path | None:
    """transformers 5 keeps the settings for images among those of a processor of several parts."""
    if own := beside(model, _CONFIG):
        return own
    shared = beside(model, "processor_config.json")
    return shared if shared and _NESTED in read_object(shared) else None


def _image_settings(file: Path) -> Fields:
    config = read_object(file)
    return nested if isinstance(nested := config.get(_NESTED), dict) else config


def _flags(options: ImageOptions) -> Fields:
    resize, crop = options.resize, options.crop
    fields = {
        "resize": resize[0] if len(resize) == 1 else resize,
        "crop": crop * 2 if len(crop) == 1 else crop,
        "resample": options.resample,
        "channels": options.channels,
        "pixel_range": options.pixel_range,
        "mean": options.mean,
        "std": options.std,
    }
    return {field: value for field, value in fields.items() if value}


def _adapted(recipe: ImageRecipe, target: ImageInput) -> ImageRecipe:
    """A processor's file does not say that a model is grey, or that it scales bytes itself."""
    if target.dtype.kind != "f":
        recipe = ImageRecipe(recipe.channels, recipe.resize, recipe.resample, recipe.crop)
    if target.channels == 1:
        mean, std = (tuple(dict.fromkeys(each)) for each in (recipe.mean, recipe.std))
        recipe = replace(recipe, channels="grey", mean=mean, std=std)
    return recipe


def _completed(fields: Fields, target: ImageInput) -> tuple[ImageRecipe, str]:
    """The recipe with these fields, and a note of what had to be assumed."""
    if "pixel_range" not in fields and target.dtype.kind == "f":
        raise InputError(
            f"nothing says which values the model's input {target.arg.name!r} takes for black and "
            f"white: there is no {_CONFIG} beside it, and no Image.NominalPixelRange in it",
            hint=f"put its {_CONFIG} beside it, or give --pixel-range and any other preprocessing "
            "as flags; torchvision's models take --resize 256 --crop 224 --pixel-range 0,1 "
            "--mean 0.485,0.456,0.406 --std 0.229,0.224,0.225",
        )
    recipe, assumed = ImageRecipe(**fields), []
    if "channels" not in fields:
        recipe = replace(recipe, channels=_BY_COUNT[target.channels])
        if target.channels != 1:
            assumed.append(f"{recipe.channels.upper()} order (--channels)")
    height, width = target.size
    if height and width and isinstance(recipe.resize, int) and not recipe.crop:
        recipe = replace(recipe, crop=(height, width))
    elif height and width and not recipe.resize and not recipe.crop:
        recipe = replace(recipe, resize=(height, width))
        assumed.append("stretching to the model's size (--resize, --crop)")
    if recipe.resize and "resample" not in fields:
        assumed.append(f"the {recipe.resample} filter (--resample)")
    return recipe, f"assumed, as nothing states it: {'; '.join(assumed)}" if assumed else ""


def _check_fit(recipe: ImageRecipe, target: ImageInput, origin: str) -> None:
    count, takes = len(CHANNELS[recipe.channels]), f"the model's input {target.arg.name!r} takes"
    gives = f"the preprocessing from {origin}"
    if target.channels not in (None, count):
        raise InputError(
            f"{gives} makes {counted(count, 'channel')}, but {takes} {target.channels}",
            hint="give the right ones with --channels",
        )
    for flag, values in (("mean", recipe.mean), ("std", recipe.std)):
        if len(values) not in (1, count):
            raise InputError(
                f"{gives} has a {flag} of {len(values)} values for {counted(count, 'channel')}",
                hint=f"give --{flag} one value, or one for each channel",
            )
    is_fixed = all(target.size)
    if not (target.takes(recipe.size) if recipe.size else not is_fixed):
        size = spell_size(recipe.size) if recipe.size else "any size"
        raise InputError(
            f"{gives} makes images of {size}, but {takes} {spell_size(target.size)}",
            hint="check that these are the model's own settings, or give --resize and --crop",
        )
    is_bytes = all(0 <= x <= 255 for x in recipe.pixel_range) and max(recipe.pixel_range) > 1
    if target.dtype.kind != "f" and (recipe.normalises or not is_bytes):
        raise InputError(
            f"{gives} makes fractions or negative values, but {takes} {target.dtype}",
            hint="give --pixel-range 0,255, and leave out --mean and --std",
        )
