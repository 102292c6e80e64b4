"""Each module measures shoal beside its peers. `docs/performance.md` gives the method."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("CI", "true")  # OpenVINO's switch for telemetry
