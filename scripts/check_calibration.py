"""`mrc simulate --calibrate` on the requests that vLLM logged in LLMServingSim's runs.

Usage: python scripts/check_calibration.py [--data FOLDER]

Each cell has the median error of single requests in the log's second half, before and after a fit to its first.
"""

import argparse
from pathlib import Path

import measured
from measuring import SHARED_DATA, print_table

import mrc

TIMES = {"ttft": "TTFT", "tpot": "TPOT", "e2e": "Whole latency"}


def errors_of(run, data):
    name, trace = run.rows[0]["run"], run.traces[0]()
    logged = [row for row in measured.read(data, "llmservingsim_requests") if row["run"] == name]
    for time in TIMES:
        trace = trace.append_column(f"{time}_s", [[float(row[f"{time}_s"]) for row in logged]])
    errors = mrc.simulate(trace, **run.options, calibrate=True, tipping=False).calibration["errors"]
    return [name, *(f"{row['default_median_error']:.1%} to {row['held_out_median_error']:.1%}" for row in errors)]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=SHARED_DATA)
    data = parser.parse_args().data
    print_table(["Run", *TIMES.values()], [errors_of(run, data) for run in measured.llmservingsim(data)])


if __name__ == "__main__":
    main()
