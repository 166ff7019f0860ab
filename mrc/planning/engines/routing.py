"""The router in front of the replicas: Dynamo 1.6.1's frontend, or SGLang's (sglang-router 0.3.2)."""

from dataclasses import dataclass

from mrc.fleet.layout import Layout
from mrc.fleet.loop.params import RouterParams
from mrc.planning import offered
from mrc.planning.engines.replicas import Process, Replicas
from mrc.planning.engines.shell import Words, at, flags, line

HTTP_PORT, BOOTSTRAP_PORT, EVENTS_PORT = 8100, 8998, 20080
_ETCD_PORT, _ROUTER_PORT = 2379, 8000
_DYNAMO_MODES = {"kv-aware": "kv", "round-robin": "round-robin", "random": "random"}
_DYNAMO_MODES |= dict.fromkeys(("least-loaded", "sticky"), "least-loaded")
_SGLANG_POLICIES = {"cache-aware": "cache_aware", "round-robin": "round_robin", "random": "random"}
#: The simulation never forgets a conversation.
_SESSION_S = 7 * 86400
#: SGLang's router counts its history in characters.
_CHARACTERS_A_TOKEN = 4


@dataclass(frozen=True)
class Routing:
    sides: list[Replicas]
    #: For each side. Empty if there is nothing to choose.
    routers: list[RouterParams]
    lacks: list[str]

    @classmethod
    def of(cls, layout: Layout, sides: list[Replicas]) -> "Routing":
        """Where the simulated router cannot be started, `kv-aware` stands in."""
        params = layout.params
        if not params.decode and params.ranks == 1:
            return cls(sides, [], [])
        routers = [side.router for side in (params, params.decode) if side]
        names, ranks = {router.name for router in routers}, max(side.ranks for side in sides)
        reached = offered.routers(sides[0].engine, attention_ranks=ranks, is_disaggregated=len(sides) > 1)
        if "cache-aware" in names and "cache-aware" in reached and names <= set(_SGLANG_POLICIES):
            return cls(sides, routers, [])
        lacks = [f"{name} routing here (kv-aware stands in)" for name in sorted(names - set(_DYNAMO_MODES))]
        return cls(sides, [each if each.name in _DYNAMO_MODES else RouterParams("kv-aware") for each in routers], lacks)

    @property
    def is_by_url(self) -> bool:
        """SGLang's router calls plain servers. Dynamo finds only its own workers."""
        return any(router.name == "cache-aware" for router in self.routers)

    @property
    def is_dynamo(self) -> bool:
        return bool(self.routers) and not self.is_by_url

    def needs_events(self, side: Replicas) -> bool:
        return self.is_dynamo and side is self.sides[0] and self.routers[0].name == "kv-aware"

    def listening(self, side: Replicas, process: Process) -> Words:
        return flags(host=side.address(), port=process.port(HTTP_PORT)) * self.is_by_url

    @property
    def variables(self) -> dict[str, object]:
        """By which Dynamo's processes find each other."""
        if not self.is_dynamo:
            return {}
        side = self.sides[0]
        return {"ETCD_ENDPOINTS": self._etcd} if side.fleet_servers > 1 else {"DYN_DISCOVERY_BACKEND": "file"}

    def worker_flags(self, side: Replicas) -> Words:
        """The frontend has the rule of the replicas that prefill. Those that decode announce theirs if it differs."""
        own = self._dynamo_flags(-1) if self.is_dynamo and side.role == "decode" else []
        return own if own and own != self._dynamo_flags(0) else []

    def before(self) -> list[str]:
        urls = flags(listen_client_urls=self._etcd, advertise_client_urls=self._etcd)
        return [line(["etcd", *urls])] * ("ETCD_ENDPOINTS" in self.variables)

    def after(self) -> list[str]:
        if not self.routers:
            return []
        if self.is_by_url:
            return [line(["python", "-m", "sglang_router.launch_router", *self._sglang_flags()])]
        return [line(["python", "-m", "dynamo.frontend", *self._dynamo_flags(0)], self.variables)]

    def notes(self) -> list[str]:
        names = {router.name for router in self.routers}
        notes = [f"Clients call port {_ROUTER_PORT} of server 1."] * bool(names)
        notes += ["They must name each conversation in the header X-Dynamo-Session-ID."] * ("sticky" in names)
        for side, router in zip(self.sides, self.routers, strict=False):
            if self.is_dynamo and side.ranks > 1 and router.name != "kv-aware":
                is_by_load = _DYNAMO_MODES[router.name] == "least-loaded"
                notes += ["Dynamo counts an attention rank's load in tokens, not requests."] * is_by_load
                notes += ["Dynamo picks the replica, and the engine the attention rank."] * (not is_by_load)
        return notes

    @property
    def _etcd(self) -> str:
        return at(self.sides[0].address(1), _ETCD_PORT, "http")

    def _dynamo_flags(self, position: int) -> Words:
        side, router = self.sides[position], self.routers[position]
        mode = _DYNAMO_MODES[router.name]
        # Only the KV router sees attention ranks.
        is_by_load = mode == "least-loaded" and side.ranks > 1
        words = flags(router_mode="kv" if is_by_load else mode, load_aware=is_by_load)
        if router.name == "kv-aware":
            dram = self.sides[0].tiers.get("dram")
            words += flags(
                router_prefill_load_scale=router.prefill_scale if router.prefill_scale != 1 else None,
                router_host_cache_hit_weight=dram.params.router_credit if dram else None,
            )
        return words + flags(router_session_affinity_ttl_secs=_SESSION_S) * (router.name == "sticky")

    def _sglang_flags(self) -> Words:
        rule = next(router for router in self.routers if router.name == "cache-aware")
        words = flags(
            policy="cache_aware",
            port=_ROUTER_PORT,
            cache_threshold=rule.match_share,
            balance_abs_threshold=rule.load_gap,
            balance_rel_threshold=rule.load_ratio,
            max_tree_size=_CHARACTERS_A_TOKEN * rule.history_tokens,
        )
        if len(self.sides) == 1:
            return [*words, "--worker-urls", *(url for url, _ in _urls(self.sides[0]))]
        prefill, decode = (_SGLANG_POLICIES[router.name] for router in self.routers)
        words += flags(pd_disaggregation=True, prefill_policy=prefill, decode_policy=decode)
        for url, process in _urls(self.sides[0]):
            words += ["--prefill", url, str(process.port(BOOTSTRAP_PORT))]
        return words + [word for url, _ in _urls(self.sides[1]) for word in ("--decode", url)]


def _urls(side: Replicas) -> list[tuple[str, Process]]:
    """One for each attention rank."""
    return [
        (at(side.address(process.server), process.port(HTTP_PORT) + rank, "http"), process)
        for process in side.processes
        if process.part % side.rank_parts == 0
        for rank in range(max(1, side.ranks // side.parts))
    ]
