"""A compiled step gives each sequence what its graph gives it alone."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import onnx
import pytest
from runtime.decoding import tiny
from runtime.decoding.tiny import assert_same, compiled, generate, on_ort, random_prompts

from shoal.errors import InputError, ModelError, UnsupportedError
from shoal.runtime.decoding.files import find_decoder, require_decoder
from shoal.runtime.decoding.scheduler import Generation
from shoal.runtime.decoding.stepper import Piece

LENGTHS, COUNTS = [1, 2, 30, 9, 300, 8, 17], [12, 1, 5, 40, 6, 9, 3]


@pytest.fixture(scope="module")
def grouped(tmp_path_factory):
    return tiny.grouped(tmp_path_factory.mktemp("grouped"))


@pytest.mark.parametrize(
    ("make", "how"),
    [
        (tiny.grouped, "any"),
        (partial(tiny.grouped, window=5), "any"),
        (partial(tiny.grouped, keeps_last=True), "any"),
        (tiny.spelled_out, "any"),
        (partial(tiny.spelled_out, is_causal=False), "whole"),
        (partial(tiny.spelled_out, is_causal=False, keeps_all=False), None),
        (tiny.with_encoder, "singly"),
    ],
)
def test_sequences_get_what_they_get_alone(tmp_path, make, how):
    decoder, prompts, feeds = compiled(make(tmp_path)), random_prompts(LENGTHS), None
    prompts += [prompts[2] + [5], prompts[4][:100], prompts[4]]
    counts = [*COUNTS, 4, 4, 4]
    if decoder.files.encoder:
        feeds = [{"input_ids": np.array([x])} for x in random_prompts(counts, seed=1)]
    rows = generate(decoder.scheduler(), prompts, counts, feeds)
    assert [len(row.tokens) for row in rows] == counts
    assert_same(rows, generate(on_ort(tmp_path).scheduler(), prompts, counts, feeds))
    if how:
        assert f"pieces: {how}" in decoder.explain() and not decoder.report.notes
    else:
        assert "its cache does not just grow" in decoder.report.notes[0]


@pytest.mark.parametrize("load", [compiled, on_ort])
def test_a_sequence_that_outgrows_its_angles_is_read_again(tmp_path, load):
    decoder = load(tiny.grouped(tmp_path, short_length=12))
    assert bool(decoder.report.notes) == (load is on_ort)
    alone = on_ort(tmp_path).stepper()
    for row in generate(decoder.scheduler(), random_prompts([3, 10, 12, 13, 300]), [6] * 5):
        for i, logits in enumerate(row.choose.seen):
            [expected] = alone.step([Piece(alone.open(0, None), 0, row.prompt + row.tokens[:i], 1)])
            np.testing.assert_allclose(logits, expected, atol=1e-3)


@pytest.mark.parametrize("keeps_edges", [False, True])
@pytest.mark.parametrize("make", [tiny.grouped, tiny.spelled_out, tiny.with_encoder])
def test_a_model_in_float16_shares_its_steps_and_copies_no_cache(tmp_path, make, keeps_edges):
    exact, prompts, feeds = compiled(make(tmp_path / "exact")), random_prompts([1, 4, 12]), None
    decoder = compiled(tiny.in_halves(make(tmp_path / "halves"), keeps_edges=keeps_edges))
    if decoder.files.encoder:
        feeds = [{"input_ids": np.array([x])} for x in prompts]
    rows, expected = (generate(x.scheduler(), prompts, [3] * 3, feeds) for x in (decoder, exact))
    assert_same(rows, expected, tolerance=0.05)
    assert tiny.products_are_shared(decoder)
    assert decoder._how.step.program.region.slots == exact._how.step.program.region.slots


def test_dynamic_quantisation_takes_each_tokens_own_range(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    path = tiny.spelled_out(tmp_path) / "model.onnx"
    quantize_dynamic(path, path, op_types_to_quantize=["MatMul"], reduce_range=True)
    decoder, prompts = compiled(tmp_path), random_prompts([1, 4, 30])
    assert tiny.products_are_shared(decoder) and "pieces: any" in decoder.explain()
    stepper = on_ort(tmp_path).stepper()
    for row in generate(decoder.scheduler(), prompts, [1] * 3):
        [expected] = stepper.step(Piece(stepper.open(30, None), 0, row.prompt, 1).singly())
        np.testing.assert_allclose(row.choose.seen[0], expected, atol=1e-3)


def test_logits_are_the_same_to_the_bit_in_any_company(grouped):
    decoder, [start, *ends] = compiled(grouped), random_prompts([280, 1, 5, 12, 40])
    prompts = [start + end for end in ends] + ends
    alone = [generate(decoder.scheduler(), [prompt], [30])[0] for prompt in prompts]
    for bound in (None, 128 * 700):
        assert_same(generate(decoder.scheduler(bound), prompts, [30] * 8), alone, tolerance=0)


def test_threads_may_step_one_decoder(grouped):
    decoder, prompts = compiled(grouped), random_prompts(LENGTHS)
    with ThreadPoolExecutor(3) as pool:
        first, *others = pool.map(
            lambda _: generate(decoder.scheduler(), prompts, COUNTS), range(3)
        )
    for rows in others:
        assert_same(rows, first, tolerance=0)


@pytest.mark.parametrize("prompt", [[3, tiny.WORDS], [3] * (tiny.PLACES + 1)])
def test_tokens_and_positions_that_the_model_lacks(grouped, prompt):
    with pytest.raises(InputError):
        generate(compiled(grouped).scheduler(), [[4, 5], prompt], [2, 2])


def test_a_limit_that_no_memory_could_hold(grouped):
    scheduler = compiled(grouped).scheduler()
    scheduler.add(row := Generation([1, 2], 1 << 50, lambda _: None))
    assert scheduler.step() == [row]


def test_an_encoders_feed_has_one_row(tmp_path):
    feed = {"input_ids": np.ones((2, 3), np.int64)}
    with pytest.raises(InputError, match="the encoder gave"):
        generate(compiled(tiny.with_encoder(tmp_path)).scheduler(), [[1]], [2], [feed])


def test_a_warm_start_imports_no_onnx(grouped):
    compiled(grouped)
    script = f"""
import sys
from shoal.loader import open_model
from shoal.runtime.decoding.files import require_decoder
from shoal.runtime.decoding.scheduler import Generation
scheduler = open_model(require_decoder({str(grouped)!r}, None), threads=2).scheduler()
scheduler.add(Generation([1, 2], 1, lambda logits: 0))
assert scheduler.step() and not {{"onnx", "onnxruntime"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_any_of_a_decoders_files_finds_the_others(tmp_path):
    folder = tiny.with_encoder(tmp_path)
    names = ["decoder_with_past_model.onnx", "decoder_model.onnx", "encoder_model.onnx"]
    for model in (folder, folder / names[0], folder / names[1]):
        assert [path.name for path in find_decoder(model, None).digests] == names
    assert find_decoder(folder / names[2], None) is None
    (folder / names[2]).unlink()
    with pytest.raises(ModelError, match=r"needs encoder_model\.onnx"):
        find_decoder(folder, None)
    (folder / names[0]).unlink()
    with pytest.raises(UnsupportedError, match="takes no cache"):
        require_decoder(folder, None)


def test_inputs_that_nothing_explains(tmp_path):
    (tiny.grouped(tmp_path) / "genai_config.json").unlink()
    with pytest.raises(UnsupportedError, match="kv_cache_dim"):
        compiled(tmp_path)
    model = onnx.load(tiny.spelled_out(tmp_path) / "model.onnx")
    model.graph.input.append(onnx.helper.make_tensor_value_info("pixels", 1, [1]))
    onnx.save(model, tmp_path / "model.onnx")
    with pytest.raises(UnsupportedError, match="'pixels'"):
        compiled(tmp_path)


def test_a_tolerance_narrows_what_fits(grouped):
    prompts, loose = random_prompts(LENGTHS), compiled(grouped, tolerance=0.01)
    exact = generate(compiled(grouped).scheduler(), prompts, COUNTS)
    rows = generate(loose.scheduler(), prompts, COUNTS)
    assert_same(rows, exact, tolerance=0.01)
    assert "layers in int16" in loose.report.notes[0] and 1e-6 < loose.report.error_seen < 0.01
    strict = compiled(grouped, tolerance=1e-6)
    assert "stays exact" in strict.report.notes[0]
    assert_same(generate(strict.scheduler(), prompts, COUNTS), exact, tolerance=0)


def test_tokens_whose_logits_are_small_beside_the_noise_are_exact(grouped):
    decoder, [prompt] = compiled(grouped, tolerance=0.01), random_prompts([20])
    fast, exact = decoder.stepper(), compiled(grouped).stepper()
    expected = exact.step([Piece(exact.open(20, None), 0, prompt, 20)])
    sizes = np.linalg.norm(expected, axis=1)
    decoder._narrowed.noise = 0.01 * np.median(sizes)
    found = fast.step([Piece(fast.open(20, None), 0, prompt, 20)])
    is_exact = np.linalg.norm(found - expected, axis=1) < 5e-6 * sizes
    assert is_exact.tolist() == (sizes < np.median(sizes)).tolist()


@pytest.mark.parametrize(("noise", "note"), [(0, "a check found"), (1, "too many tokens")])
def test_after_a_failed_check_or_many_doubts_all_is_exact(grouped, noise, note):
    decoder, prompts = compiled(grouped, tolerance=0.01), random_prompts([3, 20])
    scheduler, rows = decoder.scheduler(), [Generation(x, 90, tiny.Greedy()) for x in prompts]
    for row in rows:
        scheduler.add(row)
    scheduler.step()
    decoder._narrowed.tolerance, decoder._narrowed.noise = 1e-7, noise
    while len(scheduler):
        scheduler.step()
    assert decoder.report.notes[-1].startswith(note)
    for row in rows:
        [again] = generate(compiled(grouped).scheduler(), [row.prompt + row.tokens[:-1]], [1])
        np.testing.assert_allclose(row.choose.seen[-1], again.choose.seen[0], rtol=0, atol=1e-5)
