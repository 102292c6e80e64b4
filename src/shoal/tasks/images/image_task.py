"""The task for a folder or a column of images."""

import json
from collections.abc import Sequence
from typing import Any

from shoal.model.signature import NodeArg
from shoal.tables.media import IMAGES
from shoal.tasks import limits
from shoal.tasks.images.decoding import MOST_BYTES
from shoal.tasks.images.feeder import ImageFeeder
from shoal.tasks.images.options import ImageOptions
from shoal.tasks.images.preprocessing import choose_preprocessing
from shoal.tasks.limits import FeedLimits
from shoal.tasks.media.binding import MediaBinder
from shoal.tasks.media.linked_files import linked_media
from shoal.tasks.model_files import readable_config
from shoal.tasks.options import TaskOptions
from shoal.tasks.outputs import labels
from shoal.tasks.outputs.output_options import OutputOptions
from shoal.tasks.outputs.results import ResultColumn
from shoal.tasks.tables.options import ColumnOptions
from shoal.tasks.tables.task import refuse_levels
from shoal.tasks.task import Identity, Request, Task


class ImageTask(Task):
    feeder: ImageFeeder
    remedy = "replace or remove the image"
    # A feed may be one image, and a few rows are too little to choose arithmetic by.
    tolerance_samples = 8
    rows_at_once = 32

    def __init__(self, request: Request, name: str | None) -> None:
        options = request.options[ImageOptions]
        column, stamp = MediaBinder(request, IMAGES).bind(name, options.root, options.renamed)
        target, recipe = choose_preprocessing(request.model, request.engine, options, request.note)
        feeder = ImageFeeder(target, recipe, column, request.threads, stamp)
        super().__init__(request, feeder)
        refuse_levels(request)
        self.linked_files = linked_media(column, MOST_BYTES)
        is_open = not any(each in request.options for each in (TaskOptions, OutputOptions))
        outputs = self.engine.signature.outputs
        if is_open and not self._labels.count and is_classifier(request.model, outputs):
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


def is_classifier(model: Any, outputs: Sequence[NodeArg]) -> bool:
    """One that was exported without its head is none."""
    has_logits = any(arg.name == "logits" for arg in outputs)
    return has_logits and readable_config(model).has_head("ForImageClassification")
