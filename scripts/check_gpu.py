"""The speeds that set the time of long contexts and of offload, measured on this machine's GPU. It needs only PyTorch.

Usage: python scripts/check_gpu.py

The shapes are one GPU's part of Llama 3.1 70B at TP 8, in bf16. These are single kernels, not an engine.
"""

import statistics
import sys

from measuring import print_table

QUERY_HEADS, HEAD_WIDTH, CHUNK_TOKENS, DECODE_BATCH = 8, 128, 8192, 16
CONTEXTS = (8192, 32_768, 131_072)
CALLS, ROUNDS = 50, 7


def time_s(torch, work):
    """The median of one call, replayed from a CUDA graph so that launching it takes no time."""
    work()
    graph, times_s = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(CALLS):
            work()
    for _ in range(ROUNDS):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times_s.append(start.elapsed_time(end) / 1e3 / CALLS)
    return statistics.median(times_s)


def attention_s(torch, batch, query_tokens, context_tokens):
    """Of the faster of cuDNN and FlashAttention 2, with one KV head."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    shapes = [(QUERY_HEADS, query_tokens), (1, context_tokens), (1, context_tokens)]
    inputs = [torch.randn(batch, *shape, HEAD_WIDTH, device="cuda", dtype=torch.bfloat16) for shape in shapes]
    times_s = []
    for backend in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION):
        with sdpa_kernel(backend):
            attend = torch.nn.functional.scaled_dot_product_attention
            times_s.append(time_s(torch, lambda attend=attend: attend(*inputs, enable_gqa=True)))
    return min(times_s)


def host_link_gb_s(torch):
    """From and to pinned memory."""
    host = torch.zeros(2**28, dtype=torch.uint8, pin_memory=True)
    device = host.cuda()
    copies = (lambda: device.copy_(host, non_blocking=True)), (lambda: host.copy_(device, non_blocking=True))
    return [len(host) / time_s(torch, copy) / 1e9 for copy in copies]


def main():
    import torch

    if not torch.cuda.is_available():
        sys.exit("This needs a CUDA GPU.")
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}\n")
    rows = []
    for tokens in CONTEXTS:
        flops, kv_bytes = 4 * QUERY_HEADS * HEAD_WIDTH * CHUNK_TOKENS * tokens, DECODE_BATCH * tokens * 4 * HEAD_WIDTH
        prefill_s, decode_s = attention_s(torch, 1, CHUNK_TOKENS, tokens), attention_s(torch, DECODE_BATCH, 1, tokens)
        rows.append([f"{tokens:,}", f"{flops / prefill_s / 1e12:.0f}", f"{kv_bytes / decode_s / 1e9:,.0f}"])
    print_table(["Context", "Prefill attention, TFLOP/s", "Decode attention, GB/s"], rows)
    print_table(["Host to GPU, GB/s", "GPU to host"], [[f"{speed:.1f}" for speed in host_link_gb_s(torch)]])


if __name__ == "__main__":
    main()
