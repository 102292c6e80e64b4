"""Tiny random decoders in the forms that exporters write, and ways to drive them."""

import json
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import numpy_helper

from shoal.ir.steps import Linear
from shoal.loader import open_model
from shoal.runtime.decoding.decoder import Decoder
from shoal.runtime.decoding.files import require_decoder
from shoal.runtime.decoding.scheduler import Generation

WORDS, WIDTH, PLACES = 50, 32, 400
_HEAD = '<ir_version: 10, opset_import: ["": 18, "com.microsoft": 1]>'
_SHAPES = {
    **dict.fromkeys(("wq", "wk", "wv", "wo", "wck", "wcv"), (WIDTH, WIDTH)),
    **dict.fromkeys(("cos", "sin"), (PLACES, 8)),
    **dict.fromkeys(("wk1", "wv1"), (WIDTH, 16)),
    "words": (WORDS, WIDTH),
    "places": (PLACES, WIDTH),
    "head": (WIDTH, WORDS),
}
_NUMBERS = {"one": [1], "zero": [0], "two": [2], "end": [1 << 40], "window": [-6], "o": 1, "z": 0}
_NUMBERS |= {"split": [0, 0, 2, 16], "join": [0, 0, WIDTH], "between": [1, 2]}
_LOGITS = f"float[batch, new, {WORDS}] logits"


def _save(path, inputs, outputs, body):
    model = onnx.parser.parse_model(f"{_HEAD} tiny ({inputs}) => ({outputs}) {{ {body} }}")
    random = np.random.default_rng(0)
    arrays = {x: random.normal(0, 0.4, shape).astype("float32") for x, shape in _SHAPES.items()}
    arrays |= {name: np.array(value) for name, value in _NUMBERS.items()}
    arrays["hidden"] = np.float32(-1e30)
    words = set(body.replace("(", " ").replace(")", " ").replace(",", " ").split())
    used = (numpy_helper.from_array(x, name) for name, x in arrays.items() if name in words)
    model.graph.initializer.extend(used)
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)
    return path.parent


def _cache(prefix, heads, length, depth=16):
    return ", ".join(f'float[batch, {heads}, {length}, {depth}] "{prefix}.{x}"' for x in "kv")


def _table(rows, seed):
    numbers = ", ".join(map(str, np.random.default_rng(seed).normal(0, 0.4, rows * 8).round(2)))
    return f"Constant<value = float[{rows}, 8] {{{numbers}}}>()"


def _angles(short_length):
    def branch(rows):
        body = f"c{rows} = {_table(rows, rows)} s{rows} = {_table(rows, rows + 1)}"
        return f"g{rows} () => (float[{rows}, 8] c{rows}, float[{rows}, 8] s{rows}) {{ {body} }}"

    return f"""
        most = Constant<value = int64 {{{short_length}}}>()
        is_long = Greater(size, most)
        cosines, sines = If(is_long)
            <then_branch = {branch(PLACES)}, else_branch = {branch(short_length)}>"""


def grouped(folder, window=None, short_length=None, keeps_last=False):
    """As ORT GenAI's builder writes it, or onnx-community's copy if it `keeps_last` logits."""
    inputs = "int64[batch, new] input_ids, int64[batch, total] attention_mask, "
    inputs += _cache(
        "past_key_values.0", 1, "past_sliding_length" if window else "past", "kv_cache_dim"
    )
    sliding = f", local_window_size = {window}, sliding_window_cache = 1" * bool(window)
    inputs += ", int64 num_logits_to_keep" if keeps_last else ""
    same_angles = "cosines = Identity(cos) sines = Identity(sin)"
    last = "n = Neg(num_logits_to_keep) m = Unsqueeze(n, zero) kept = Slice(y, m, end, one)"
    body = f"""
        count = ReduceSum<keepdims = 0>(attention_mask, one)
        last = Sub(count, one)
        lengths = Cast<to = 6>(last)
        shape = Shape(attention_mask)
        size = Gather(shape, o)
        total = Cast<to = 6>(size)
        {_angles(short_length) if short_length else same_angles}
        x = Gather(words, input_ids)
        q = MatMul(x, wq)
        k = MatMul(x, wk1)
        v = MatMul(x, wv1)
        a, "present.0.k", "present.0.v" = com.microsoft.GroupQueryAttention
            <num_heads = 2, kv_num_heads = 1, do_rotary = 1 {sliding}>
            (q, k, v, "past_key_values.0.k", "past_key_values.0.v", lengths, total, cosines, sines)
        y = Add(x, a)
        {last if keeps_last else "kept = Identity(y)"}
        logits = MatMul(kept, head)"""
    outputs = (
        f"float[batch, kept, {WORDS}] logits, {_cache('present.0', 1, 'total', 'kv_cache_dim')}"
    )
    _save(folder / "model.onnx", inputs, outputs, body)
    settings = {"head_size": 16, "sliding_window": {"window_size": window}}
    (folder / "genai_config.json").write_text(json.dumps({"model": {"decoder": settings}}))
    return folder


def _heads(name, x, weights):
    return f"""
        flat_{weights} = MatMul({x}, {weights})
        split_{weights} = Reshape(flat_{weights}, split)
        {name} = Transpose<perm = [0, 2, 1, 3]>(split_{weights})"""


def _attention(name, k, v, is_causal=False):
    causal = f"""
        sizes = Shape(scores_{name})
        count = Gather(sizes, three)
        all = Range(z, count, o)
        own = Unsqueeze(position_ids, sides)
        later = Greater(all, own)
        seen_{name} = Where(later, hidden, scores_{name})"""
    return (
        """
        three = Constant<value_int = 3>()
        sides = Constant<value_ints = [1, 3]>()"""
        * is_causal
        + f"""
        keys_{name} = Transpose<perm = [0, 1, 3, 2]>({k})
        scores_{name} = MatMul(q, keys_{name})
        {causal if is_causal else f"seen_{name} = Identity(scores_{name})"}
        p_{name} = Softmax(seen_{name})
        sums_{name} = MatMul(p_{name}, {v})
        turned_{name} = Transpose<perm = [0, 2, 1, 3]>(sums_{name})
        {name} = Reshape(turned_{name}, join)"""
    )


def _self_attention(part, *, has_past=True, is_causal=True, keeps_all=True):
    body = """
        word = Gather(words, input_ids)
        place = Gather(places, position_ids)
        x = Add(word, place)"""
    body += _heads("q", "x", "wq")
    for x in "kv":
        body += _heads(f"new_{x}", "x", f"w{x}")
        past = f'"past_key_values.{part}.{x}", ' * has_past
        body += f"\n{x} = Concat<axis = 2>({past}new_{x})"
        kept = f"Identity({x})" if keeps_all else f"Slice({x}, window, end, two)"
        body += f'\n"present.{part}.{x}" = {kept}'
    return body + _attention("a", "k", "v", is_causal)


_TOKENS = "int64[batch, new] input_ids, int64[batch, new] position_ids"


def spelled_out(folder, **options):
    """As optimum exports a decoder."""
    body = _self_attention("0", **options) + "\ny = Add(x, a)\nlogits = MatMul(y, head)"
    inputs = f"{_TOKENS}, {_cache('past_key_values.0', 2, 'past')}"
    return _save(folder / "model.onnx", inputs, f"{_LOGITS}, {_cache('present.0', 2, 'all')}", body)


def with_encoder(folder):
    """In three files. The one with a past is traced for one token, and so has no mask."""
    encoded = f"float[batch, source, {WIDTH}]"
    body = "last_hidden_state = Gather(words, input_ids)"
    source = "int64[batch, source] input_ids"
    _save(folder / "encoder_model.onnx", source, f"{encoded} last_hidden_state", body)
    present = f"{_LOGITS}, {_cache('present.0.decoder', 2, 'all')}"

    def rest(prefix):
        cross = _attention("b", *(f'"{prefix}.0.encoder.{x}"' for x in "kv"))
        return cross + "\ny = Sum(x, a, b)\nlogits = MatMul(y, head)"

    body = _self_attention("0.decoder", has_past=False)
    for x in "kv":
        body += _heads(f'"present.0.encoder.{x}"', "encoder_hidden_states", f"wc{x}")
    inputs = f"{_TOKENS}, {encoded} encoder_hidden_states"
    outputs = f"{present}, {_cache('present.0.encoder', 2, 'source')}"
    _save(folder / "decoder_model.onnx", inputs, outputs, body + rest("present"))
    inputs = f"{_TOKENS}, {_cache('past_key_values.0.decoder', 2, 'past')}, "
    inputs += _cache("past_key_values.0.encoder", 2, "source")
    body = _self_attention("0.decoder", is_causal=False) + rest("past_key_values")
    return _save(folder / "decoder_with_past_model.onnx", inputs, present, body)


def in_halves(folder, *, keeps_edges):
    """As transformers.js publishes it."""
    from onnxruntime.transformers.float16 import convert_float_to_float16

    for path in folder.glob("*.onnx"):
        model = convert_float_to_float16(onnx.load(path), keep_io_types=keeps_edges)
        onnx.save(model, path)
    return folder


def compiled(model, **settings):
    return open_model(require_decoder(model, None), threads=2, **settings)


def products_are_shared(decoder):
    step = decoder._how.step
    region = step.program.region
    apart = (x for x, is_shared in zip(region.steps, step.is_shared, strict=True) if not is_shared)
    return not any(isinstance(region.operations[x.operation], Linear) for x in apart)


class _OnOrt:
    def __init__(self, graph):
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.signature, self._session = graph, onnxruntime.InferenceSession(graph.path, options)

    def run(self, feed, outputs=None):
        return self._session.run(outputs, feed)


def on_ort(model):
    """The plain way, which passes the cache in and out."""
    return Decoder(require_decoder(model, None), _OnOrt, None, None)


@dataclass
class Greedy:
    """Keeps the logits that it has seen."""

    seen: list = field(default_factory=list)

    def __call__(self, logits):
        self.seen.append(logits.copy())
        return int(logits.argmax())


def generate(scheduler, prompts, counts, feeds=None):
    feeds = feeds or [None] * len(prompts)
    rows = [
        Generation(*row, Greedy(), feed) for *row, feed in zip(prompts, counts, feeds, strict=True)
    ]
    waiting = rows[::-1]
    while waiting or len(scheduler):
        while waiting and scheduler.has_room:
            scheduler.add(waiting.pop())
        scheduler.step()
    return rows


def random_prompts(lengths, words=WORDS, seed=0):
    random = np.random.default_rng(seed)
    return [random.integers(3, words, length).tolist() for length in lengths]


def assert_same(rows, expected, tolerance=1e-4):
    for row, other in zip(rows, expected, strict=True):
        assert row.tokens == other.tokens
        for a, b in zip(row.choose.seen, other.choose.seen, strict=True):
            assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b)
