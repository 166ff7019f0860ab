"""Record the experts that a Hugging Face MoE model chooses for some text, as a trace.

Attention is causal, so one forward pass gives the routing that decoding the same text would.
"""

import re

import capturing
import numpy as np
import torch

from mrc import MrcError
from mrc.trace.columns import same_label
from mrc.trace.routing import MOST_LAYERS, Routing

_MODULE = re.compile(r"\.(\d+)\.(?:.*\.)?(experts|router|gate)$")


class Recorder:
    """Takes the ids that reach a layer's experts, or leave its router. Failing those, the top of the router's logits.

    Ids come first, since some routers add a bias to their logits or choose by groups.
    """

    def __init__(self, network: torch.nn.Module, experts: int, top_k: int, tokens: int) -> None:
        self._experts, self._top_k, self._tokens = experts, top_k, tokens
        self._ids: dict[int, torch.Tensor] = {}
        self._by_logits: dict[int, torch.Tensor] = {}
        for name, module in network.named_modules():
            if match := _MODULE.search(name):
                module.register_forward_hook(self._hook(int(match[1]), match[2] == "experts"), with_kwargs=True)

    def _hook(self, layer: int, is_experts: bool):
        def record(_, arguments, keywords, output) -> None:
            outputs = output if isinstance(output, tuple) else (output,)
            for value in filter(torch.is_tensor, (*arguments, *keywords.values()) if is_experts else outputs):
                width = self._experts if value.is_floating_point() else self._top_k
                if value.shape[-1:] != (width,) or value.numel() != self._tokens * width:
                    continue
                if not value.is_floating_point():
                    self._ids[layer] = value.reshape(-1, width)
                elif not is_experts:
                    self._by_logits.setdefault(layer, value.reshape(-1, width).topk(self._top_k).indices)

        return record

    def take(self, prompt_tokens: int) -> Routing:
        found, self._ids, self._by_logits = self._by_logits | self._ids, {}, {}
        if not found:
            raise MrcError("the model has no module named experts, router or gate that shows its choices.")
        layers = np.array(sorted(found))
        # The order within a token means nothing to a cache, and sorted ids compress better.
        choices = np.sort(np.stack([found[layer].cpu().numpy() for layer in layers], axis=1))
        made = Routing.of_array(choices, prompt_tokens)
        return Routing(made.passes, made.positions, made.is_decode, made.tokens, layers[made.layers], made.experts)


def main() -> None:
    parser = capturing.parser(__doc__, tokens=1024)
    parser.add_argument("--prompt-tokens", type=int, default=64, help="how many of them count as prefill")
    arguments = parser.parse_args()
    network, model, sequences = capturing.load(arguments)
    if not model.experts:
        raise MrcError(f"{arguments.model} has no experts.")
    recorder, parts = Recorder(network, model.experts.count, model.experts.top_k, arguments.tokens), []
    for ids in sequences:
        network(ids, use_cache=False)
        parts.append(recorder.take(arguments.prompt_tokens))
    table = Routing.concatenated(parts).table(size_bytes=np.full(MOST_LAYERS, model.expert_bytes))
    capturing.write(table.append_column("model", same_label(model.short_name, len(table))), arguments.output)


if __name__ == "__main__":
    capturing.run(main)
