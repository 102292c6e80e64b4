"""Sums of products of the narrow numbers that share a 32-bit word, and of pairs of floats.

Each function takes vectors of words, and adds each lane's products to that lane of `sums`. Where
the CPU has no instruction for that at the vectors' width, plain arithmetic gives the same result.
"""

from collections.abc import Iterable, Sequence

from shoal.backends.cpu.language.compiler import Cpu
from shoal.backends.cpu.language.values import Pointer, Value

# By lanes: the feature, and the multiply-adds of 16-bit and of 8-bit pairs.
_PAIRS = {
    4: ("ssse3", "sse2.pmadd.wd", "ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "avx2.pmadd.wd", "avx2.pmadd.ub.sw"),
    16: ("avx512bw", "avx512.pmaddw.d.512", "avx512.pmaddubs.w.512"),
}
# Sums of this many words of 4-bit numbers times signed bytes fit 16 bits.
MOST_NIBBLE_WORDS = 8


def has_vnni(cpu: Cpu) -> bool:
    return cpu.has("avx512vnni") or (cpu.has("avxvnni") and cpu.lanes <= 8)


def has_pairs(cpu: Cpu) -> bool:
    """Whether `dot_pair` exists at the vectors' width."""
    return cpu.has({8: "fma", 16: "avx512f"}.get(cpu.lanes, "none"))


def largest_byte(cpu: Cpu) -> int:
    """The largest magnitude that `dot_int8` takes on its signed side without saturating."""
    return 128 if has_vnni(cpu) or not cpu.has(_PAIRS[cpu.lanes][0]) else 64


def dot_int16(a: Value, b: Value, sums: Value) -> Value:
    k, (feature, pairs, _) = sums.k, _PAIRS[sums.lanes]
    operands = [a.reinterpret("int16"), b.reinterpret("int16")]
    if has_vnni(k.cpu):
        return _x86(f"avx512.vpdpwssd.{32 * sums.lanes}", [sums, *operands], sums)
    if k.cpu.has(feature):
        return _in_turn(sums + _x86(pairs, operands, sums))
    return sums + (a << 16 >> 16) * (b << 16 >> 16) + (a >> 16) * (b >> 16)


def dot_int8(unsigned: Value, signed: Value, sums: Value) -> Value:
    k, feature = sums.k, _PAIRS[sums.lanes][0]
    operands = [unsigned.reinterpret("uint8"), signed.reinterpret("int8")]
    if has_vnni(k.cpu):
        return _x86(f"avx512.vpdpbusd.{32 * sums.lanes}", [sums, *operands], sums)
    if k.cpu.has(feature):
        return dot_short_sums([unsigned], [signed], sums)
    if k.cpu.has("i8mm"):
        return _arm("usdot", sums, *operands)
    if k.cpu.has("dotprod"):
        # u·s = (u − 128)·s − (−128)·s, and all the rows of a tile share the last product.
        least = k.constant(-128, "uint8").vector(4 * sums.lanes)
        excess = _arm("sdot", k.constant(0, "int32").vector(), least, operands[1])
        return _arm("sdot", sums, operands[0] ^ least, operands[1]) - excess
    for shift in range(0, 32, 8):
        sums += (unsigned >> shift & 255) * (signed << 24 - shift >> 24)
    return sums


def dot_short_sums(unsigned: Sequence[Value], signed: Sequence[Value], sums: Value) -> Value:
    """`dot_int8` of several words on x86. The sums of each half must fit 16 bits."""
    k, (_, pairs, bytes_) = sums.k, _PAIRS[sums.lanes]
    ones = k.constant(1, "int16").vector(2 * sums.lanes)
    first, *rest = (
        _x86(bytes_, [a.reinterpret("uint8"), b.reinterpret("int8")], ones)
        for a, b in zip(unsigned, signed, strict=True)
    )
    return _in_turn(sums + _x86(pairs, [sum(rest, first), ones], sums))


def dot_nibbles(unsigned: Iterable[Sequence[Value]], rows: Sequence[Pointer]) -> list[list[Value]]:
    """By row of words of signed bytes, and by vector: the sums of products with bytes below 16.

    `unsigned` gives the vectors for each of a row's words.
    """
    k = rows[0].k
    feature, pairs, bytes_ = _PAIRS[k.lanes]
    in_halves = k.cpu.has(feature) and not has_vnni(k.cpu)
    zero = k.constant(0, "int32").vector()
    start = zero.reinterpret("int16") if in_halves else zero
    sums: list[dict[int, Value]] = [{} for _ in rows]
    for p, vectors in enumerate(unsigned):
        for row, own in zip(rows, sums, strict=True):
            word = row[p].vector()
            for j, levels in enumerate(vectors):
                if in_halves:
                    operands = [levels.reinterpret("uint8"), word.reinterpret("int8")]
                    own[j] = _in_turn(own.get(j, start) + _x86(bytes_, operands, start))
                else:
                    own[j] = dot_int8(levels, word, own.get(j, start))
    ones = k.constant(1, "int16").vector(2 * k.lanes)
    return [[_x86(pairs, [x, ones], zero) if in_halves else x for x in y.values()] for y in sums]


def dot_bfloat16(a: Value, b: Value, sums: Value) -> Value:
    k = sums.k
    if k.cpu.has("avx512bf16"):
        operands = [sums, a.reinterpret("bfloat16"), b.reinterpret("bfloat16")]
        return _x86(f"avx512bf16.dpbf16ps.{32 * sums.lanes}", operands, sums)
    for x, y in ((a & -65536, b & -65536), (a << 16, b << 16)):
        sums = k.fma(x.reinterpret("float32"), y.reinterpret("float32"), sums)
    return sums


def dot_pair(
    a: Sequence[Value], b: Sequence[Value], c: Sequence[Value], sums: Sequence[Value], sign: int
) -> tuple[Value, Value]:
    """On x86, adds a₀b₀ + a₁b₁ to the first sum, and ±(a₀ ± c₁)(a₁ ± c₀) to the second.

    It is assembly because LLVM reorders the plain form until the registers overflow.
    """
    k, kind, combine = a[0].k, a[0].type, "vaddps" if sign > 0 else "vsubps"
    code = (
        f"vfmadd231ps $8, $2, $0; vfmadd231ps $9, $3, $0; {combine} $11, $2, $2; "
        f"{combine} $10, $3, $3; vf{'' if sign > 0 else 'n'}madd231ps $2, $3, $1"
    )
    results, operands = f"{{{', '.join([kind] * 4)}}}", ", ".join(map(str, [*sums, *a, *b, *c]))
    places = "=&v,=&v,=&v,=&v,0,1,2,3,v,v,v,v"
    both = k.emit(f'call {results} asm sideeffect "{code}", "{places}"({operands})', "float32").name
    first, second = (
        k.emit(f"extractvalue {results} {both}, {i}", "float32", k.lanes) for i in (0, 1)
    )
    return first, second


def _x86(name: str, operands: list[Value], like: Value) -> Value:
    return like.k.call(f"llvm.x86.{name}", operands, like.dtype, like.lanes, is_pure=True)


def _arm(name: str, sums: Value, a: Value, b: Value) -> Value:
    return sums.k.call(
        f"llvm.aarch64.neon.{name}.v4i32.v16i8", [sums, a, b], "int32", 4, is_pure=True
    )


def _in_turn(x: Value) -> Value:
    """Keeps LLVM from regrouping integer sums into trees, which need more registers than exist."""
    return x.k.emit(f'call {x.type} asm sideeffect "", "=v,0"({x}) memory(none)', x.dtype, x.lanes)
