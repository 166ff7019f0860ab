import pytest

from tests.recording.servers import Proxy, StandIn


@pytest.fixture
def upstream():
    server = StandIn()
    yield server
    server.close()


@pytest.fixture
def start(upstream, tmp_path):
    started = []

    def start_proxy(url=upstream.url, **options):
        started.append(Proxy(url, tmp_path, **options))
        return started[-1]

    yield start_proxy
    for proxy in started:
        proxy.stop()
