"""Serving engines: how they schedule, and the constants of their step time."""

from typing import Annotated

from mrc.catalog.entry import Entry, NotNegative, Positive, Share, Whole, WholeOrZero, doc


class Engine(Entry, frozen=True, kw_only=True):
    mixes_prefill: Annotated[bool, doc("Prompt chunks share an iteration with decoding. Else they go first.")]
    reply_reserve: Annotated[Share, doc("The share of the replies still to come that admission leaves room for.")]
    max_batch: Annotated[Whole, doc("Its default limit on the running requests of a rank.")]
    small_gpu_max_batch: Annotated[Whole, doc("That limit on an A100, or under 70 GiB.")]
    decode_reuses_prefix: Annotated[bool, doc("A decode node pulls from a prefill node only the KV that it lacks.")]
    graph_tokens: Annotated[WholeOrZero, doc("Iterations with a prompt chunk run as CUDA graphs up to this size.")]
    # The rest can be fitted to measurements.
    overhead_scale: Annotated[NotNegative, doc("Multiplies the GPU's `layer_overhead_s`.")]
    expert_overhead_s: Annotated[NotNegative, doc("What routing adds to the fixed time of a layer with experts.")]
    kernel_s: Annotated[NotNegative, doc("Each further kernel: of a latent, an indexer, a shared expert or fp4.")]
    collective_s: Annotated[NotNegative, doc("The latency of an all-reduce or all-to-all, per doubling of its GPUs.")]
    fp4_gpu_overhead_share: Annotated[NotNegative, doc("What is left of those four on the newer GPUs that have fp4.")]
    remote_collective_s: Annotated[NotNegative, doc("What PCIe or the fabric adds to a collective's latency.")]
    exposed_share: Annotated[Share, doc("The share of dense products that reading their weights does not hide.")]
    launch_s: Annotated[NotNegative, doc("The CPU's time for a layer outside CUDA graphs.")]
    expert_launch_s: Annotated[NotNegative, doc("What experts add to that.")]
    sequence_s: Annotated[NotNegative, doc("What each sequence adds to an iteration, to schedule and sample it.")]
    memory_scale: Annotated[Positive, doc("Multiplies the time of moving weights, KV and activations in HBM.")]
    compute_scale: Annotated[Positive, doc("Multiplies the time of matrix products and of attention.")]
    fp8_share: Annotated[Positive, doc("How near products in fp8 come to their peak, over how near those in bf16 do.")]
    fp4_share: Annotated[Positive, doc("Likewise in fp4.")]
    widened_share: Annotated[Positive, doc("Likewise, of the bf16 peak, for experts that must be widened to 16 bits.")]
    expert_passes: Annotated[NotNegative, doc("How often the copy of a token for each of its experts crosses HBM.")]
    all_to_all_scale: Annotated[
        NotNegative, doc("Multiplies the time of all-to-alls, which are quantized and overlap.")
    ]
    request_s: Annotated[NotNegative, doc("A request's time outside the iterations: HTTP, queues and streaming.")]
    tokenize_s: Annotated[NotNegative, doc("What each token of its prompt adds to that.")]
    gateway_token_s: Annotated[NotNegative, doc("What each adds behind llm-d's gateway, which reads the prompt too.")]
