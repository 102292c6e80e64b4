"""Kills a job's workers, shards and driver at seeded moments, and checks every row of its output.

    PYTHONPATH=tests python -m job.workers.kills [KILLS [SEED]]

A killed driver is started again in another way: alone, with workers or shards, here or on Ray.
The seed fixes the order of victims and delays. Where each kill lands is up to the machine.
"""

import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from job.workers.models import check, eventually, processes_with, table, write_network
from pyarrow.json import read_json
from ray_cluster import loopback_cluster

ROWS, WIDTH = 1_500_000, 4096
WAYS = [
    "",
    "--workers 1",
    "--workers 2",
    "--workers 3",
    "--shards 3",
    "--workers 2 --shards 2",
    "--ray {}",
    "--ray {} --shards 2",
]
# A word of the command line of each kind of process, here and on Ray.
KINDS = {"worker": ("job.workers.worker", "ShoalWorker"), "shard": ("sharding.shard", "ShoalShard")}
SIGNALS = [signal.SIGKILL] * 4 + [signal.SIGTERM, signal.SIGSTOP]


class Trial:
    """One job, from its first start until its output is whole."""

    def __init__(self, dice, mark, address):
        self.dice, self.mark, self.address = dice, mark, address
        self.data = dice.choice(["in.parquet", "in.csv"])
        self.output = dice.choice(["out.parquet", "out.parquet", "out.jsonl"])
        self.struck = set()
        self.start()

    def start(self):
        self.way = self.dice.choice(WAYS).format(self.address)
        line = f"run net.onnx {self.data} -o {self.output} --keep id --threads 1 {self.way}"
        with open("log", "a") as log:
            print(f"$ shoal {line}", file=log, flush=True)
            command = [sys.executable, "-m", "shoal", *line.split()]
            self.driver = subprocess.Popen(command, stderr=log)

    def members(self):
        found = processes_with(self.mark).items()
        return [
            (kind, pid)
            for pid, command in sorted(found)
            for kind, words in KINDS.items()
            if any(word in command for word in words)
        ]

    def saved(self):
        with suppress(FileNotFoundError):
            return os.path.getsize(f".{self.output}.checkpoint")

    def strike(self):
        """What was killed, or None if the job ended first."""
        if self.dice.random() < 0.8:  # Otherwise it may be starting, or recovering.
            before = self.saved() or 0
            eventually(lambda: (self.saved() or 0) > before + 10_000 or self.is_over())
        time.sleep(self.dice.random() * 0.4)
        is_driver, pick = self.dice.random() < 0.25, self.dice.random()
        number = self.dice.choice(SIGNALS)
        members = [each for each in self.members() if each[1] not in self.struck]
        if self.is_over():
            return None
        if is_driver or not members:
            self.driver.kill()
            if self.driver.wait() != -signal.SIGKILL:
                return None
            eventually(lambda: not self.members())
            self.start()
            return "driver"
        kind, pid = members[int(pick * len(members))]
        with suppress(ProcessLookupError):
            os.kill(pid, number)
            self.struck.add(pid)
            return f"{kind} (frozen)" if number == signal.SIGSTOP else kind
        return self.strike()

    def is_over(self):
        return self.driver.poll() is not None

    def finish(self):
        assert self.driver.wait(timeout=600) == 0
        eventually(lambda: not self.members())
        assert not list(Path().glob(".*"))
        if self.output == "out.parquet":
            found = pq.read_table(self.output)
        else:
            found = read_json(self.output)
        check(found.set_column(0, "id", found["id"].cast(pa.int64())), ROWS, width=WIDTH)
        os.remove(self.output)
        os.remove("log")


def main(kills=100, seed=0):
    dice, counts, jobs = random.Random(seed), Counter(), 0
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        # Ray's titles would overwrite the environment, by which the processes are found.
        os.environ.update(SHOAL_CACHE_DIR=f"{folder}/cache", SPT_NOENV="1")
        write_network(width=WIDTH)
        pq.write_table(table(ROWS), "in.parquet", row_group_size=25_000)
        table(ROWS).to_pandas().astype({"a": np.int64}).to_csv("in.csv", index=False)
        with loopback_cluster() as cluster:
            while counts.total() < kills:
                trial = Trial(dice, f"SHOAL_CACHE_DIR={folder}/cache", cluster.address)
                try:
                    while counts.total() < kills and (victim := trial.strike()):
                        counts[victim] += 1
                    trial.finish()
                except BaseException:
                    trial.driver.kill()
                    print(Path("log").read_text(), file=sys.stderr)
                    raise
                jobs += 1
                print(f"job {jobs} is whole, after {counts.total()} kills in all", flush=True)
    told = ", ".join(f"{count} {victim}" for victim, count in sorted(counts.items()))
    print(f"{kills} kills ({told}) in {jobs} jobs of {ROWS:,} rows: none lost, repeated or moved")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
