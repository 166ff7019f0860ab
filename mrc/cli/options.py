"""Flags that several commands share. Each is the library argument of the same name."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")
html_option = click.option("--html", metavar="FILE", help="Also write a report that opens offline.")
catalog_option = click.option("--catalog", metavar="FILE", help="A TOML file of your own models, GPUs and prices.")

rule_options_but_ttl = together(
    click.option("--block-size", type=int, metavar="N", help="Tokens per block.  [default: the log's, or 64]"),
    click.option("--partial-block", is_flag=True, help="Also cache the last, short block of a request."),
    click.option("--warmup", metavar="W", help="Replay this much without scoring it: 50%, 1000 or 10m."),
    click.option("--retain", metavar="T", help="Evict no entry this soon after its last use while another can go."),
    click.option("--rate", type=float, metavar="N", help="Steps a second, for a trace without times."),
    click.option("--object-size", metavar="SIZE", help="The size of every object, for a trace without sizes."),
    click.option("--seed", type=int, default=0, help="For policies that draw or hash."),
)
rule_options = together(
    click.option("--ttl", metavar="T", help="Drop an entry this long after its last use, such as 5m."),
    rule_options_but_ttl,
)

token_loop_options = together(
    click.option("--phase", default="all", metavar="all|decode|prefill", help="Score only these steps of a model."),
    click.option("--batch", type=int, metavar="N", help="Regroup a trace's decode tokens into batches of N."),
    click.option("--stream-dense", is_flag=True, help="Cache dense layers too, beside the experts."),
    click.option(
        "--context-tokens", type=int, metavar="N", help="KV to keep room for, beside experts.  [default: 8192]"
    ),
)

node_options_but_gpu = together(
    click.option("--model", metavar="NAME", help="A catalog name or a config.json.  [default: llama-3.1-70b]"),
    click.option(
        "--gpus", "--tp", type=int, metavar="N", help="GPUs per node, in tensor parallel.  [default: 8; 1 for experts]"
    ),
    click.option("--kv-dtype", metavar="bf16|fp8|fp4", help="The precision of the KV.  [default: the model's]"),
    click.option("--weight-bits", type=float, metavar="N", help="Bits per weight.  [default: the model's]"),
    click.option("--gpu-price", type=float, metavar="USD", help="Dollars per GPU-hour."),
    catalog_option,
)
node_options = together(
    click.option("--gpu", metavar="NAME", help="From `mrc list gpus`.  [default: h100]"), node_options_but_gpu
)

system_option = click.option("--system", metavar="NAME|FILE", help="From `mrc list systems`, or a TOML file.")
budget_option = click.option(
    "--budget", multiple=True, metavar="CLASS:LIMITS", help="Such as chat:nvme=0.5%,p99=2s. May be repeated."
)
routing_options = together(
    click.option("--nodes", type=int, metavar="N", help="Nodes, each with its own tiers.  [default: 1]"),
    click.option("--router", metavar="NAME", help="From `mrc list routers`.  [default: round-robin]"),
)
scheduler_options = together(
    click.option("--chunk-tokens", type=int, metavar="N", help="Prompt tokens per step.  [default: 8192]"),
    click.option("--max-batch", type=int, metavar="N", help="Running requests per node.  [default: 256]"),
    click.option("--group-delay", metavar="T", help="Serve cached prefixes first, until a request has waited T."),
    click.option("--class-order", metavar="NAMES", help="Separate queues, served in this order of classes."),
    click.option("--prefetch-lead", metavar="T", help="Load a paused conversation into HBM T before it returns."),
    click.option("--timeout", metavar="T", help="Give up on a request that has no first token after T."),
    click.option("--retries", type=int, metavar="N", help="Send it again up to N times."),
    click.option("--draft-tokens", type=int, metavar="N", help="Speculative tokens per decode step."),
    click.option(
        "--step-compute", metavar="T", help="What a step of an object trace takes once its objects are there."
    ),
)
system_options = together(
    system_option,
    routing_options,
    click.option(
        "--tier",
        multiple=True,
        metavar="NAME=SIZE",
        help="From `mrc list tiers`, such as dram=1TiB or nvme=4TiB,write=selective. May be repeated.",
    ),
    click.option("--policy", metavar="NAME", help="The policy of every tier.  [default: lru]"),
    click.option(
        "--write", metavar="write-back|write-through|selective", help="How tiers behind the top one are filled."
    ),
    scheduler_options,
)
