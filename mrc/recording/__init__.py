"""Recording live traffic without its text: the proxy of `mrc record`, an ASGI middleware and a LiteLLM callback."""

from mrc.recording.middleware import Middleware

__all__ = ["Middleware"]
