"""Record the KV blocks that each head of a Hugging Face RoPE model attends to most, as a trace.

The model runs with full attention. For each of the last tokens, a KV head reads the top-k blocks by the attention that
its query heads give them, and always the block being written. Each sequence is a user, and all decode side by side.
"""

import inspect

import capturing
import numpy as np
import pyarrow as pa
import torch
from transformers import AttentionInterface, AttentionMaskInterface

from mrc import MrcError
from mrc.trace.attention import KvLayout, spread_layers

_NAME = "recorded"


class Recorder:
    """An attention function. It is given queries and keys after their rotation."""

    def __init__(self, decode_tokens: int, block_tokens: int, top_k: int) -> None:
        self._decode_tokens, self._block_tokens, self._top_k = decode_tokens, block_tokens, top_k
        self.layers: tuple[int, ...] = ()
        #: Latent attention stores one vector for all heads, so they read as one.
        self.is_latent = False
        #: By layer: block positions and their shares of attention, each shaped (tokens, heads, top-k).
        self.found: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, module, query, key, value, attention_mask, **keywords):
        if keywords.get("s_aux") is not None or keywords.get("softcap"):
            # Sinks and capped logits are known only to the model's own plain attention.
            plain = getattr(inspect.getmodule(module), "eager_attention_forward", None)
            if plain is None:
                raise MrcError("the model changes its attention in a way that this script cannot follow.")
            places = torch.arange(key.shape[2], device=key.device)
            mask = torch.where(self._is_visible(places, places, keywords), 0, -torch.inf)[None, None]
            result = plain(module, query, key, value, mask.to(query.dtype), **keywords)
        else:
            result = AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **keywords)
        if module.layer_idx in self.layers:
            self.found[module.layer_idx] = self._top_blocks(query[0], key[0], keywords)
        return result

    def _is_visible(self, queries, keys, keywords):
        behind = queries[:, None] - keys
        return (behind >= 0) & (behind < (keywords.get("sliding_window") or len(keys)))

    def _top_blocks(self, query, key, keywords) -> tuple[np.ndarray, np.ndarray]:
        heads, tokens, width = key.shape
        places = torch.arange(tokens, device=key.device)
        last = places[-self._decode_tokens :]
        queries = query[:, last].float().reshape(heads, -1, len(last), width)
        logits = queries @ key.float()[:, None].transpose(-1, -2) * (keywords.get("scaling") or width**-0.5)
        if cap := keywords.get("softcap"):
            logits = torch.tanh(logits / cap) * cap
        shares = logits.masked_fill(~self._is_visible(last, places, keywords), -torch.inf).softmax(-1).mean(1)
        if self.is_latent:
            heads, shares = 1, shares.mean(0, keepdim=True)
        padded = torch.nn.functional.pad(shares, (0, -tokens % self._block_tokens))
        blocks = padded.reshape(heads, len(last), -1, self._block_tokens).sum(-1).transpose(0, 1).cpu().numpy()
        ranked = blocks.copy()
        ranked[np.arange(len(last)), :, last.cpu().numpy() // self._block_tokens] = np.inf
        positions = np.sort(np.argsort(-ranked, kind="stable")[..., : self._top_k])
        is_read = np.take_along_axis(ranked, positions, -1) > 0
        scores = np.take_along_axis(blocks, positions, -1).astype(np.float64).clip(2.0**-20)
        # To the nearest half power of two, which keeps the file small.
        return np.where(is_read, positions, -1), np.exp2(np.rint(np.log2(scores) * 2) / 2)


def main() -> None:
    parser = capturing.parser(__doc__, tokens=8192)
    parser.add_argument("--decode-tokens", type=capturing.positive, default=256, help="how many of them are decoded")
    parser.add_argument("--block-tokens", type=capturing.positive, default=16, help="tokens in a block")
    parser.add_argument("--top-k", type=capturing.positive, default=16, help="blocks that a head reads for a token")
    parser.add_argument("--layers", type=capturing.positive, default=6, help="layers to keep, spread over the model")
    arguments = parser.parse_args()
    prompt_tokens = arguments.tokens - arguments.decode_tokens
    if prompt_tokens < 1:
        raise MrcError("--decode-tokens must be less than --tokens.")
    recorder = Recorder(arguments.decode_tokens, arguments.block_tokens, arguments.top_k)
    AttentionInterface.register(_NAME, recorder)
    AttentionMaskInterface.register(_NAME, AttentionMaskInterface()["sdpa"])
    network, model, sequences = capturing.load(arguments, attn_implementation=_NAME)
    recorder.layers, users = tuple(range(model.layers)), []
    recorder.is_latent = model.latent is not None
    if model.attention_layers == model.layers:
        recorder.layers = spread_layers(model.layers, min(arguments.layers, model.layers))
    for ids in sequences:
        network(ids, use_cache=False)
        users.append(dict(recorder.found))
    if not (seen := sorted(users[0])):
        raise MrcError(f"{arguments.model} does not go through the attention interface of transformers.")
    layers = tuple(seen[place] for place in spread_layers(len(seen), min(arguments.layers, len(seen))))
    positions, scores = (
        np.array([[user[layer][part] for user in users] for layer in layers]).transpose(2, 0, 1, 3, 4)
        for part in (0, 1)
    )
    heads = positions.shape[3]
    block_bytes = arguments.block_tokens * model.kv_bytes_per_token_all_layers // (heads * len(layers))
    layout = KvLayout(model.short_name, len(users), layers, heads, block_bytes)
    blocks = -(-prompt_tokens // arguments.block_tokens)
    pieces = [layout.prefill(user, prompt_tokens, blocks, user * len(layers)) for user in range(len(users))]
    pieces.append(layout.decode(positions, scores, len(users) * len(layers)))
    capturing.write(pa.concat_tables(pieces), arguments.output)


if __name__ == "__main__":
    capturing.run(main)
