"""Runs a model over a folder or a column of images.

Most requests are not for images, so all that it takes to decode them is imported late.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from shoal.base.cache import Cache
from shoal.base.options import Options, flag_of
from shoal.errors import DataError, InputError
from shoal.model.reading.declared import declared
from shoal.model.reading.source import ModelSource
from shoal.model.signature import NodeArg
from shoal.tables.media import IMAGES
from shoal.tables.names import match_names
from shoal.tables.readers.media_source import MediaSource
from shoal.tasks import Suggestion, limits
from shoal.tasks.images.image_input import could_be_image
from shoal.tasks.images.options import ImageOptions
from shoal.tasks.limits import FeedLimits
from shoal.tasks.media.binding import MediaBinder
from shoal.tasks.media.linked_files import linked_media
from shoal.tasks.model_files import beside, model_config
from shoal.tasks.options import TaskOptions
from shoal.tasks.outputs import labels
from shoal.tasks.outputs.output_options import OutputOptions
from shoal.tasks.outputs.results import ResultColumn
from shoal.tasks.tables.options import ColumnOptions
from shoal.tasks.tables.task import TableTask, refuse_levels
from shoal.tasks.task import Identity, Request, Task
from shoal.tasks.text.options import TextOptions

if TYPE_CHECKING:
    from shoal.tasks.images.feeder import ImageFeeder

MODEL_FILES = ("config.json", "preprocessor_config.json", "processor_config.json")


def takes_images(model: Any, options: Options, cache_dir: Path | None) -> bool:
    """Asked only of a folder that has both tables and images."""
    if ImageOptions in options or options[TextOptions].given:
        return not options[TextOptions].given
    inputs = declared(ModelSource(model), Cache(cache_dir)).denotations
    return list(map(len, inputs.values())) == [4]


def suggest(model: str, inputs: Sequence[NodeArg], outputs: Sequence[NodeArg]) -> Suggestion | None:
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or not could_be_image(inputs[0]):
        return None
    has_recipe = any(beside(model, name) for name in MODEL_FILES[1:])
    remark = (
        "" if has_recipe else "Unless the model says how to prepare an image, add flags that do."
    )
    if _is_classifier(model):
        return Suggestion(
            "images/ -o labels.parquet", remark or "The task is classify, from config.json."
        )
    return Suggestion("images/ -o outputs.parquet", remark)


def _is_classifier(model: Any) -> bool:
    """Only labels need a config.json, so one that cannot be read stops no job."""
    try:
        return model_config(model).has_head("ForImageClassification")
    except DataError:
        return False


def bind(request: Request) -> Task | None:
    for_text = request.options[TextOptions].given
    if ImageOptions in request.options or isinstance(request.source, MediaSource):
        column, bound = request.options[ImageOptions].image, _bound_column(request)
        if for_text or (request.options[ColumnOptions].bind and (column or not bound)):
            raise InputError(
                f"{flag_of([*for_text, 'bind'][0])} does not go with this job on images",
                hint="leave it out; --image COLUMN says where a table has its images",
            )
        return ImageTask(request, MediaBinder(request, IMAGES), column or bound)
    if request.source.is_blank:
        return None
    inputs = request.engine.signature.inputs
    return _images_or_tensors(request) if len(inputs) == 1 and could_be_image(inputs[0]) else None


def _images_or_tensors(request: Request) -> Task:
    """Images if the column that is bound to the input has them, or if nothing else fits."""
    binder, is_bound = MediaBinder(request, IMAGES), bool(request.options[ColumnOptions].bind)
    wanted = _bound_column(request) if is_bound else request.engine.signature.inputs[0].name
    hint = "name the column with --image"
    name = match_names([wanted], request.source.names, hint).get(wanted) if wanted else None
    if name and binder.holds_files(name):
        return ImageTask(request, binder, name)
    try:
        return TableTask(request)
    except InputError as error:
        if is_bound:
            raise
        if not binder.candidates():
            images = "; for a column of images or their paths, add --image COLUMN"
            raise type(error)(error.message, error.hint + images) from None
    return ImageTask(request, binder, None)


def _bound_column(request: Request) -> str | None:
    """What a lone --bind gives to the model's first input."""
    bind, prefix = (
        request.options[ColumnOptions].bind,
        f"{request.engine.signature.inputs[0].name}=",
    )
    return bind[0].removeprefix(prefix) if len(bind) == 1 and bind[0].startswith(prefix) else None


class ImageTask(Task):
    feeder: ImageFeeder
    remedy = "replace or remove the image"
    # A feed may be one image, and a few rows are too little to choose arithmetic by.
    tolerance_samples = 8
    rows_at_once = 32

    def __init__(self, request: Request, binder: MediaBinder, name: str | None) -> None:
        from shoal.tasks.images.decoding import MOST_BYTES
        from shoal.tasks.images.feeder import ImageFeeder
        from shoal.tasks.images.preprocessing import choose_preprocessing

        options = request.options[ImageOptions]
        column, stamp = binder.bind(name, options.root, options.renamed)
        target, recipe = choose_preprocessing(request.model, request.engine, options, request.note)
        feeder = ImageFeeder(target, recipe, column, request.threads, stamp)
        super().__init__(request, feeder)
        refuse_levels(request)
        self.linked_files = linked_media(column, MOST_BYTES)
        is_open = not any(each in request.options for each in (TaskOptions, OutputOptions))
        is_classifier = is_open and not self._labels.count and _is_classifier(request.model)
        # A classifier may have been exported without its head.
        if is_classifier and any(arg.name == "logits" for arg in self.engine.signature.outputs):
            self.name = "classify"
            request.note("task classify, from config.json")

    def results(self) -> list[ResultColumn]:
        results = super().results()
        if not self._labels.count and self.name == "raw":
            labels.offer_labels(self.request.model, results, self.request.note)
        return results

    def _feed_limits(self, results: Sequence[ResultColumn]) -> FeedLimits:
        # An image is work enough for ONNX Runtime too, so a larger feed would only take memory.
        return FeedLimits(limits.COMPILED_FEED_TOKENS)

    def _identity(self) -> Identity:
        feeder, recipe = self.feeder, self.feeder.recipe
        steps: list[object] = [recipe.channels, recipe.resize, recipe.resample, recipe.crop]
        steps += [recipe.linear, recipe.pixel_range, recipe.mean, recipe.std, feeder.layout]
        return {
            "column of images": feeder.reads[0].name,
            "preprocessing": json.dumps(steps),
            **({"image files": feeder.stamp()} if feeder.stamp else {}),
            "--bind": list(self.request.options[ColumnOptions].bind),
        }

    def _portable_options(self) -> ImageOptions:
        feeder = self.feeder
        return ImageOptions(
            feeder.column.field.name,
            layout=feeder.layout if "c" in feeder.layout else None,
            recipe=feeder.recipe,
            root=feeder.column.root,
            renamed=tuple(feeder.column.renamed.items()),
        )
