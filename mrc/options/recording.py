"""Options of the recorder, and of the proxy around it."""

import os
import re
from typing import Any, Self
from urllib.parse import urlsplit

from mrc.errors import MrcError
from mrc.options.kinds import BYTES, OBJECT, SWITCH, Kind, listed, one_of, text
from mrc.options.structs import Option, Options, option

LABELLED = ("tenant", "class", "node", "conversation")
_VARIABLE_START = "MRC_RECORD_"
_MIB = 1 << 20


def _labels(value: Any, name: str) -> dict[str, str]:
    headers = {}
    for item in listed("A=B").read(value, name):
        field, _, header = (part.strip() for part in item.partition("="))
        if not re.fullmatch(r"[\w-]+", header, re.ASCII):
            raise MrcError(f"{name} needs the form FIELD=HEADER, such as tenant=X-Team, not {item!r}.")
        headers[one_of(LABELLED).read(field, f"{name} field")] = header.lower()
    return headers


def _upstream(value: Any, name: str) -> str:
    """No message quotes it, since it may hold a password."""
    try:
        parts = urlsplit(text().read(value, name).strip())
        is_sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_sound = False
    if not is_sound:
        raise MrcError(f"{name} must be a URL that starts with http:// or https://, such as http://127.0.0.1:8000.")
    if "@" in parts.netloc or parts.query or parts.fragment:
        raise MrcError(f"{name} takes no user, password or query. Clients send their own credentials.")
    return str(parts.geturl()).rstrip("/")


def _address(value: Any, name: str) -> tuple[str, int]:
    host, _, port = str(value).strip().rpartition(":")
    if not (port.isdecimal() and int(port) < 2**16):
        raise MrcError(f"{name} must be HOST:PORT or PORT, such as 127.0.0.1:8100, not {value!r}.")
    return host.strip("[]") or "127.0.0.1", int(port)


class RecorderOptions(Options):
    section = "Recording"

    out: Option[str] = option(text("DIR"), "The folder to write, which every command reads.", other_flags=("-o",))
    key: Option[str | None] = option(
        text("FILE"),
        "The secret that keys the hashes, outside that folder. It is made if it is missing.",
        default=None,
        default_text="record.key in your configuration folder",
    )
    label: Option[Any] = option(
        Kind(_labels, "FIELD=HEADER", repeats=True),
        "Take tenant, class, node or conversation from this header of the request or the reply.",
        default=(),
    )
    max_body_bytes: Option[int] = option(
        BYTES,
        "A longer request or reply is passed on unrecorded.",
        alias="max_body",
        default=32 * _MIB,
        default_text="32MiB",
    )
    max_queue_bytes: Option[int] = option(
        BYTES,
        "Drop records while this much waits to be hashed.",
        alias="max_queue",
        default=64 * _MIB,
        default_text="64MiB",
    )
    rotate_bytes: Option[int] = option(
        BYTES,
        "Start a new file at this size, or after an hour.",
        alias="rotate",
        default=64 * _MIB,
        default_text="64MiB",
    )

    @classmethod
    def from_environment(cls, **given: Any) -> Self:
        """For a server that loads the recorder by its name, and so cannot pass it options."""
        found = {name: value for name in cls.declared if (value := os.environ.get(_VARIABLE_START + name.upper()))}
        if "out" not in found | given:
            raise MrcError(f"set {_VARIABLE_START}OUT to the folder that mrc is to record in.")
        return cls(**found | given)


class RecordOptions(RecorderOptions):
    section = "Recording"

    upstream: Option[str] = option(Kind(_upstream, "URL"), "The server to pass requests to.")
    listen: Option[Any] = option(
        Kind(_address, "HOST:PORT"),
        "Where clients connect. Port 0 takes a free one.",
        default=("127.0.0.1", 8100),
        default_text="127.0.0.1:8100",
    )
    stream_usage: Option[bool] = option(
        SWITCH, "Ask for usage in OpenAI-style streams. Clients then get one more chunk.", default=False
    )
    on_listening: Option[Any] = option(OBJECT, "Called with the proxy's URL once it takes requests.", default=None)
    stop: Option[Any] = option(OBJECT, "A threading.Event that ends the recording, as Ctrl-C does.", default=None)
