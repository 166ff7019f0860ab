"""The checkpoint that an engine is to load."""

from pathlib import Path

from mrc.catalog.huggingface.hub import HUB_NAME
from mrc.catalog.lookup import plain_name
from mrc.fleet.layout import Layout
from mrc.planning.engines.shell import variable

#: For each model of the catalog, by its publisher.
_PUBLISHED = {
    "meta-llama": "Llama-2-70b-chat-hf Llama-3.1-8B-Instruct Llama-3.1-70B-Instruct Llama-3.1-405B-Instruct",
    "Qwen": "Qwen2.5-72B-Instruct Qwen3-32B Qwen3-32B-FP8 Qwen3-30B-A3B Qwen3-235B-A22B Qwen3-235B-A22B-FP8 "
    "Qwen3.5-35B-A3B Qwen3.5-397B-A17B",
    "mistralai": "Mixtral-8x7B-Instruct-v0.1",
    "allenai": "OLMoE-1B-7B-0924-Instruct",
    "deepseek-ai": "DeepSeek-V3 DeepSeek-R1 DeepSeek-V3.1",
    "moonshotai": "Kimi-K2-Instruct Kimi-K2.5",
    "openai": "gpt-oss-120b gpt-oss-20b",
    "google": "gemma-3-27b-it",
    "ibm-granite": "granite-3.1-1b-a400m-instruct",
    "HuggingFaceTB": "SmolLM2-135M-Instruct",
    "MiniMaxAI": "MiniMax-M2.5",
    "zai-org": "GLM-5 GLM-5-FP8",
    "nvidia": "Llama-3.1-8B-Instruct-FP8 Llama-3.1-70B-Instruct-FP8 Qwen3-32B-NVFP4 DeepSeek-R1-NVFP4 "
    "DeepSeek-V3.1-NVFP4 Kimi-K2.5-NVFP4 MiniMax-M2.5-NVFP4 Qwen3.5-397B-A17B-NVFP4 GLM-5-NVFP4",
}
_HUB_NAMES = [f"{publisher}/{name}" for publisher, names in _PUBLISHED.items() for name in names.split()]
_WITH_OWN_CODE = ("kimi", "minimax")


def checkpoint_of(layout: Layout) -> tuple[str, list[str]]:
    """Its name or folder, and notes on it."""
    model, bits = layout.node.model, layout.system.weight_bits
    name = None if bits else _known_name(layout.system.model or model.name, model.name)
    notes = [f"Set MODEL to a checkpoint of {model.short_name}{f' with {bits:g}-bit weights' if bits else ''}."]
    own_code = ["The checkpoint may bring code of its own. If you trust it, add the engine's flag for remote code."]
    has_own_code = any(family in model.short_name.lower() for family in _WITH_OWN_CODE)
    return name or variable("MODEL"), notes * (not name) + own_code * has_own_code


def _known_name(given: str, found: str) -> str | None:
    """`found` is the catalog's name for what was `given`, or the path of its config."""
    if found.lower().endswith(".json"):
        folder = Path(found).absolute().parent
        return str(folder) if any(folder.glob("*.safetensors")) else None
    if HUB_NAME.fullmatch(given) and given.lower() not in map(str.lower, _HUB_NAMES):
        return given
    # A name such as Qwen3-30B-A3B-Instruct-2507 has the sizes of an entry, but is another checkpoint.
    return next((name for name in _HUB_NAMES if given.lower() in _short_forms(name.lower())), None)


def _short_forms(name: str) -> tuple[str, ...]:
    short = name.partition("/")[2]
    return name, short, plain_name(short)
