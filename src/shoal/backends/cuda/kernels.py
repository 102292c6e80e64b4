"""A CUDA kernel for each operation, in float32 and without scratch memory.

These run whatever cuDNN does not, and are the trusted result that its engines must agree with.
Every kernel is `step(buffers..., int *fault, sizes...)`, on a row of blocks of `THREADS`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from shoal.backends.cuda.expressions import (
    C_TYPES,
    Speller,
    can_spell,
    float_literal,
    run_time_sizes,
)
from shoal.base.sizes import Dim, floor_divide, product
from shoal.ir import steps
from shoal.ir.attributes import LONGEST_SUM, Span
from shoal.ir.parts import parts_of

THREADS = 256
_WARP = 32
_TILE = 64
_MOST_COLUMNS_A_LANE = 4


@dataclass(frozen=True)
class CudaKernel:
    """`sizes` are its last arguments."""

    source: str
    threads: Dim
    sizes: Sequence[Dim]


def has_kernel(op: steps.Operation) -> bool:
    """An operation, a type or an arithmetic that is not known here is left to the CPU."""
    if op.extremes or (isinstance(op, steps.Product) and op.arithmetic != "float32"):
        return False
    return type(op) in _KERNELS and all(map(can_spell, parts_of(op, steps.Term)))


def generate(op: steps.Operation, dtypes: Sequence[str]) -> CudaKernel:
    c = Speller(op, dtypes)
    body, threads = _KERNELS[type(op)](c, op)
    head = f'extern "C" __global__ void __launch_bounds__({THREADS}) step({c.parameters()})'
    return CudaKernel(f"{head} {{{body}\n}}\n", threads, run_time_sizes(op))


def _each(c: Speller, dims: Sequence[Dim], lanes: int = 1) -> tuple[str, list[str], Dim]:
    """Gives `lanes` threads to each index of `dims`: the code, the index, and all the threads."""
    declare, index = c.unravel("item", dims)
    code = f"""
    const i64 item = ((i64)blockIdx.x * {THREADS} + threadIdx.x) / {lanes};
    const int lane = threadIdx.x % {lanes};
    if (item >= {c.product(dims)}) return;
    {declare}"""
    return code, index, product(dims) * lanes


def _sum_type(terms: Dim) -> str:
    """A sum that may be long needs doubles."""
    return "float" if isinstance(terms, int) and terms <= LONGEST_SUM else "double"


def _map(c: Speller, op: steps.Map) -> tuple[str, Dim]:
    start, index, threads = _each(c, op.shape)
    return f"{start}\n    {c.store(index, c.value(op.formula, index))}", threads


def _total(c: Speller, op: steps.Reduce, first: Sequence[str]) -> str:
    """Long sums need doubles. An extreme may start from any element."""
    of_floats, start = (
        ("double", "0") if op.kind == "sum" else ("float", c.value(op.formula, first))
    )
    kind = of_floats if op.formula[-1].dtype == "float32" else "i64"
    return f"typedef {kind} T; T total = {start};"


def _scatter(c: Speller, op: steps.Scatter) -> tuple[str, Dim]:
    """Of plain updates that share a place any may win, as the specification allows.

    Those that are combined take turns: one thread has all that could meet.
    """
    in_turn = [op.combine != "none" and stride == 0 for stride in op.out.strides]
    apart, along = (
        [n if x == y else 1 for n, x in zip(op.shape, in_turn, strict=True)] for y in (False, True)
    )
    (start, outer, threads), (declare, inner) = _each(c, apart), c.unravel("turn", along, "j")
    index, moved = [f"{i} + {j}" for i, j in zip(outer, inner, strict=True)], " + shift"
    value = c.value(op.formula, index)
    if op.combine != "none":
        value = c.function(op.combine, op.formula[-1].dtype, [c.load(op.out, index, moved), value])
    body = f"""{start}
    for (i64 turn = 0; turn < {c.product(along)}; turn++) {{
        {declare}
        const i64 shift = {c.value(op.shift, index)};
        {c.store(index, value, moved)}
    }}"""
    return body, threads


def _reduce(c: Speller, op: steps.Reduce) -> tuple[str, Dim]:
    start, row, threads = _each(c, op.shape[:-1], _WARP)
    body = f"""{start}
    {_total(c, op, [*row, "0"])}
    for (i64 j = lane; j < {c.size(op.shape[-1])}; j += 32)
        total = {op.kind}_of<T>(total, {c.value(op.formula, [*row, "j"])});
    ACROSS({op.kind}_of, total);
    if (lane == 0) {c.store(row, "total")}"""
    return body, threads


def _reduce_columns(c: Speller, op: steps.ReduceColumns) -> tuple[str, Dim]:
    start, (*row, column), threads = _each(c, (*op.shape[:-2], op.shape[-1]))
    body = f"""{start}
    {_total(c, op, [*row, "0", column])}
    for (i64 j = 0; j < {c.size(op.shape[-2])}; j++)
        total = {op.kind}_of<T>(total, {c.value(op.formula, [*row, "j", column])});
    {c.store([*row, "0", column], "total")}"""
    return body, threads


def _cumulative_sum(c: Speller, op: steps.CumSum) -> tuple[str, Dim]:
    start, row, threads = _each(c, op.shape[:-1])
    dtype = op.formula[-1].dtype
    body = f"""{start}
    {_sum_type(op.shape[-1]) if dtype == "float32" else C_TYPES[dtype]} total = 0;
    for (i64 j = 0; j < {c.size(op.shape[-1])}; j++) {{
        total += {c.value(op.formula, [*row, "j"])};
        {c.store([*row, "j"], "total")}
    }}"""
    return body, threads


def _norm(c: Speller, op: steps.Norm) -> tuple[str, Dim]:
    """A warp to a row. The mean comes off before squaring, so an offset costs no accuracy."""
    start, row, threads = _each(c, op.shape[:-1], _WARP)
    width, index = c.size(op.shape[-1]), [*row, "j"]
    along = f"for (i64 j = lane; j < {width}; j += 32)"
    center = f"{along} mean += x(j);\n    ACROSS(sum_of, mean);\n    mean /= {width};"
    body = f"""{start}
    auto x = [&](i64 j) {{ return {c.value(op.formula, index)}; }};
    {_sum_type(op.shape[-1])} mean = 0, squares = 0;
    {center * op.center}
    {along} {{ const float d = x(j) - mean; squares = add_product(d, d, squares); }}
    ACROSS(sum_of, squares);
    const float scale = 1 / sqrtf(squares / {width} + {float_literal(op.epsilon)});
    {along} {c.store(index, c.value(op.epilogue, index, "(float)(x(j) - mean) * scale"))}"""
    return body, threads


def _normalised(value: str, zeros: str) -> str:
    """Peaks start at the lowest finite number, so a row all at −∞ has a `total` of 0."""
    is_empty = {"never": "false", "masked": "total == 0", "nan": "!(total > 0)"}[zeros]
    return f"({is_empty} ? 0.0f : (float){value} / (float)total)"


def _softmax(c: Speller, op: steps.Softmax) -> tuple[str, Dim]:
    start, row, threads = _each(c, op.shape[:-1], _WARP)
    along, index = f"for (i64 j = lane; j < {c.size(op.shape[-1])}; j += 32)", [*row, "j"]
    result = _normalised("expf(x(j) - peak)", op.zeros)
    body = f"""{start}
    auto x = [&](i64 j) {{ return {c.value(op.formula, index)}; }};
    float peak = LOWEST;
    {_sum_type(op.shape[-1])} total = 0;
    {along} peak = fmaxf(peak, x(j));
    ACROSS(fmaxf, peak);
    {along} total += expf(x(j) - peak);
    ACROSS(sum_of, total);
    {along} {c.store(index, c.value(op.epilogue, index, result))}"""
    return body, threads


def _attention(c: Speller, op: steps.Attention) -> tuple[str, Dim]:
    """A warp to a query and some columns of its output. No score is stored.

    for each 32 keys:
        each lane scores one key
        rescale what has been summed so far to the new peak
        each lane adds the 32 weighted values of its own columns
    """
    wanted = -(-op.width // _WARP) if isinstance(op.width, int) else _MOST_COLUMNS_A_LANE
    each = min(wanted, _MOST_COLUMNS_A_LANE)
    keys, width, span = c.size(op.shape[-1]), c.size(op.width), each * _WARP
    declare, (*head, query) = c.unravel("row", op.shape[:-1])
    columns = f"for (int e = 0; e < {each}; e++) if (const i64 x = first + e * 32; x < {width})"
    body = f"""
    const i64 item = ((i64)blockIdx.x * {THREADS} + threadIdx.x) / 32;
    const i64 pieces = ({width} + {span - 1}) / {span}, row = item / pieces;
    if (row >= {c.product(op.shape[:-1])}) return;
    const int lane = threadIdx.x % 32;
    const i64 first = item % pieces * {span} + lane;
    {declare}
    float peak = LOWEST;
    {_sum_type(op.shape[-1])} total = 0, sums[{each}] = {{}};
    for (i64 start = 0; start < {keys}; start += 32) {{
        float score = -INF;
        if (const i64 j = start + lane; j < {keys}) {{
            {_sum_type(op.depth)} dot = 0;
            for (i64 d = 0; d < {c.size(op.depth)}; d++)
                dot = add_product({c.load(op.q, [*head, query, "d"])},
                                  {c.load(op.k, [*head, "d", "j"])}, dot);
            score = {c.value(op.scores, [*head, query, "j"], "(float)dot")};
        }}
        float highest = fmaxf(peak, score);
        ACROSS(fmaxf, highest);
        const float weight = expf(score - highest), shrink = expf(peak - highest);
        peak = highest;
        total = total * shrink + weight;
        float part[{each}] = {{}};
        for (int j = 0; j < 32 && start + j < {keys}; j++) {{
            const float p = __shfl_sync(ALL_LANES, weight, j);
            {columns}
                part[e] = fmaf(p, {c.load(op.v, [*head, "start + j", "x"])}, part[e]);
        }}
        for (int e = 0; e < {each}; e++) sums[e] = sums[e] * shrink + part[e];
    }}
    ACROSS(sum_of, total);
    {columns}
        {c.store([*head, query, "x"], _normalised("sums[e]", op.zeros))}"""
    return body, product(op.shape[:-1]) * floor_divide(op.width + span - 1, span) * _WARP


def _tap(c: Speller, spans: Sequence[Span], pixel: Sequence[str]) -> tuple[str, str]:
    """A statement that places `tap` of a pixel's window at (y, x), and whether that is inside."""
    down, across = spans
    y, x = (
        f"{i} * {span.stride} + {tap} * {span.dilation} - {c.size(span.pad)}"
        for span, i, tap in zip(
            spans, pixel, (f"tap / {across.taps}", f"tap % {across.taps}"), strict=True
        )
    )
    inside = f"y >= 0 && y < {c.size(down.size)} && x >= 0 && x < {c.size(across.size)}"
    return f"const i64 y = {y}, x = {x};", inside


def _sliding(c: Speller, op: steps.Sliding) -> tuple[str, Dim]:
    start, index, threads = _each(c, op.shape)
    image, *pixel, channel = index
    (place, inside), taps = _tap(c, op.spans, pixel), op.spans[0].taps * op.spans[1].taps
    source = f"(({channel}) / {op.group} * {op.group} + member)"
    value = c.load(op.a, [image, "y", "x", source])
    update = f"{op.kind}_of<T>(total, {value})"
    if op.weights:
        row = f"(tap * {op.group} + member)"
        weight = c.load(op.weights, [], f" + {row} * {c.size(op.shape[-1])} + {channel}")
        update = f"add_product({value}, {weight}, total)"
    body = f"""{start}
    typedef {_sum_type(taps * op.group)} T;
    T total = {"-INF" if op.kind == "max" else 0};
    for (int tap = 0; tap < {taps}; tap++) {{
        {place}
        for (int member = 0; member < {op.group}; member++)
            if ({inside}) total = {update};
    }}
    {c.store(index, c.value(op.epilogue, index, "(float)total"))}"""
    return body, threads


def _tiled(
    c: Speller, sizes: tuple[Sequence[Dim], Sequence[Dim], Dim, Dim], a: str, b: str, finish: str
) -> tuple[str, Dim]:
    """For each `batch`: finish(m, n, Σ a(m, k)·b(k, n)). `sizes` are batches, rows, columns, depth.

    A block computes a tile of 64 × 64 from slices of 16 along the depth, which it first copies
    into shared memory. A thread keeps 4 × 4 sums, and moves long ones into doubles as it goes.
    """
    batches, rows, columns, depth = sizes
    body = f"""
    const i64 M = {c.product(rows)}, N = {c.size(columns)}, K = {c.size(depth)};
    const i64 down = (M + 63) / 64, across = (N + 63) / 64, batch = blockIdx.x / (down * across);
    const i64 top = blockIdx.x / across % down * 64, left = blockIdx.x % across * 64;
    const int u = threadIdx.x / 16, v = threadIdx.x % 16;
    auto a = [&](i64 m, i64 k) -> float {{ {a} }};
    auto b = [&](i64 k, i64 n) -> float {{ {b} }};
    __shared__ float as[16][65], bs[16][65];
    float sums[4][4] = {{}};
    {_sum_type(depth)} totals[4][4] = {{}};
    for (i64 start = 0; start < K; start += 16) {{
        #pragma unroll
        for (int i = 0; i < 64; i += 16) {{
            const i64 m = top + u + i, n = left + u + i, k = start + v;
            as[v][u + i] = m < M && k < K ? a(m, k) : 0.0f;
            bs[v][u + i] = n < N && k < K ? b(k, n) : 0.0f;
        }}
        __syncthreads();
        #pragma unroll
        for (int k = 0; k < 16; k++)
            for (int i = 0; i < 4; i++)
                for (int j = 0; j < 4; j++)
                    sums[i][j] = fmaf(as[k][u + i * 16], bs[k][v + j * 16], sums[i][j]);
        __syncthreads();
        if (K > {LONGEST_SUM} && start % 1024 == 0) {{
            #pragma unroll
            for (int cell = 0; cell < 16; cell++) {{
                totals[cell / 4][cell % 4] += sums[cell / 4][cell % 4];
                sums[cell / 4][cell % 4] = 0;
            }}
        }}
    }}
    #pragma unroll
    for (int cell = 0; cell < 16; cell++) {{
        const i64 m = top + u + cell / 4 * 16, n = left + v + cell % 4 * 16;
        const float sum = totals[cell / 4][cell % 4] + sums[cell / 4][cell % 4];
        if (m < M && n < N) {{ {finish} }}
    }}"""
    tiles = (floor_divide(dim + _TILE - 1, _TILE) for dim in (product(rows), columns))
    return body, product([*batches, *tiles]) * THREADS


def _product(c: Speller, op: steps.Product) -> tuple[str, Dim]:
    """The batches are the groups. The weights are features × depth, as cuDNN has them."""
    declare, row = c.unravel("m", op.shape[:-1])
    if isinstance(op, steps.Conv):
        place, inside = _tap(c, op.spans, row[1:])
        element = c.load(op.a, [row[0], "y", "x", f"batch * {op.channels} + k % {op.channels}"])
        a = f"{declare} const i64 tap = k / {op.channels}; {place} return {inside} ? {element} : 0;"
    else:
        a = f"return {c.load(op.a, [], f' + m * {c.size(op.a.strides[-2])} + k')};"
    b = f"return {c.load(op.weights, [], ' + (batch * N + n) * K + k')};"
    index = [*row, "batch * N + n"]
    finish = f"{declare} {c.store(index, c.value(op.epilogue, index, 'sum'))}"
    return _tiled(c, ([op.groups], op.shape[:-1], op.columns, op.depth), a, b, finish)


def _matmul(c: Speller, op: steps.MatMul) -> tuple[str, Dim]:
    declare, batch = c.unravel("batch", op.shape[:-2])
    a = f"{declare} return {c.load(op.a, [*batch, 'm', 'k'])};"
    b = f"{declare} return {c.load(op.b, [*batch, 'k', 'n'])};"
    index = [*batch, "m", "n"]
    finish = f"{declare} {c.store(index, c.value(op.epilogue, index, 'sum'))}"
    return _tiled(c, (op.shape[:-2], op.shape[-2:-1], op.shape[-1], op.depth), a, b, finish)


_KERNELS: dict[type[steps.Operation], Callable[[Speller, Any], tuple[str, Dim]]] = {
    steps.Map: _map,
    steps.Scatter: _scatter,
    steps.Reduce: _reduce,
    steps.ReduceColumns: _reduce_columns,
    steps.CumSum: _cumulative_sum,
    steps.Norm: _norm,
    steps.Softmax: _softmax,
    steps.Attention: _attention,
    steps.Sliding: _sliding,
    steps.Linear: _product,
    steps.Conv: _product,
    steps.MatMul: _matmul,
}
