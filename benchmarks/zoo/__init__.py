"""Real models as their publishers ship them, with inputs like those of real use.

`build` makes the files, which takes torch. Measuring them takes only shoal.
"""

import os
from pathlib import Path

import numpy as np

from benchmarks.common import BUILD

ZOO = Path(os.environ.get("ZOO", BUILD / "zoo"))
Feed = dict[str, np.ndarray]

# A case is a model's name, and after a colon which of its feeds. Those of one row show the cost
# of a call, and are left out of the mean.
CASES = (
    *("minilm12", "minilm12_fused", "mpnet", "mpnet_int8", "roberta", "t5_enc", "whisper_enc"),
    *(
        f"{m}:{feed}"
        for m in ("distilgpt2", "smollm2", "smollm2_q4")
        for feed in ("prompt", "step")
    ),
    *("t5_dec:prompt", "t5_dec_past:step", "t5_dec_merged:step"),
    *("whisper_dec:prompt", "whisper_dec_past:step", "whisper_dec_merged:step"),
    *("silero", "silero_fw", "lstm", "wav2vec2", "piper", "kokoro"),
    *("ocr_cls", "ocr_det", "ocr_rec", "unet", "detr", "magika"),
    *("sk_mlp", "sk_mlp:row", "sk_onehot", "sk_onehot:row", "sk_tfidf"),
)


def model_of(case: str) -> str:
    return case.partition(":")[0]


def cases_of(names: list[str]) -> list[str]:
    """Those that are named, or whose model is. With no names, all."""
    return [case for case in CASES if not names or case in names or model_of(case) in names]


def model_path(case: str) -> Path:
    return ZOO / f"{model_of(case)}.onnx"


def feed_path(case: str) -> Path:
    return ZOO / "feeds" / f"{case.replace(':', '.')}.npz"


def read_feed(case: str) -> Feed:
    with np.load(feed_path(case)) as stored:
        return {name: x.astype(object) if x.dtype.kind == "U" else x for name, x in stored.items()}
