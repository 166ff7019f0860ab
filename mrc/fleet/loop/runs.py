"""Runs of neighbouring blocks: lists of them, and tables that give each block a value and keep the order of use.

A run is the keys from `start` up to `stop` in one chain. Work on runs costs the same at any block size.
"""

from typing import NamedTuple, Self

import numpy as np

from mrc.jit import struct
from mrc.jit.arrays import Array, record
from mrc.jit.bits import as_int

RUN = record(i8="chain start stop value")
#: `deeper` and `shallower` are its neighbours in its chain, `older` and `newer` those in the order of use.
_LINKED_RUN = record(i8="start stop value", i4="chain deeper shallower older newer")


class OutOfRunsError(Exception):
    """The replay must start again with more room for runs."""


@struct(inlined=False)
class RunList(NamedTuple):
    runs: Array
    length: Array

    @classmethod
    def empty(cls, most_runs: int) -> Self:
        return cls(np.empty(most_runs, RUN), np.zeros(1, np.int64))

    def add(self, chain: int, start: int, stop: int, value: int) -> None:
        """An empty run is left out."""
        length = self.length[0]
        if start < stop:
            if length == len(self.runs):
                raise OutOfRunsError
            run = self.runs[length]
            run["chain"], run["start"], run["stop"], run["value"] = chain, start, stop, value
            self.length[0] = length + 1


@struct(inlined=False)
class RunTables(NamedTuple):
    """Numbered tables that share one pool of runs. A block that a table lacks has the value 0.

    Within a run, the deepest block counts as used first.
    """

    #: Run 0 stands for none, and its `shallower` starts the list of free runs. Run 1 + t closes the ring of table t.
    runs: Array
    #: By table and chain: the deepest run.
    deepest: Array
    #: Per table, and after them the number of runs ever made.
    blocks: Array

    @classmethod
    def empty(cls, tables: int, chains: int, most_runs: int) -> Self:
        runs, rings = np.zeros(1 + tables + most_runs, _LINKED_RUN), 1 + np.arange(tables)
        runs["older"][rings] = runs["newer"][rings] = rings
        return cls(runs, np.zeros((tables, chains), np.int32), np.append(np.zeros(tables, np.int64), 1 + tables))

    def at(self, table: int, chain: int, key: int, stop: int) -> tuple[int, int]:
        """The value of `key`, and a later key, at most `stop`, up to which it holds."""
        number = as_int(self.deepest[table, chain])
        while number:
            run = self.runs[number]
            if run["stop"] <= key:
                break
            if run["start"] <= key:
                return as_int(run["value"]), min(stop, run["stop"])
            stop, number = min(stop, run["start"]), as_int(run["shallower"])
        return 0, stop

    def cut(self, table: int, chain: int, start: int, stop: int) -> tuple[int, int]:
        """The deepest part of a range: its run, cut to fit, or 0 for a gap. Also its first key."""
        number = as_int(self.deepest[table, chain])
        while number and self.runs[number]["start"] >= stop:
            number = as_int(self.runs[number]["shallower"])
        run = self.runs[number]
        if run["stop"] < stop:
            return 0, max(start, run["stop"])
        if run["stop"] > stop:
            self._split(table, number, stop)
        if run["start"] < start:
            return self._split(table, number, start), start
        return number, run["start"]

    def _split(self, table: int, number: int, key: int) -> int:
        """Returns the new run, which has the keys from `key` on."""
        run = self.runs[number]
        deeper = self._insert(table, as_int(run["chain"]), key, run["stop"], as_int(run["value"]), number)
        run["stop"] = key
        return deeper

    def _insert(self, table: int, chain: int, start: int, stop: int, value: int, newer: int) -> int:
        runs = self.runs
        number = as_int(runs[0]["shallower"])
        if number:
            runs[0]["shallower"] = runs[number]["shallower"]
        else:
            number = self.blocks[len(self.deepest)]
            self.blocks[len(self.deepest)] = number + 1
            if number == len(runs):
                raise OutOfRunsError
        deeper, shallower = 0, as_int(self.deepest[table, chain])
        while shallower and runs[shallower]["start"] > start:
            deeper, shallower = shallower, as_int(runs[shallower]["shallower"])
        run, older = runs[number], runs[newer]["older"]
        run["chain"], run["start"], run["stop"], run["value"] = chain, start, stop, value
        run["deeper"], run["shallower"], run["older"], run["newer"] = deeper, shallower, older, newer
        runs[older]["newer"] = runs[newer]["older"] = runs[shallower]["deeper"] = number
        self._lead_to(table, chain, deeper, number)
        return number

    def _lead_to(self, table: int, chain: int, deeper: int, number: int) -> None:
        if deeper:
            self.runs[deeper]["shallower"] = number
        else:
            self.deepest[table, chain] = number

    def push(self, table: int, chain: int, start: int, stop: int, value: int) -> None:
        """Add blocks that the table lacks, as the newest."""
        self._add(table, chain, start, stop, value, 1 + table)

    def push_sorted(self, table: int, chain: int, start: int, stop: int, value: int) -> None:
        """For a table whose order is by value: as the newest of those with theirs."""
        newer = 1 + table
        while self.runs[self.runs[newer]["older"]]["value"] > value:
            newer = as_int(self.runs[newer]["older"])
        self._add(table, chain, start, stop, value, newer)

    def _add(self, table: int, chain: int, start: int, stop: int, value: int, newer: int) -> None:
        older = self.runs[self.runs[newer]["older"]]
        self.blocks[table] += stop - start
        if older["start"] == stop and older["chain"] == chain and older["value"] == value:
            older["start"] = start
        else:
            self._insert(table, chain, start, stop, value, newer)

    def shield(self, number: int) -> None:
        """Take a run out of the order of use, until its blocks are pushed again."""
        run = self.runs[number]
        older, newer = run["older"], run["newer"]
        self.runs[older]["newer"], self.runs[newer]["older"] = newer, older
        run["older"] = run["newer"] = number

    def take(self, table: int, chain: int, start: int, stop: int) -> tuple[int, int]:
        """Remove the deepest part of a range. Returns the value that it had, and its first key."""
        number, start = self.cut(table, chain, start, stop)
        run, free = self.runs[number], self.runs[0]
        if number:
            self.shield(number)
            self.runs[run["shallower"]]["deeper"] = run["deeper"]
            self._lead_to(table, chain, as_int(run["deeper"]), as_int(run["shallower"]))
            run["shallower"], free["shallower"] = free["shallower"], number
            self.blocks[table] -= stop - start
        return as_int(run["value"]), start

    def assign(self, table: int, chain: int, start: int, stop: int, value: int, most: int) -> None:
        """Make a range the newest, with `value` added to what each block had, up to `most`. With 0, remove it."""
        while start < stop:
            before, low = self.take(table, chain, start, stop)
            if most:
                self.push(table, chain, low, stop, min(before + value, most))
            stop = low

    def overwrite(self, table: int, chain: int, start: int, stop: int, value: int) -> None:
        """Give `value` to the blocks of a range that the table has, without renewing them."""
        number = as_int(self.deepest[table, chain])
        while number and self.runs[number]["stop"] > start and start < stop:
            run = self.runs[number]
            if run["start"] < stop and run["value"] != value:
                run = self.runs[self.cut(table, chain, start, min(stop, run["stop"]))[0]]
                run["value"] = value
            number = as_int(run["shallower"])
            before, end = self.runs[number], run["stop"]
            # A prompt is computed chunk by chunk, and would otherwise be left in as many runs.
            if run["newer"] == number and before["stop"] == run["start"] and before["value"] == run["value"]:
                self.blocks[table] += end - run["start"]
                self.take(table, chain, run["start"], end)
                before["stop"] = end

    def trim(self, table: int, most_blocks: int) -> None:
        """Forget the blocks used longest ago. For a table that shields none."""
        while self.blocks[table] > most_blocks:
            run = self.runs[self.runs[1 + table]["newer"]]
            start = max(run["start"], run["stop"] - (self.blocks[table] - most_blocks))
            self.take(table, as_int(run["chain"]), start, run["stop"])
