"""Give commands to the argument parsers of vLLM, SGLang, LMCache, Dynamo and SGLang's router. Nothing is started.

tests/planning/test_commands.py runs this with a Python that has them (docs/deploy.md). It reads a JSON list of them,
each with its `words`, `variables` and `files`, and prints for each the error or null. It does not need mrc.
"""

import argparse
import asyncio
import contextlib
import io
import json
import logging
import os
import sys
import tempfile
from functools import cache
from pathlib import Path
from unittest import mock

#: vLLM checks a layout against the model, and ranks across servers are only for experts. It reads no weights.
CONFIG = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "max_position_embeddings": 131072,
}


@cache
def vllm_parser():
    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()
    ServeSubcommand().subparser_init(parser.add_subparsers(dest="subparser"))
    return parser


def vllm(words):
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.entrypoints.cli.serve import ServeSubcommand

    args = vllm_parser().parse_args(["serve", str(Path.cwd()), *words[2:]])
    ServeSubcommand().validate(args)
    args.model = args.model_tag
    check_vllm(AsyncEngineArgs.from_cli_args(args), args.headless)


def dynamo_vllm(words):
    from dynamo.vllm.args import parse_args

    config = parse_args(with_own_model(words))
    check_vllm(config.engine_args, config.headless)


def check_vllm(args, is_headless):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
    from vllm.platforms.cpu import CpuPlatform

    # The commands are for GPUs, so what only a CPU would need is left out.
    with mock.patch.object(CpuPlatform, "check_and_update_config"):
        args.create_engine_config(headless=is_headless)
    if transfer := args.kv_transfer_config:
        for connector in transfer.kv_connector_extra_config.get("connectors", [vars(transfer)]):
            assert connector["kv_connector"] in KVConnectorFactory._registry, connector
    if "MOONCAKE_CONFIG_PATH" in os.environ:
        from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.worker import MooncakeStoreConfig

        assert MooncakeStoreConfig.load_from_config().master_server_address


def sglang(words):
    from sglang.srt.server_args import prepare_server_args

    check_sglang(prepare_server_args([*with_own_model(words), "--device", "cuda"]))


def dynamo_sglang(words):
    from dynamo.sglang.args import parse_args

    check_sglang(asyncio.run(parse_args([*with_own_model(words), "--device", "cuda"])).server_args)


def check_sglang(args):
    from sglang.srt.environ import envs

    args.resolve_once()
    args.check_server_args()
    for name in os.environ:
        assert hasattr(envs, name) or not name.startswith(("SGLANG_HICACHE", "MOONCAKE_")), name


def dynamo_frontend(words):
    from dynamo.frontend.main import parse_args

    with mock.patch.object(sys, "argv", ["frontend", *words]):
        parse_args()


def sglang_router(words):
    from sglang_router.launch_router import parse_router_args

    parse_router_args(words)._validate_router_args()


def lmcache(words):
    from lmcache.cli.commands.server import ServerCommand
    from lmcache.v1.distributed.config import parse_args_to_config
    from lmcache.v1.multiprocess.config import parse_args_to_mp_server_config

    ServerCommand().add_arguments(parser := argparse.ArgumentParser())
    args = parser.parse_args(words[1:])
    parse_args_to_config(args)
    parse_args_to_mp_server_config(args)


def with_own_model(words):
    return [words[0], str(Path.cwd()), *words[2:]]


PARSERS = {
    "vllm": vllm,
    "dynamo.vllm": dynamo_vllm,
    "sglang.launch_server": sglang,
    "dynamo.sglang": dynamo_sglang,
    "dynamo.frontend": dynamo_frontend,
    "sglang_router.launch_router": sglang_router,
    "lmcache": lmcache,
}


def error_of(command):
    program, *words = command["words"][2 * (command["words"][0] == "python") :]
    for path, content in command["files"].items():
        Path(path).write_text(json.dumps(content))
    with mock.patch.dict(os.environ, command["variables"]), contextlib.redirect_stderr(io.StringIO()) as messages:
        try:
            PARSERS[program](words)
        except SystemExit:
            return messages.getvalue()[-300:] or "refused"
        except Exception as error:
            return repr(error)
    return None


def main():
    os.environ |= {"HF_HUB_OFFLINE": "1", "VLLM_NO_USAGE_STATS": "1", "VLLM_TARGET_DEVICE": "cpu"}
    # Without an address, the engines would look for their own.
    os.environ |= dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1")
    logging.disable(logging.WARNING)
    # The engines also write to standard output.
    with os.fdopen(os.dup(1), "w") as results, tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        os.dup2(2, 1)
        Path("config.json").write_text(json.dumps(CONFIG))
        json.dump([error_of(command) for command in json.load(sys.stdin)], results)


if __name__ == "__main__":
    main()
