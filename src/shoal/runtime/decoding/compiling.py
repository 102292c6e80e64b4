"""Gets a decoder's compiled step from the cache, or else makes it. A hit imports no onnx."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from shoal.backends.cpu.execution.program import Choices, Machine, Program
from shoal.backends.cpu.language import host
from shoal.backends.cpu.loading.weights import Weights
from shoal.backends.cpu.threads.pool import shared_pool
from shoal.base.cache import Cache, key_of
from shoal.base.memory import release_freed
from shoal.base.sizes import at_most
from shoal.errors import InputError
from shoal.ir import codec
from shoal.ir.graph import NoKernel, require
from shoal.ir.regions import CompiledRegion
from shoal.ir.steps import Map, Norm
from shoal.runtime.decoding.compiled import CompiledDecoder, CompiledStepper
from shoal.runtime.decoding.files import DecoderFiles
from shoal.runtime.decoding.roles import BRANCH, CacheTensor
from shoal.runtime.decoding.stepper import Piece
from shoal.runtime.loading.loaded import ConstantStore, LostConstant, with_new_constants
from shoal.runtime.model import Model

_LARGE_BYTES = 8 << 20
_PROBE_TOKENS = 12


def compile_decoder(
    files: DecoderFiles,
    tensors: Sequence[CacheTensor],
    encoder: Model | None,
    cache: Cache,
    threads: int,
) -> CompiledDecoder:
    """Raises `NoKernel` if its step cannot be one compiled region."""
    machine = Machine(host(), cache, shared_pool(threads, cache))
    key = key_of(list(files.digests.values()), "decoding")
    # Kernels compute in float32, and attention reads the cache where it lies.
    tensors = [replace(x, dtype="float32") if x.dtype == "float16" else x for x in tensors]

    def load(entry: dict[str, Any], constants: ConstantStore) -> CompiledDecoder:
        require("reason" not in entry, entry.get("reason", ""))
        regions = codec.decode(entry["regions"])
        embeddings = _embeddings(regions[0])
        weights = Weights(lambda name: constants.read(name, mapped=name in embeddings))
        step, *cross = (
            Program(region, Choices.default(region, machine.cpu), machine, weights)
            for region in regions
        )
        decoder = CompiledDecoder(tensors, step, cross[0] if cross else None, encoder)
        decoder.pieces = entry.get("pieces") or _pieces_for(decoder, files)
        return decoder

    def anew(constants: ConstantStore) -> CompiledDecoder:
        entry = _planned(files, tensors, constants)
        release_freed()
        if "reason" in entry:
            cache.put_json("plans", key, entry)
        decoder = load(entry, constants)
        cache.put_json("plans", key, entry | {"pieces": decoder.pieces})
        return decoder

    if entry := cache.get_json("plans", key):
        with suppress(LostConstant):
            return load(entry, ConstantStore(cache))
    return with_new_constants(cache, anew)


def _embeddings(region: CompiledRegion) -> set[str]:
    """The large constants in which tokens are looked up. Few of their rows may ever be read."""
    steps = (x for x in region.steps if isinstance(region.operations[x.operation], Map | Norm))
    buffers = (region.buffers[i] for step in steps for i in step.operands)
    return {x.name for x in buffers if x.kind == "constant" and at_most(_LARGE_BYTES, x.bytes)}


def _planned(
    files: DecoderFiles, tensors: Sequence[CacheTensor], constants: ConstantStore
) -> dict[str, Any]:
    from shoal.runtime.decoding.planning import plan_cross, plan_step

    plans = [plan_step, plan_cross] if any(each.is_cross for each in tensors) else [plan_step]
    try:
        return {"regions": [codec.encode(plan(files, tensors, constants.store)) for plan in plans]}
    except NoKernel as reason:
        return {"reason": str(reason)}


def _pieces_for(decoder: CompiledDecoder, files: DecoderFiles) -> str:
    """A graph for later steps may have been traced for one token, and then lacks a causal mask.

    In one that starts too, a prompt's tokens may be meant to see those that follow.
    """
    if files.encoder:
        return "singly"
    if files.step.short_length:
        return "whole"
    with suppress(InputError):
        if _reads_in_pieces(decoder):
            return "any"
    starts = not files.first and all(arg.name != BRANCH for arg in files.step.inputs)
    return "whole" if starts else "singly"


def _reads_in_pieces(decoder: CompiledDecoder) -> bool:
    """Whether the logits of a prompt are those of its two halves, one after the other."""
    stepper, half = CompiledStepper(decoder), _PROBE_TOKENS
    tokens = (
        np.random.default_rng(0).integers(min(decoder.vocabulary, 1000), size=2 * half).tolist()
    )
    state = stepper.open(2 * half, None)
    whole = stepper.step([Piece(state, 0, tokens, 2 * half)]).copy()
    halves = [stepper.step([Piece(state, i, tokens[i : i + half], half)]).copy() for i in (0, half)]
    return bool(np.allclose(np.concatenate(halves), whole, 0, 1e-5 * np.abs(whole).max()))
