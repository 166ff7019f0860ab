"""Writing small logs, and reading off what their traces share."""

import json

from mrc.ingest import ReadOptions, load


def read(inputs, **options):
    return load(inputs, ReadOptions(**options))


def jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def column(trace, name):
    return trace.table[name].to_pylist()


def warned(trace, text):
    return any(text in warning for warning in trace.provenance.warnings)


def codes(trace):
    return [warning.code for warning in trace.provenance.warnings]


def reused(trace):
    """The prompt tokens of each request that an unbounded cache holds. Also checks that the paths form a tree."""
    known, places, shared = {}, {}, []
    for path, input_tokens in zip(column(trace, "path"), column(trace, "input_tokens"), strict=True):
        depth, parent, hit = 0, None, 0
        for entry in path:
            chain, tokens = entry["chain"], entry["tokens"]
            assert tokens > 0
            assert places.setdefault(chain, (parent, depth)) == (parent, depth)
            hit += min(tokens, known.get(chain, 0))
            known[chain] = max(tokens, known.get(chain, 0))
            depth, parent = depth + tokens, chain
        shared.append(min(hit, input_tokens))
    return shared


def hashed(time_ms, ids, tokens=None, **fields):
    """A Mooncake record. By default its last block holds 100 tokens."""
    tokens = 512 * len(ids) - 412 if tokens is None else tokens
    return {"timestamp": time_ms, "input_length": tokens, "output_length": 7, "hash_ids": ids, **fields}
