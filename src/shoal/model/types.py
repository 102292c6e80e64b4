"""Types as ONNX Runtime spells them, such as `seq(map(string,tensor(float)))`.

A type that is not known, or not valid, is spelled as the empty string.
"""

import onnx

_ELEMENTS = {number: name.lower() for name, number in onnx.TensorProto.DataType.items() if number}
_NUMBERS = {f"tensor({name})": number for number, name in _ELEMENTS.items()}
_INTEGERS = {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)}
_KEYS = {"string", *_INTEGERS}
# The tensors that NumPy computes with.
NUMERIC = {f"tensor({name})" for name in ("bool", "float16", "float", "double", *_INTEGERS)}


class InvalidType(Exception):
    """The argument says what the type has or lacks."""


def tensor_type(element: int) -> str:
    return f"tensor({_ELEMENTS[element]})" if element in _ELEMENTS else ""


def element_of(spelling: str) -> int:
    """The number of a tensor's element type, else 0."""
    return _NUMBERS.get(spelling, 0)


def inside(spelling: str, container: str) -> str:
    """What a `seq` or an `optional` holds."""
    return spelling[len(container) + 1 : -1] if spelling.startswith(f"{container}(") else ""


def around(spelling: str, container: str) -> str:
    return f"{container}({spelling})" if spelling else ""


def spell(kind: onnx.TypeProto) -> str:
    try:
        return spell_strictly(kind)
    except InvalidType:
        return ""


def spell_strictly(kind: onnx.TypeProto, missing: str = "no type") -> str:
    match kind.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({_element(kind.tensor_type.elem_type, 'a tensor', 'element')})"
        case "sparse_tensor_type":
            element = _element(kind.sparse_tensor_type.elem_type, "a sparse tensor", "element")
            return f"sparse_tensor({element})"
        case "sequence_type":
            missing = "a sequence with no element type"
            return f"seq({spell_strictly(kind.sequence_type.elem_type, missing)})"
        case "optional_type":
            missing = "an optional with no element type"
            return f"optional({spell_strictly(kind.optional_type.elem_type, missing)})"
        case "map_type":
            key = _element(kind.map_type.key_type, "a map", "key")
            if key not in _KEYS:
                raise InvalidType(
                    f"a map with {key} keys, but a map's key must be an integer type or a string"
                )
            value = spell_strictly(kind.map_type.value_type, "a map with no value type")
            return f"map({key},{value})"
        case "opaque_type":
            return f"opaque({kind.opaque_type.domain},{kind.opaque_type.name})"
    raise InvalidType(missing)


def declared_shape(kind: onnx.TypeProto) -> onnx.TensorShapeProto | None:
    """Of a tensor, or of the tensors in a sequence or an optional. None if the rank is open."""
    match kind.WhichOneof("value"):
        case "tensor_type" if kind.tensor_type.HasField("shape"):
            return kind.tensor_type.shape
        case "sparse_tensor_type" if kind.sparse_tensor_type.HasField("shape"):
            return kind.sparse_tensor_type.shape
        case "sequence_type":
            return declared_shape(kind.sequence_type.elem_type)
        case "optional_type":
            return declared_shape(kind.optional_type.elem_type)
    return None


def size_of(dim: onnx.TensorShapeProto.Dimension | onnx.SimpleShardedDimProto) -> int | str | None:
    """Old exporters spell an unknown size as -1 or as a question mark."""
    if dim.HasField("dim_value"):
        return dim.dim_value if dim.dim_value >= 0 else None
    return None if dim.dim_param in ("", "?") else str(dim.dim_param)


def _element(number: int, owner: str, role: str) -> str:
    if not number:
        raise InvalidType(f"{owner} with no {role} type")
    if number not in _ELEMENTS:
        raise InvalidType(f"{owner} with the {role} type {number}, which ONNX does not define")
    return _ELEMENTS[number]
