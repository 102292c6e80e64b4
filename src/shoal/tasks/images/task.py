"""Takes on the requests to run a model over a folder or a column of images.

Most requests are not for images, so all that it takes to decode them is imported late.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shoal.base.cache import Cache
from shoal.base.options import Options, flag_of
from shoal.errors import InputError
from shoal.model.reading.declared import declared
from shoal.model.reading.source import ModelSource
from shoal.model.signature import NodeArg
from shoal.tables.media import IMAGES
from shoal.tables.names import match_names
from shoal.tables.readers.media_source import MediaSource
from shoal.tasks import Suggestion
from shoal.tasks.images.image_input import could_be_image
from shoal.tasks.images.options import ImageOptions
from shoal.tasks.tables.options import ColumnOptions
from shoal.tasks.tables.task import TableTask
from shoal.tasks.task import Request, Task
from shoal.tasks.text.options import TextOptions


def takes_images(model: Any, options: Options, cache_dir: Path | None) -> bool:
    """Asked only of a folder that has both tables and images."""
    if ImageOptions in options or options[TextOptions].given:
        return not options[TextOptions].given
    inputs = declared(ModelSource(model), Cache(cache_dir)).denotations
    return list(map(len, inputs.values())) == [4]


def suggest(model: str, inputs: Sequence[NodeArg], outputs: Sequence[NodeArg]) -> Suggestion | None:
    if len(inputs) != 1 or len(inputs[0].shape) != 4 or not could_be_image(inputs[0]):
        return None
    from shoal.tasks.images.image_task import is_classifier
    from shoal.tasks.images.preprocessing import processor_file

    has_recipe = processor_file(model)
    remark = (
        "" if has_recipe else "Unless the model says how to prepare an image, add flags that do."
    )
    if is_classifier(model, outputs):
        return Suggestion(
            "images/ -o labels.parquet", remark or "The task is classify, from config.json."
        )
    return Suggestion("images/ -o outputs.parquet", remark)


def bind(request: Request) -> Task | None:
    for_text = request.options[TextOptions].given
    if ImageOptions in request.options or isinstance(request.source, MediaSource):
        column, bound = request.options[ImageOptions].image, _bound_column(request)
        if for_text or (request.options[ColumnOptions].bind and (column or not bound)):
            raise InputError(
                f"{flag_of([*for_text, 'bind'][0])} does not go with this job on images",
                hint="leave it out; --image COLUMN says where a table has its images",
            )
        return _image_task(request, column or bound)
    if request.source.is_blank:
        return None
    inputs = request.engine.signature.inputs
    return _images_or_tensors(request) if len(inputs) == 1 and could_be_image(inputs[0]) else None


def _images_or_tensors(request: Request) -> Task:
    """Images if the column that is bound to the input has them, or if nothing else fits."""
    from shoal.tasks.media.binding import MediaBinder

    binder, is_bound = MediaBinder(request, IMAGES), bool(request.options[ColumnOptions].bind)
    wanted = _bound_column(request) if is_bound else request.engine.signature.inputs[0].name
    hint = "name the column with --image"
    name = match_names([wanted], request.source.names, hint).get(wanted) if wanted else None
    if name and binder.holds_files(name):
        return _image_task(request, name)
    try:
        return TableTask(request)
    except InputError as error:
        if is_bound:
            raise
        if not binder.candidates():
            images = "; for a column of images or their paths, add --image COLUMN"
            raise type(error)(error.message, error.hint + images) from None
    return _image_task(request, None)


def _image_task(request: Request, column: str | None) -> Task:
    from shoal.tasks.images.image_task import ImageTask

    return ImageTask(request, column)


def _bound_column(request: Request) -> str | None:
    """What a lone --bind gives to the model's first input."""
    bind, prefix = (
        request.options[ColumnOptions].bind,
        f"{request.engine.signature.inputs[0].name}=",
    )
    return bind[0].removeprefix(prefix) if len(bind) == 1 and bind[0].startswith(prefix) else None
