"""Serving engines: how they schedule, and the constants of their step time."""

from typing import Annotated

from mrc.catalog.entry import Entry, NotNegative, Positive, Share, Whole, doc


class Engine(Entry, frozen=True, kw_only=True):
    mixes_prefill: Annotated[bool, doc("Prompt chunks share an iteration with decoding. Else they go first.")]
    reply_reserve: Annotated[Share, doc("The share of the replies still to come that admission leaves room for.")]
    max_batch: Annotated[Whole, doc("Its default limit on the running requests of a rank.")]
    small_gpu_max_batch: Annotated[Whole | None, doc("That limit on an A100 or under 70 GiB, if it differs.")] = None
    decode_reuses_prefix: Annotated[bool, doc("A decode node pulls from a prefill node only the KV that it lacks.")]
    # Calibration fits the rest.
    overhead_scale: Annotated[NotNegative, doc("Multiplies the GPU's `layer_overhead_s`.")]
    memory_scale: Annotated[Positive, doc("Multiplies the time of reading weights and KV.")]
    compute_scale: Annotated[Positive, doc("Multiplies the time of matrix products and of attention.")]
    expert_overhead_s: Annotated[NotNegative, doc("What routing adds to the fixed time of a layer with experts.")]
    expert_compute_scale: Annotated[Positive, doc("The time of an expert's product over that of a dense one.")]
    collective_s: Annotated[NotNegative, doc("The latency of an all-reduce or all-to-all, per doubling of its GPUs.")]
    launch_s: Annotated[NotNegative, doc("The CPU's time for a layer outside CUDA graphs, as in prefill.")]
    sequence_s: Annotated[NotNegative, doc("What each sequence adds to an iteration, to schedule and sample it.")]
    request_s: Annotated[NotNegative, doc("A request's time outside the iterations: HTTP, queues and streaming.")]
    tokenize_s: Annotated[NotNegative, doc("What each token of its prompt adds to that.")]
