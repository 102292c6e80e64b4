"""DFT and STFT, against NumPy's transform in float64."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from plan.support import Case, on_plan

from shoal.runtime.engine import Engine


@pytest.mark.parametrize(
    ("frame", "step", "onesided", "has_window"),
    [(20, 5, 1, True), (400, 160, 1, True), (15, 20, 1, False), (8, 1, 0, True)],
)
def test_is_the_transform_of_each_frame(frame, step, onesided, has_window):
    c, window = Case(), np.hanning(frame) if has_window else np.ones(frame)
    y = c.STFT(c.given("n", "t", 1), step, window if has_window else "", frame, onesided=onesided)
    engine = Engine(c.giving(y), threads=1)
    for length in (frame, 1003):
        feed = c.feed(n=2, t=length)
        frames = sliding_window_view(feed["x0"][..., 0], frame, 1)[:, ::step] * window
        expected = (np.fft.rfft if onesided else np.fft.fft)(frames)
        (ours,) = on_plan(engine, feed)
        np.testing.assert_allclose(
            ours[..., 0] + 1j * ours[..., 1], expected, atol=1e-7 * frame + 2e-6
        )


@pytest.mark.parametrize("length", [6, 9, 16])
def test_a_signal_is_cut_or_filled_to_the_length_of_its_transform(length):
    c = Case()
    real, pairs = c.given("n", 9, 3, 1), c.given("n", 9, 3, 2)
    ways = [(real, 0, 1), (real, 0, 0), (pairs, 0, 0), (pairs, 1, 0), (pairs, 1, 1)]
    results = [c.DFT(x, length, 1, inverse=back, onesided=half) for x, back, half in ways]
    feed, fft = c.feed(n=2), np.fft
    x, z = feed["x0"][..., 0], feed["x1"] @ [1, 1j]
    calls = [(fft.rfft, x), (fft.fft, x), (fft.fft, z), (fft.ifft, z), (fft.irfft, z)]
    engine = Engine(c.giving(*results), threads=1)
    assert not engine.plan.notes
    for y, (transform, signal) in zip(on_plan(engine, feed), calls, strict=True):
        np.testing.assert_allclose(
            y @ [1, 1j][: y.shape[-1]], transform(signal, length, 1), 0, 1e-5
        )


@pytest.mark.parametrize("is_compiled", [True, False])
def test_real_bins_have_the_angle_that_pytorch_gives_them(is_compiled):
    """Its exporter's atan2 gives −π for an imaginary part of 0, where `torch.angle` gives +π."""
    c, hann = Case(), np.float32(np.hanning(21)[:20])
    spectrum = c.STFT(c.given(1, 400), 5, hann if is_compiled else c.given(20), 20)
    real, imaginary = (c.Gather(spectrum, i, axis=3) for i in (0, 1))
    slope = c.Atan(c.Div(imaginary, real))
    turned = c.Where(c.Greater(imaginary, 0.0), c.Add(slope, np.pi), c.Sub(slope, np.pi))
    engine = Engine(c.giving(real, c.Where(c.Less(real, 0.0), turned, slope)), threads=1)
    assert bool(engine.plan.regions) == is_compiled
    feed = c.feed()
    feed["x0"][0, :20] = np.cos(np.pi / 10 * np.arange(20)) - 2  # The first frame is mirrored.
    feed |= {} if is_compiled else {"x1": hann}
    reals, angles = engine.run(feed)
    for real_bins in (np.s_[..., [0, 10]], np.s_[:, 0, :3]):
        np.testing.assert_allclose(angles[real_bins], np.pi * (reals[real_bins] < 0), atol=1e-6)
