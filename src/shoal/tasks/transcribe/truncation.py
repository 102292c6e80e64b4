"""What headers say of a file's length. FFmpeg takes one that is cut short for a shorter sound."""

import re
from typing import BinaryIO, Literal

from shoal.tasks.media.opening import Unusable

# A program that writes to a pipe cannot go back to fill in a size, and leaves one of these.
_OPEN_SIZES = (range(1), range(0x7FFF0000, 0x80000001), range(0xFFFF0000, 1 << 32))
_MOST_CHUNKS = 1000
# Editors leave a little padding or a tag after the sound.
_SLACK_BYTES = 4096
_CHUNK_NAME = re.compile(rb"\0?(?!RIFF)[ -~]{3}")
_PAGE, _PAGE_HEADER, _LONGEST_PAGE = b"OggS\0", 27, 65307
# An MP3's first frame may count the others, in either of two ways.
_FRAME_COUNT = re.compile(
    rb"(?:(?:Xing|Info)\0\0\0[\1\3\5\7\t\v\r\x0f]|VBRI.{10})(.{4})", re.DOTALL
)


def stated_mp3_frames(file: BinaryIO) -> int:
    """0 if it does not say."""
    start = file.seek(0)
    while (tag := file.read(10)).startswith(b"ID3"):
        length = sum(byte << 7 * at for at, byte in enumerate(reversed(tag[6:])))
        start = file.seek(start + 10 + length)
    found = _FRAME_COUNT.search(file.read(_SLACK_BYTES))
    return int.from_bytes(found[1]) if found else 0


def check_ending(file: BinaryIO, size: int) -> None:
    head = file.read(36)
    if head[8:12] == b"WAVE":
        _check_wav(file, size, head)
    elif head.startswith(_PAGE):
        _check_ogg(file, size)


def _check_wav(file: BinaryIO, size: int, head: bytes) -> None:
    order: Literal["big", "little"] = "big" if head.startswith(b"RIFX") else "little"
    start = 12
    for _ in range(_MOST_CHUNKS):
        file.seek(start)
        chunk = file.read(8)
        start, length = start + 8, int.from_bytes(chunk[4:], order)
        if chunk.startswith(b"data"):
            break
        start += length + length % 2
    else:
        return
    if head[12:16] == b"ds64":  # Sizes above 4 GB are stated there.
        length = int.from_bytes(head[28:36], order)
    elif any(length in sizes for sizes in _OPEN_SIZES):
        return
    if start + length > size + 1:
        raise Unusable(f"cut short: it has {size - start:,} of its {length:,} bytes of sound")
    file.seek(start + length)
    rest = file.read(_SLACK_BYTES)
    if length and len(rest) == _SLACK_BYTES and any(rest) and not _CHUNK_NAME.match(rest):
        raise Unusable(f"a broken recording (its header counts {length:,} of {size:,} bytes)")


def _check_ogg(file: BinaryIO, size: int) -> None:
    """Many recorders do not mark the last page as such, so it only has to be whole."""
    file.seek(max(0, size - _LONGEST_PAGE - _SLACK_BYTES))
    _, found, page = file.read().rpartition(_PAGE)
    page = found + page
    count = page[_PAGE_HEADER - 1] if len(page) >= _PAGE_HEADER else 0
    length = _PAGE_HEADER + count + sum(page[_PAGE_HEADER : _PAGE_HEADER + count])
    is_last = bool(found) and len(page) >= length and page[5] & 4
    if not is_last and len(page) != length:
        raise Unusable("cut short: its last page is not whole")
