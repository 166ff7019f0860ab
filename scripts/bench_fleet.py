"""The speed, memory and compile time of `mrc simulate`, beside an earlier commit's in the same run.

Usage: python scripts/bench_fleet.py [--commit HASH] [--shared FOLDER] [--quick]

Run it in a git clone. The earlier commit takes about ten minutes, or three with --quick.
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
MOONCAKE = "data/mooncake/conversation_trace.jsonl"
PLANS = [("Planning Mooncake, without checks", ["--no-trust"]), ("With checks", [])]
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

    def replay_s(self, trace, case, repeats):
        command = [sys.executable, "-c", _AFTER_LOADING, trace, json.dumps(FLEET | self.options | case)]
        return min(float(self.run(command).output) for _ in range(repeats))


def row(name, now, before):
    return [name, f"{now:,.2f}", f"{before:,.2f}", f"{now / before:.3f}", f"{before / now:.1f}"]


def main(arguments, folder):
    print_machine()
    archive = subprocess.run(["git", "archive", arguments.commit], cwd=ROOT, capture_output=True, check=True).stdout
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    now = Version(ROOT, folder / "kernels-now", {"arrivals": "logged"})
    before = Version(folder, folder / "kernels", {} if arguments.commit == FIRST_RELEASE else now.options)
    compiles_s = [(now.compile_s(), before.compile_s()) for _ in range(3)]
    rows = [row("Compiling, at the first run, CPU s", *map(min, zip(*compiles_s, strict=True)))]

    trace, weka = folder / "weka.parquet", arguments.shared.resolve() / "data/weka/traces-710.tar.zst"
    before.run([*MRC, "convert", weka, "--concurrency", 64, "-o", trace])
    new, old = now.simulate(trace, repeats=3), before.simulate(trace)
    rows.append(row("The whole command, CPU s", new.cpu_s, old.cpu_s))
    rows.append(row("The whole command, peak MiB", new.peak_mib, old.peak_mib))
    for case in IN_RUNS if arguments.quick else IN_RUNS + BY_BLOCK:
        name = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in case.items()) or "as given"
        rows.append(row(f"After loading, {name}, CPU s", now.replay_s(trace, case, 3), before.replay_s(trace, case, 1)))
    plan = [*MRC, "plan", arguments.shared.resolve() / MOONCAKE, "--ttft-p99", "8s", "--json"]
    for name, flags in () if arguments.quick else PLANS:
        rows.append(row(f"{name}, CPU s", *(each.run(plan + flags, repeats=2).cpu_s for each in (now, before))))
    print_table(["", "Now", arguments.commit, "Ratio", "Its inverse"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default=FIRST_RELEASE)
    parser.add_argument("--shared", type=Path, default=SHARED_DATA.parent)
    parser.add_argument("--quick", action="store_true", help="only `simulate`, with LRU tiers")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args(), Path(scratch))
