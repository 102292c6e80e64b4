"""Untuned shoal beside ONNX Runtime: `python -m benchmarks.zoo [--rounds N] [MODEL or CASE...]`."""

import argparse
import json
import statistics
import sys
import tempfile
from collections import defaultdict

from benchmarks.common import Gain, heading, measure, milliseconds
from benchmarks.zoo import cases_of, model_of


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    models = defaultdict(list)
    for case in cases_of(given.names):
        models[model_of(case)].append(case)

    heading("The zoo, untuned, median milliseconds")
    print(f"  {'':24}{'shoal':>11}{'ORT':>11}   {'gain':22}{'error':>7}{'kernels':>9}{'cold':>7}")
    gains, loads, wrong = {}, [], []
    for cases in models.values():
        with tempfile.TemporaryDirectory() as cache:
            command = (sys.executable, "-m", "benchmarks.zoo.timing", given.rounds, *cases)
            load, results = json.loads(measure(*command, cache=cache).stdout)
        loads.append(load)
        for case, result in zip(cases, results, strict=True):
            gain = Gain.over(*result["seconds"])
            gains[case] = gain.median
            if not result["error"] <= result["allowed"]:
                wrong.append(case)
            print(
                f"  {case:24}{milliseconds(*result['seconds'])}   {gain!s:22}"
                f"{result['error']:7.0e}{result['on_kernels']:9.0%}{load:5.1f} s",
                flush=True,
            )

    counted = ([gains[x] for x in cases if not x.endswith(":row")] for cases in models.values())
    means = [statistics.geometric_mean(each) for each in counted if each] or [*gains.values()]
    slowest = min(gains, key=gains.get)
    print(f"  geometric mean of {len(means)} models: {statistics.geometric_mean(means):.2f}×")
    print(f"  slowest: {slowest}, {gains[slowest]:.2f}×")
    print(f"  with an empty cache: {statistics.median(loads):.1f} s, at worst {max(loads):.1f} s")
    if wrong:
        sys.exit(f"the outputs differ from ONNX Runtime's for {', '.join(wrong)}")


if __name__ == "__main__":
    main()
