"""The kinds of file that are each one row: how they are known, and what messages call them."""

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Medium:
    """`flag` names a column of them. `weak_magic` is too short to trust in any file."""

    noun: str
    one: str
    flag: str
    suffixes: tuple[str, ...]
    magic: bytes
    weak_magic: bytes

    def has_suffix(self, name: str) -> bool:
        return name.lower().endswith(self.suffixes)

    def surely_starts(self, content: bytes) -> bool:
        return bool(re.match(self.magic, content, re.DOTALL))

    def starts(self, content: bytes) -> bool:
        return self.surely_starts(content) or bool(re.match(self.weak_magic, content, re.DOTALL))


IMAGES = Medium(
    "image",
    "an image",
    "--image",
    # HEIC and JPEG XL cannot be decoded, but are better rejected by name than passed over.
    (
        *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".gif", ".bmp", ".webp", ".tif", ".tiff"),
        *(".avif", ".ppm", ".pgm", ".pbm", ".pnm", ".jp2", ".heic", ".heif", ".jxl"),
    ),
    rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|....ftypavif",
    # Cameras' raw files start as TIFF does.
    rb"BM|II\*\0|MM\0\*|P[1-6]\s|....jP  ",
)
RECORDINGS = Medium(
    "recording",
    "a recording",
    "--audio",
    # As are AU, CAF and WMA.
    (
        *(".wav", ".wave", ".flac", ".mp3", ".mpga", ".ogg", ".oga", ".opus", ".m4a", ".m4b"),
        *(".aac", ".aif", ".aiff", ".aifc", ".amr", ".au", ".caf", ".wma", ".mka"),
        *(".mp4", ".mov", ".3gp", ".mkv", ".webm"),
    ),
    rb"(RIFF|RF64)....WAVE|fLaC|OggS|ID3[\x02-\x04]|....ftypM4A|FORM....AIF|#!AMR",
    rb"\xff[\xe0-\xff]|....ftyp|\x1aE\xdf\xa3",
)
MEDIA = (RECORDINGS, IMAGES)
