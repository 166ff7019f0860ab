"""The formats that mrc reads. Each is a `Reader` subclass in `formats`, and a line here."""

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from mrc.ingest.job import Reader


@dataclass(frozen=True)
class Format:
    name: str
    #: The kind of trace that it gives.
    kind: Literal["prefix", "object", "either"]
    #: `module.Class` under `mrc.ingest.formats`, imported only when a file might be in this format.
    home: str
    summary: str

    def reader(self) -> "type[Reader]":
        module, _, name = self.home.partition(".")
        reader: type[Reader] = getattr(import_module(f"mrc.ingest.formats.{module}"), name)
        return reader


#: A file is in the first format that matches it, so the specific come before the general.
FORMATS = {
    entry.name: entry
    for entry in (
        Format("mrc", "either", "native.Native", "mrc's own Parquet traces"),
        Format("lcs", "object", "binary.Lcs", "libCacheSim's lcs binary traces, versions 1 to 8"),
        Format("oracleGeneral", "object", "binary.OracleGeneral", "libCacheSim's oracleGeneral binary traces"),
        Format("vscsi", "object", "binary.Vscsi", "VMware vscsi block traces, versions 1 and 2"),
        Format("npy", "object", "routed.RoutingArray", "NumPy arrays of expert routing: (tokens, layers, top-k)"),
        Format("cache2k", "object", "binary.Cache2k", "cache2k benchmark traces: big-endian 32-bit keys"),
        # Server logs come before the formats that are told by their records, since a log may quote any JSON.
        Format("vllm", "prefix", "vllm.VllmLog", "vLLM server logs with --enable-log-requests, old and new"),
        Format("sglang", "prefix", "sglang.SglangLog", "SGLang server logs with --log-requests, JSON or text"),
        Format(
            "routed-experts", "object", "routed_experts.RoutedExperts", "vLLM and SGLang responses with routed_experts"
        ),
        Format("topk", "object", "topk.TopKRows", "rows of token_idx, layer and topk_ids: the experts a token chose"),
        Format("weka", "prefix", "weka.Weka", "WEKA kv-cache-tester conversations: a file, a folder or an archive"),
        Format("dynamo", "prefix", "dynamo.Dynamo", "NVIDIA Dynamo request traces"),
        Format("ragpulse", "prefix", "ragpulse.RagPulse", "RAGPulse traces, with their files of chunk lengths"),
        Format("bailian", "prefix", "mooncake.Bailian", "Qwen-Bailian usage traces"),
        Format("lmcache", "prefix", "mooncake.LmCache", "LMCache lookup hash logs"),
        Format("mooncake", "prefix", "mooncake.Mooncake", "Mooncake JSONL, and any rows of lengths and block hashes"),
        Format("otel", "prefix", "otel.Otel", "OpenTelemetry GenAI spans: OTLP JSON, Tempo, Jaeger or SDK exports"),
        Format("litellm", "prefix", "litellm.LiteLlm", "LiteLLM logging payloads and spend logs"),
        Format("sharegpt", "prefix", "sharegpt.ShareGpt", "ShareGPT: whole conversations, one request a turn"),
        Format("anthropic", "prefix", "api.Anthropic", "Anthropic Messages requests, responses and batches"),
        Format("openai", "prefix", "api.OpenAi", "OpenAI chat, completion and Responses calls, and batch files"),
        Format("tokens", "prefix", "rows.TokenRows", "rows with a list of token ids"),
        Format("prompts", "prefix", "rows.PromptRows", "rows with the text of a prompt"),
        Format("azure", "prefix", "lengths.Azure", "Azure LLM inference traces: lengths only"),
        Format("burstgpt", "prefix", "lengths.BurstGpt", "BurstGPT: lengths, and sessions in later releases"),
        Format("lengths", "prefix", "lengths.Lengths", "any rows of input and output token counts"),
        Format("routes", "object", "routes.Routes", "BigMoeOnEdge route traces: the experts that each token chose"),
        Format("twitter", "object", "key_value.Twitter", "Twitter's cache traces in their original CSV"),
        Format("meta", "object", "key_value.Meta", "Meta's CacheLib key-value and CDN traces"),
        Format(
            "table", "object", "table.KeyTable", "CSV, Parquet or JSON rows with a key column, or --column key=NAME"
        ),
        Format("keys", "object", "table.KeyList", "one key a line"),
    )
}
