"""Seeded damage to a model: to its bytes, or to one of its fields so that it still parses."""

import onnx
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

NUMBERS = (0, 1, -1, 2, 3, -2, 5, 7, 9, 13, 18, 255, 2**31 - 1, -(2**31), 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 1e30, float("inf"), float("nan"))
OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas()})


def damaged_bytes(content, random):
    content = bytearray(content)
    for _ in range(random.randint(1, 3)):
        start = random.randrange(len(content) + 1)
        end = start + random.choice((1, 1, 1, 1, 2, 8))
        length = end - start if random.random() < 0.85 else random.randrange(4)
        content[start:end] = random.randbytes(length)
    return bytes(
        content[: random.randrange(len(content) + 1)] if random.random() < 0.05 else content
    )


def damaged_fields(model, random):
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    for _ in range(random.randint(1, 3)):
        fields = list(_fields(copy))
        words = [value for *_, value in fields if isinstance(value, str)]
        _damage(*random.choice(fields), ["", *words], random)
    return copy.SerializeToString()


def _fields(message):
    for field, value in message.ListFields():
        yield message, field, value
        if field.type == FieldDescriptor.TYPE_MESSAGE:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _fields(inner)


def _damage(message, field, value, words, random):
    def another(old):
        if field.name == "op_type":
            return random.choice(OPERATORS)
        if field.type == FieldDescriptor.TYPE_ENUM:
            return random.choice(field.enum_type.values).number
        if field.name == "raw_data" and len(old) >= 8:
            start = random.randrange(len(old) // 8) * 8
            number = random.choice(NUMBERS).to_bytes(8, "little", signed=True)
            return old[:start] + number + old[start + 8 :]
        if isinstance(old, int):
            return random.choice(NUMBERS if field.type == field.TYPE_INT64 else range(30))
        if isinstance(old, bytes):
            return random.choice((b"", b"\xff", old[1:], old * 2))
        return random.choice(words if isinstance(old, str) else FLOATS)

    if isinstance(value, Message) or random.random() < 0.1:
        message.ClearField(field.name)
    elif isinstance(value, str | bytes | int | float):
        setattr(message, field.name, another(value))
    else:
        i, kind = random.randrange(len(value)), random.random()
        if kind < 0.2:
            value.append(value[i])
        elif kind < 0.4 or isinstance(value[i], Message):
            del value[i]
        else:
            value[i] = another(value[i])
