"""Which version of each operator set a model uses, by the specification."""

from collections.abc import Iterator

import onnx

from shoal.model.proto import all_nodes

_Importer = onnx.ModelProto | onnx.FunctionProto


def domain_of(spelling: str) -> str:
    """The default domain has two spellings, and this is the one that every tool accepts."""
    return "" if spelling == "ai.onnx" else spelling


def imports(model: _Importer) -> dict[str, int]:
    """The version of each domain. Of duplicates, the highest counts."""
    versions: dict[str, int] = {}
    for entry in model.opset_import:
        domain = domain_of(entry.domain)
        versions[domain] = max(entry.version, versions.get(domain, entry.version))
    if isinstance(model, onnx.ModelProto) and model.ir_version < 3:
        versions.setdefault("", 1)
    return versions


def normalise(model: onnx.ModelProto) -> bool:
    """Import each domain once, under one spelling, and the default domain if nothing uses it.

    Returns whether ONNX Runtime could have read the original differently, or refused it.
    """
    differs = False
    for importer in (model, *model.functions):
        versions = imports(importer)
        last = {domain_of(entry.domain): entry.version for entry in importer.opset_import}
        differs |= last != versions
        if [(entry.domain, entry.version) for entry in importer.opset_import] != [
            *versions.items()
        ]:
            del importer.opset_import[:]
            importer.opset_import.extend(_entries(versions))
    nodes = list(all_nodes(model))
    for named in (*nodes, *model.functions):
        if named.domain == "ai.onnx":
            named.domain = ""
    if "" not in imports(model):
        # A function's version is the only one that has been stated, so it is the one to keep.
        stated = [imports(function).get("", 0) for function in model.functions]
        if any(stated) or all(node.domain for node in nodes):
            differs |= any(stated) or not model.opset_import
            model.opset_import.add(domain="", version=max(stated, default=0) or 13)
    return differs


def _entries(versions: dict[str, int]) -> Iterator[onnx.OperatorSetIdProto]:
    return (onnx.OperatorSetIdProto(domain=d, version=v) for d, v in versions.items())
