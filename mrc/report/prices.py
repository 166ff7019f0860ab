"""What a report says of the three prices, and of who owes what."""

from collections.abc import Mapping, Sequence
from typing import Any

from mrc.report.formats import spoken, usd
from mrc.report.page import Headline, counted
from mrc.report.tables import Column, PageTable
from mrc.results import Row, ratio

_KINDS = {"cached_input": "cached input", "input": "input", "output": "output"}
_NAMES_SHOWN = 12


def say_prices(prices: Mapping[str, Any], tokens: Mapping[str, Any]) -> list[str]:
    if prices["input"] is None:
        return []
    text = ", ".join(f"{usd(prices[kind])} {name}" for kind, name in _KINDS.items() if tokens[kind])
    is_dearer = tokens["input"] and prices["cached_input"] > prices["input"]
    why = " Cached input is dearer than input, as few hits bear the cost of the caches." if is_dearer else ""
    return [f"Prices per million tokens: {text}.{why}"]


def provisioned_cost(fleet: Mapping[str, Any]) -> list[Headline]:
    if fleet["usd_per_month"] is None:
        return []
    per_token = f"{usd(fleet['usd_per_mtok'])} per million tokens" * (fleet["usd_per_mtok"] is not None)
    return [Headline("Provisioned cost", f"{usd(fleet['usd_per_month'])} a month", per_token)]


def price_table(prices: Mapping[str, Any], tokens: Mapping[str, Any], usd_per_month: float | None) -> PageTable:
    paid_usd = {kind: prices[kind] * tokens[kind] / 1e6 for kind in _KINDS if tokens[kind] and prices[kind] is not None}
    rows = []
    for kind, part_usd in paid_usd.items():
        share = ratio(part_usd, sum(paid_usd.values()))
        row = {"kind": _KINDS[kind], "tokens": tokens[kind], "usd_per_mtok": prices[kind], "usd": part_usd}
        rows.append(row | {"usd_per_month": usd_per_month and share and usd_per_month * share, "share": share})
    columns: list[Column] = ["kind", ("Tokens", "tokens", spoken), "usd_per_mtok", "usd_per_month", "share"]
    return PageTable.of("Prices", rows, columns, note="The provisioned cost, split as a provider would quote it.")


def bill_tables(by_tenant: Sequence[Mapping[str, Any]], by_class: Sequence[Mapping[str, Any]]) -> list[PageTable]:
    return [_bill_table(by_tenant, "tenant", "tenants"), _bill_table(by_class, "class", "classes")]


def _bill_table(bill: Sequence[Mapping[str, Any]], one: str, several: str) -> PageTable:
    """The dearest, and the rest as one row. The download has them all."""
    named = (f"(no {one})" if row["name"] is None else row["name"] for row in bill)
    rows: list[Row] = [{**row, "name": name} for row, name in zip(bill, named, strict=True) if len(bill) > 1]
    shown = list(rows)
    if len(rest := shown[_NAMES_SHOWN:]) > 1:
        sums = {key: sum(row[key] for row in rest) for key in rest[0] if key != "name" and rest[0][key] is not None}
        shown[_NAMES_SHOWN:] = [sums | {"name": f"({counted(len(rest), one, f'other {several}')})"}]
    columns: list[Column] = [(one.capitalize(), "name"), "requests"]
    columns += [(name.capitalize(), f"{kind}_tokens", spoken) for kind, name in _KINDS.items()]
    return PageTable.of(f"Bill by {one}", shown, [*columns, "usd_per_month", "share"], whole=rows)
