"""The speed, memory and compile time of `mrc simulate`, beside an earlier commit's in the same run.

Usage: python scripts/bench_fleet.py [--commit HASH] [--shared FOLDER] [--quick]

Run it in a git clone. It takes about nine minutes, or six with --quick.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from measuring import MRC, SHARED_DATA, measure, print_machine, print_table

ROOT, FIRST_RELEASE = Path(__file__).resolve().parent.parent, "7fe4bfe"
FLEET = {"nodes": 8, "tier": "dram=1TiB"}
IN_RUNS = [{}, {"block_size": 16}, {"block_size": 512}]
BY_BLOCK = [{"policy": "s3fifo"}]
#: One replay. A first call on a few requests loads the modules and the kernels.
_AFTER_LOADING = """
import json, sys, time
import mrc, pyarrow.parquet
trace, options = pyarrow.parquet.read_table(sys.argv[1]), json.loads(sys.argv[2])
mrc.simulate(trace.slice(0, 100), tipping=False, **options)
start_s = time.process_time()
mrc.simulate(trace, tipping=False, **options)
print(time.process_time() - start_s)
"""


class Version(NamedTuple):
    source: Path
    kernels: Path
    #: What makes it send each request at its logged time.
    options: dict

    def run(self, command, repeats=1):
        return measure(command, repeats, folder=self.source, variables={"MRC_CACHE_DIR": str(self.kernels)})

    def simulate(self, trace, repeats=1):
        flags = [word for name, value in (FLEET | self.options).items() for word in (f"--{name}", value)]
        return self.run([*MRC, "simulate", trace, "--json", *flags], repeats)

    def compile_s(self):
        """Of a first run, less a later one."""
        sample = self.source / "traces/sample.parquet"
        shutil.rmtree(self.kernels, ignore_errors=True)
        return self.simulate(sample).cpu_s - self.simulate(sample).cpu_s

    def replays_s(self, trace, cases, rounds):
        """The least of each. They take turns, since a busy machine's speed drifts."""
        options = [json.dumps(FLEET | self.options | case) for case in cases]
        commands = [[sys.executable, "-c", _AFTER_LOADING, trace, each] for each in options]
        times_s = [[float(self.run(command).output) for command in commands] for _ in range(rounds)]
        return list(map(min, zip(*times_s, strict=True)))


def row(name, now, before):
    return [name, f"{now:,.2f}", f"{before:,.2f}", f"{now / before:.3f}", f"{before / now:.1f}"]


def check_out(commit, folder):
    archive = subprocess.run(["git", "archive", commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)


def main(arguments, folder):
    print_machine()
    check_out(arguments.commit, folder)
    now = Version(ROOT, folder / "kernels-now", {"arrivals": "logged"})
    before = Version(folder, folder / "kernels", {} if arguments.commit == FIRST_RELEASE else now.options)
    compiles_s = [(now.compile_s(), before.compile_s()) for _ in range(3)]
    rows = [row("Compiling, at the first run, CPU s", *map(min, zip(*compiles_s, strict=True)))]

    trace, weka = folder / "weka.parquet", arguments.shared.resolve() / "data/weka/traces-710.tar.zst"
    before.run([*MRC, "convert", weka, "--concurrency", 64, "-o", trace])
    new, old = now.simulate(trace, repeats=3), before.simulate(trace)
    rows.append(row("The whole command, CPU s", new.cpu_s, old.cpu_s))
    rows.append(row("The whole command, peak MiB", new.peak_mib, old.peak_mib))
    by_block = [] if arguments.quick else BY_BLOCK
    now_s = now.replays_s(trace, IN_RUNS, 7) + now.replays_s(trace, by_block, 1)
    for case, *times_s in zip(IN_RUNS + by_block, now_s, before.replays_s(trace, IN_RUNS + by_block, 1), strict=True):
        name = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in case.items()) or "as given"
        rows.append(row(f"After loading, {name}, CPU s", *times_s))
    print_table(["", "Now", arguments.commit, "Ratio", "Its inverse"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=FIRST_RELEASE)
    parser.add_argument("--shared", type=Path, default=SHARED_DATA.parent)
    parser.add_argument("--quick", action="store_true", help="only with LRU tiers")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
