"""Samples of other sizes than a byte, and PNG files with much besides pixels."""

import os
import struct
import tracemalloc
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin
from tasks.images.pictures import encoded, picture, write_mirror

from shoal.tasks.images.decoding import decode
from shoal.tasks.images.png_text import SIGNATURE, chunk
from shoal.tasks.images.recipe import FILTERS, ImageRecipe
from shoal.tasks.media.opening import Unusable

DEEP = np.random.default_rng(0).integers(0, 1 << 16, (5, 6, 4), np.uint16)
GREY, RGB, LEVELS = DEEP[..., :1], DEEP[..., :3], DEEP / 257
BYTES = GREY >> 8


def png(samples, *chunks):
    height, width, count = samples.shape
    header = struct.pack(">IIBB3x", width, height, 16, {1: 0, 2: 4, 3: 2, 4: 6}[count])
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in samples)
    return png_of(header, rows, *chunks)


def png_of(header, rows, *chunks):
    pixels = chunk(b"IDAT", zlib.compress(rows))
    return b"".join([SIGNATURE, chunk(b"IHDR", header), *chunks, pixels, chunk(b"IEND", b"")])


def tiff(samples, order="<", packed=False, planar=False, photometric=1, extra=None, twelve=False):
    """Pillow writes few of these."""
    height, width, count = samples.shape
    stored = samples.astype(samples.dtype.newbyteorder(order))
    strips = [each.tobytes() for each in (np.moveaxis(stored, 2, 0) if planar else [stored])]
    if twelve:
        strips = [bytes.fromhex("".join(f"{each:03x}" for each in samples.ravel()))]
    strips = list(map(zlib.compress, strips)) if packed else strips
    sizes = list(map(len, strips))
    tags = {
        256: [width],
        257: [height],
        258: [12 if twelve else 8 * samples.itemsize] * count,
        259: [8 if packed else 1],
        262: [photometric],
        273: np.cumsum([8, *sizes[:-1]]).tolist(),
        277: [count],
        279: sizes,
        284: [1 + planar],
        **({338: [extra]} if extra else {}),
        339: ["uif".index(samples.dtype.kind) + 1] * count,
    }
    body, entries = b"".join(strips), b""
    for tag, values in tags.items():
        value = struct.pack(f"{order}{len(values)}H", *values)
        if len(value) > 4:
            value, body = struct.pack(f"{order}I", 8 + len(body)), body + value
        entries += struct.pack(f"{order}HHI4s", tag, 3, len(values), value)
    head = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return head + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def pnm(samples, white):
    magic = {1: "P5", 3: "P6"}[samples.shape[2]]
    return f"{magic} 6 5 {white}\n".encode() + samples.astype(">u2").tobytes()


def assert_levels(content, expected, channels="rgb", within=1e-4, **steps):
    found = decode(content, ImageRecipe(channels, **steps)).pixels
    np.testing.assert_allclose(found, np.broadcast_to(expected, found.shape), atol=within, rtol=0)


def test_sixteen_bits_are_scaled_to_the_input(run):
    os.mkdir("deep")
    levels = np.uint16([[0, 16448, 32896, 65535, 1000]])
    Path("deep/0.png").write_bytes(encoded(Image.fromarray(levels)))
    write_mirror("uint8[n,1,h,w]")
    assert run("deep --preprocessor none")[0]["y"] == [[[0, 64, 128, 255, 4]]]
    write_mirror()
    [row] = run("deep --preprocessor none --pixel-range 0,1")
    np.testing.assert_allclose(row["y"], [levels / 65535] * 3, rtol=1e-6)


def test_deep_images_are_normalised_and_fed_beside_others(run):
    os.mkdir("deep")
    Path("deep/0.png").write_bytes(png(RGB))
    Path("deep/1.png").write_bytes(encoded(Image.fromarray(np.uint8(RGB >> 8))))
    write_mirror("float[n,h,w,3]")
    rows = run("deep --preprocessor none --channels bgr --pixel-range 0,255 --mean 1,2,3 --std 2")
    for row, levels in zip(rows, [RGB / 257, RGB >> 8], strict=True):
        np.testing.assert_allclose(row["y"], (levels[..., ::-1] * 1.0 - [1, 2, 3]) / 2, atol=1e-4)


KINDS = {
    "png grey": (png(GREY), GREY / 257),
    "png grey and alpha": (png(DEEP[..., :2]), GREY / 257),
    "png rgb": (png(RGB), RGB / 257),
    "png rgba": (png(DEEP), RGB / 257),
    "pgm": (pnm(GREY, 65535), GREY / 257),
    "pgm of 10 bits": (pnm(GREY >> 6, 1023), (GREY >> 6) / 1023 * 255),
    "ppm": (pnm(RGB, 65535), RGB / 257),
    "ppm of 12 bits": (pnm(RGB >> 4, 4095), (RGB >> 4) / 4095 * 255),
    "tiff of 12 bits": (tiff(GREY >> 4, twelve=True), (GREY >> 4) / 4095 * 255),
    "tiff whose white is 0": (tiff(GREY, photometric=0), 255 - GREY / 257),
    "tiff in planes": (tiff(RGB, planar=True, photometric=2), RGB / 257),
    "jpeg 2000": (encoded(Image.fromarray(GREY[..., 0]), "JPEG2000"), GREY / 257),
}


@pytest.mark.parametrize("kind", KINDS)
def test_every_bit_is_kept(kind):
    assert_levels(*KINDS[kind])


@pytest.mark.parametrize("order", "<>")
@pytest.mark.parametrize("packed", [False, True])
def test_tiff_in_either_byte_order(order, packed):
    assert_levels(tiff(GREY, order, packed), GREY / 257)
    assert_levels(tiff(np.float32(GREY / 65535), order, packed), GREY / 257)
    for kind in (np.int16, np.int32, np.float32):
        assert_levels(tiff(BYTES.astype(kind), order, packed), BYTES)
    assert_levels(tiff(DEEP, order, packed, photometric=2, extra=2), LEVELS, "rgba")
    assert_levels(tiff(RGB, order, packed, planar=True, photometric=2), RGB / 257, within=1)
    inks = (255 - LEVELS[..., :3]) * (1 - LEVELS[..., 3:] / 255)
    assert_levels(tiff(DEEP, order, packed, photometric=5), inks)


def test_deep_colour_becomes_grey_as_bytes_do():
    grey = Image.fromarray(np.uint8(RGB >> 8)).convert("L")
    assert_levels(png((RGB >> 8) * 257), np.asarray(grey)[..., None], "grey", within=0.51)


def test_alpha_and_a_transparent_level():
    assert_levels(png(DEEP[..., :2]), LEVELS[..., [0, 0, 0, 1]], "rgba")
    multiplied = tiff(np.uint16([[[13107, 0, 257, 13107]]]), photometric=2, extra=1)
    assert_levels(multiplied, [255, 0, 5, 51], "rgba")
    for samples in (GREY, RGB):
        content = png(samples, chunk(b"tRNS", samples[0, 0].astype(">u2").tobytes()))
        assert (
            decode(content, ImageRecipe("rgba")).pixels[..., 3].ravel().tolist() == [0] + [255] * 29
        )
    two_bits = png_of(struct.pack(">IIBB3x", 4, 1, 2, 0), b"\0\x1b", chunk(b"tRNS", b"\0\1"))
    assert decode(two_bits, ImageRecipe("rgba")).pixels[0, :, 3].tolist() == [255, 0, 255, 255]


@pytest.mark.parametrize("resample", FILTERS)
def test_deep_images_are_turned_resized_and_cropped_as_bytes_are(resample):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    shallow = np.uint8(DEEP // 512 + 100)
    deep = png(shallow * np.uint16(257), chunk(b"eXIf", exif.tobytes()[6:]))
    steps = {"resize": 9, "crop": (7, 11), "resample": resample}
    expected = decode(
        encoded(Image.fromarray(shallow), exif=exif), ImageRecipe("rgba", **steps)
    ).pixels
    assert_levels(deep, expected, "rgba", within=5, **steps)
    assert_levels(png(np.full((5, 6, 1), 1000)), 1000 / 257, **steps | {"crop": (3, 3)})


@pytest.mark.parametrize(
    "samples",
    [
        *(np.float32([0, level]) for level in (1.02, -0.5, 300, np.nan, np.inf)),
        np.int32([0, 65535]),
        np.int16([-1000, 200]),
        np.int8([-1, 5]),
    ],
    ids=repr,
)
def test_levels_without_a_known_range_are_rejected(samples):
    with pytest.raises(Unusable, match=r"its levels run from .* nothing says which are black"):
        decode(tiff(samples.reshape(1, 2, 1)), ImageRecipe())


def test_deep_jpeg_2000_is_rejected_where_white_could_have_become_black():
    def with_bits(bits, level):
        content = bytearray(encoded(Image.new("RGB", (1, 1), level), "JPEG2000", no_jp2=True))
        content[42:51:3] = [bits - 1] * 3
        return bytes(content)

    assert_levels(with_bits(8, (255, 0, 9)), [255, 0, 9])
    assert_levels(with_bits(9, (128, 128, 128)), 128)
    white = with_bits(9, (255, 255, 255))
    # More guard bits magnify the coefficients, which takes them to the top of nine bits.
    at = white.index(b"\xff\x5c") + 4
    with pytest.raises(Unusable, match="reads white as black"):
        decode(white[:at] + bytes([white[at] + 0x40]) + white[at + 1 :], ImageRecipe())


LONG = b"a" * (2 << 20)
XMP = b'<x tiff:Orientation="3"/>'


@pytest.mark.parametrize("at", [33, -12], ids=["before", "after"])
@pytest.mark.parametrize(
    ("kind", "start", "text", "is_turned"),
    [
        (b"zTXt", b"Comment\0\0", b"", False),
        (b"iTXt", b"Comment\0\1\0\0\0", b"", False),
        (b"iCCP", b"Profile\0\0", b"", False),
        (b"iTXt", b"XML:com.adobe.xmp\0\1\0\0\0", XMP, True),
    ],
)
def test_a_png_may_have_much_text(at, kind, start, text, is_turned):
    content, limit = encoded(picture()), PngImagePlugin.MAX_TEXT_CHUNK
    content = content[:at] + chunk(kind, start + zlib.compress(text + LONG)) + content[at:]
    assert_levels(content, picture().rotate(180 * is_turned))
    assert limit == PngImagePlugin.MAX_TEXT_CHUNK
    with pytest.raises(Unusable, match="a broken image"):
        decode(content[:50] + content[-500:] if at > 0 else content[:500], ImageRecipe())


def test_a_bomb_of_text_is_not_inflated():
    bomb = chunk(b"zTXt", b"Comment\0\0" + zlib.compress(LONG)) * 2000
    tracemalloc.start()
    try:
        assert_levels(png(GREY, bomb), GREY / 257)
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()
