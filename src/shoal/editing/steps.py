"""Makes the edits one after another, and verifies each against the model before it."""

from collections import Counter
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from shoal.analysis.inference import analyse
from shoal.base.plurals import and_more, counted
from shoal.editing import denotations, dimensions, verification
from shoal.editing.batch.freeing import free_batch
from shoal.editing.batch.layouts import FixedBatch
from shoal.editing.dimensions import DeclaredAxis, Target, set_size, shown
from shoal.editing.opset import conversion
from shoal.editing.output import staged
from shoal.editing.running import Snapshot
from shoal.editing.zipmap import replace_zipmaps
from shoal.errors import InputError
from shoal.model.graph.nodes import fed_inputs
from shoal.model.graph.opsets import imports
from shoal.model.graph.value_types import dims_of
from shoal.model.reading import proto
from shoal.model.reading.source import ModelSource
from shoal.model.types import size_of

# Takes a label, such as "changed:", and a sentence.
Report = Callable[[str, str], None]

_MOST_LABELS_SHOWN = 12


@dataclass(frozen=True)
class Edits:
    """`dims` and `denotations` are spelled as on the command line."""

    dims: Sequence[str] = ()
    denotations: Sequence[str] = ()
    opset: int | None = None
    replace_zipmap: bool = False


def edit(location: str, path: Path, edits: Edits, report: Report) -> list[Path]:
    """Write the edited model to `path`, and return the files that make it up."""
    source = ModelSource(location)
    model = proto.load(source)
    changes = dimensions.parse(model, edits.dims)
    with staged(model, source, path) as stage:
        original = stage.save(model, "original")
        editor = _Editor(model, stage.folder, source.name, report)
        # Denotations tell which axis is the batch, yet may also be meant for a new name.
        later = editor.denote(edits.denotations, set(changes.values()))
        if edits.replace_zipmap:
            editor.replace_zipmap()
        # An older operator set may lack what the repairs are made of, and a newer one never does.
        goes_up = (edits.opset or 0) > imports(model).get("", 0)
        if edits.opset and goes_up:
            editor.convert(edits.opset)
        editor.resize(changes)
        if edits.opset is not None and not goes_up:
            editor.convert(edits.opset)
        editor.denote(later, set())
        del editor  # Its session holds the weights twice over.
        if verification.check_standard(original, stage.save(model, "edited")):
            report("verified:", "the result passes ONNX's checker")
    return [path, *filter(None, [stage.data])]


class _Editor:
    def __init__(self, model: onnx.ModelProto, folder: Path, name: str, report: Report) -> None:
        self._model, self._folder, self._report = model, folder, report
        self._latest = Snapshot(model, folder, name)

    def denote(self, requests: Sequence[str], new_names: set[int | str]) -> list[str]:
        """Returns the requests that must wait for one of the new names."""
        later = [x for x in requests if denotations.parse(x)[0] in new_names]
        done = {request: denotations.denote(self._model, request) for request in requests}
        for request, change in done.items():
            if change is None and request not in later:
                raise dimensions.not_found(self._model, denotations.parse(request)[0])
        if changes := list(filter(None, done.values())):
            before, after = self._advance()
            self._tell(changes, verification.same_results(before, after, before.samples))
            known = set(map(str, analyse(before.model).faults))
            for fault in map(str, analyse(after.model).faults):
                if fault not in known:
                    self._report("note:", f"`shoal check` will now report that {fault}")
        return later

    def replace_zipmap(self) -> None:
        labels = replace_zipmaps(self._model)
        before, after = self._advance()
        changes = [
            f"output {name!r} is now a tensor with a column for each of {_listed(columns)}; "
            f"the metadata {name + '.labels'!r} lists them"
            for name, columns in labels.items()
        ]
        self._tell(changes, verification.same_results(before, after, before.samples, labels))

    def convert(self, target: int) -> None:
        model = self._model
        old, old_ir = imports(model).get(""), model.ir_version
        rewritten, caveats = conversion.convert(model, target, self._folder)
        before, after = self._advance(may_outgrow_ort=target > (old or 0))
        changes = [f"operator set {old or 'none'} to {target}"]
        if rewritten:
            changes.append(f"rewrote {_tally(rewritten)}")
        if model.ir_version != old_ir:
            changes.append(f"IR version {old_ir} to {model.ir_version}, which that needs")
        self._tell(changes, verification.same_results(before, after, before.samples))
        for caveat in sorted(caveats):
            self._report("note:", caveat)

    def resize(self, requested: Mapping[Target, int | str]) -> None:
        """A fixed size of an input is freed first, even on its way to another fixed size."""
        model, changes = self._model, dict(requested)
        fixed = {axis: size for axis, size in _input_sizes(model).items() if isinstance(size, int)}
        freeing: dict[str, list[DeclaredAxis]] = {}
        for axis, size in fixed.items():
            if (new := changes.pop(axis, size)) != size:
                # Axes that are only given the same number have nothing else in common.
                name = new if isinstance(new, str) else _unused(model, f"from_{size}_to_{new}")
                freeing.setdefault(name, []).append(axis)
                changes |= {} if name == new else {name: new}
        others: dict[DeclaredAxis, str] = {}
        for name, axes in freeing.items():
            size = fixed[axes[0]]
            if not size or any(fixed[axis] != size for axis in axes):
                raise InputError(
                    f"cannot free {', '.join(f'{x} of size {fixed[x]}' for x in axes)} as {name!r}",
                    hint="only equal sizes can share a name, and an empty axis cannot be freed",
                )
            if any(_is_batch(model, axis, name) for axis in axes):
                self._free_batch([*axes, *_companions(model, axes, name, requested)], size, name)
            else:
                others |= dict.fromkeys(axes, name)
        if others:
            self._free(others, fixed)
        if changes:
            self._relabel(changes)

    def _free_batch(self, axes: Sequence[DeclaredAxis], size: int, name: str) -> None:
        batch = FixedBatch({axis.value: axis.index for axis in axes}, size, name)
        style = verification.working_style(self._latest, self._latest.samples)
        tolerance = self._latest.tolerance
        layouts, repaired = free_batch(self._model, batch, style, tolerance, self._folder)
        before, after = self._advance()
        changes = [f"freed the batch as {name!r}: it was {size} on {', '.join(map(str, axes))}"]
        if repaired:
            changes.append(f"repaired the constants of {_tally(repaired)}")
        self._tell(changes, verification.same_rows(before, after, batch, layouts, style))

    def _free(self, names: Mapping[DeclaredAxis, str], fixed: Mapping[DeclaredAxis, int]) -> None:
        for axis, name in names.items():
            set_size(axis.of(self._model), name)
        dimensions.restate(self._model)
        before, after = self._advance()
        sizes = {name: fixed[axis] for axis, name in names.items()}
        alike = [
            f"{other.value}:{other.index}"
            for other in fixed
            if other not in names and fixed[other] in sizes.values()
        ]
        hint = "the size is part of the model's weights or constants, so export the model again"
        hint += f", unless it is enough to free {' and '.join(alike[:4])} too" if alike else ""
        style = verification.working_style(before, before.samples)
        self._tell(
            [f"freed {axis} as {name!r}: it was {fixed[axis]}" for axis, name in names.items()],
            verification.same_results(before, after, before.samples),
            verification.runs_at_other_sizes(after, style, sizes, hint),
        )

    def _relabel(self, changes: Mapping[Target, int | str]) -> None:
        existing = dimensions.names_in(self._model) - set(changes)
        dimensions.relabel(self._model, changes)
        before, after = self._advance()
        told = [
            f"fixed {shown(old)} at {new}"
            if isinstance(new, int)
            else f"renamed {shown(old)} to {new!r}"
            + (", a name already in use" if new in existing else "")
            for old, new in changes.items()
        ]
        self._tell(told, verification.same_results(before, after, after.samples))

    def _advance(self, may_outgrow_ort: bool = False) -> tuple[Snapshot, Snapshot]:
        """The model as it was last verified, and as it is now."""
        before, self._latest = self._latest, Snapshot(self._model, self._folder, "the edited model")
        if refusal := verification.check_loads(before, self._latest, may_outgrow_ort):
            self._report(
                "note:", f"shoal runs the result, but this ONNX Runtime does not: {refusal[:200]}"
            )
        return before, self._latest

    def _tell(self, changes: Sequence[str], *checks: str) -> None:
        for change in changes:
            self._report("changed:", change)
        self._report("verified:", "; ".join(checks))


def _input_sizes(model: onnx.ModelProto) -> dict[DeclaredAxis, dimensions.Size]:
    return {
        DeclaredAxis(value.name, index): size_of(dim)
        for value in fed_inputs(model.graph)
        for index, dim in enumerate(dims_of(value.type))
    }


def _unused(model: onnx.ModelProto, name: str) -> str:
    return _unused(model, f"{name}_") if name in dimensions.names_in(model) else name


def _companions(
    model: onnx.ModelProto, axes: Sequence[DeclaredAxis], name: str, requested: Container[Target]
) -> list[DeclaredAxis]:
    """The axes of other inputs that hold the same batch, without having been asked for."""
    sizes, first = _input_sizes(model), axes[0]
    return [
        axis
        for axis, size in sizes.items()
        if size == name or (axis.index, size) == (first.index, sizes[first])
        if axis not in requested and all(axis.value != other.value for other in axes)
        if axis.of(model).denotation in ("", "DATA_BATCH")
    ]


def _is_batch(model: onnx.ModelProto, axis: DeclaredAxis, name: str) -> bool:
    if denotation := axis.of(model).denotation:
        return bool(denotation == "DATA_BATCH")
    return axis.index == 0 or "batch" in name.lower()


def _listed(labels: Sequence[int | str]) -> str:
    first = ", ".join(map(repr, labels[:_MOST_LABELS_SHOWN]))
    return first + and_more(len(labels), _MOST_LABELS_SHOWN)


def _tally(operators: Counter[str]) -> str:
    kinds = ", ".join(f"{count} {name}" for name, count in operators.most_common())
    return f"{counted(operators.total(), 'node')} ({kinds})"
