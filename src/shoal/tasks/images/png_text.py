"""Takes texts and colour profiles out of a PNG file, without inflating them.

Pillow refuses a file with much of either, by limits that belong to the whole program.
"""

import struct
import zlib
from contextlib import suppress

SIGNATURE = b"\x89PNG\r\n\x1a\n"
# These texts may say which way is up, so their start is kept.
_ORIENTING = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_MOST_KEPT = 16 << 20


def without_text(content: bytes) -> bytes:
    kept, wanted, at = [SIGNATURE], set(_ORIENTING), len(SIGNATURE)
    while at + 8 <= len(content):
        length, kind = struct.unpack_from(">I4s", content, at)
        whole, at = content[at : at + length + 12], at + length + 12
        if kind not in (b"tEXt", b"zTXt", b"iTXt", b"iCCP"):
            kept.append(whole)
        elif (key := whole[8:88].partition(b"\0")[0]) in wanted:
            wanted.remove(key)
            with suppress(zlib.error):
                kept.append(chunk(b"tEXt", key + b"\0" + _text(kind, whole[9 + len(key) : -4])))
        if kind == b"IEND" or not kind.isalpha():
            break
    return b"".join(kept)


def chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def _text(kind: bytes, data: bytes) -> bytes:
    is_packed = kind == b"zTXt" or (kind == b"iTXt" and data.startswith(b"\1"))
    # After a method, or after a flag, a method, a language and a translated key.
    text = data[2:].split(b"\0", 2)[-1] if kind == b"iTXt" else data[1 if is_packed else 0 :]
    return zlib.decompressobj().decompress(text, _MOST_KEPT) if is_packed else text[:_MOST_KEPT]
