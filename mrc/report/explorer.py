"""What the sliders of a report say, and the sizes that they stop at."""

from mrc.report.page import TWO_COSTS, distinct
from mrc.results import Row
from mrc.units import BYTE_UNITS


def of_analysis(explorer: Row | None, lru: str) -> Row | None:
    """At the report's own prices they give the table's costs, and its cheapest size."""
    if explorer is None:
        return None
    rows = explorer["curves"]
    points = {name: [row for row in rows if row["policy"] == name] for name in distinct(rows, "policy")}
    points[lru] = [*explorer["points"], *points.get(lru, [])]
    introduction = (
        f"The elastic cost of the table, for a cache in {explorer['tier']}: the GPU time that the work takes, plus "
        "rent, wear and fees."
    )
    return _sliders(explorer, points, "Try other sizes and prices", introduction) | {"table": rows}


def of_fleet(explorer: Row | None, tiers: list[Row]) -> Row | None:
    """They name no cheapest size, since one shared cache is not what a fleet buys."""
    if explorer is None:
        return None
    introduction = (
        f"This is not the fleet, but one LRU cache in {explorer['tier']} that sees all the traffic, at its elastic "
        f"cost. {TWO_COSTS} So it shows where more cache stops paying, and not what the fleet would cost."
    )
    sliders = _sliders(explorer, {"lru": explorer["points"]}, "Try one shared cache", introduction)
    if room_blocks := sum((tier["capacity"] or 0) * tier["instances"] for tier in tiers):
        sliders["start"] = min(explorer["points"], key=lambda point: abs(point["capacity"] - room_blocks))["size"]
    return sliders


def _sliders(explorer: Row, points: dict[str, list[Row]], title: str, introduction: str) -> Row:
    def stops(rows: list[Row]) -> list[Row]:
        """A typed size is looked up by its label, so each names one stop: the last given, which is the table's."""
        by_label = {row["size"]: row for row in {row["capacity_bytes"]: row for row in rows}.values()}
        by_label |= {row["size"]: row for row in rows if "policy" in row}
        return sorted(by_label.values(), key=lambda row: row["capacity_bytes"])

    prices = {
        key: explorer[key] for key in ("tier", "block_bytes", "million_tokens", "usd_per_gpu_hour", "usd_per_gb_month")
    }
    return prices | {
        "title": title,
        "introduction": introduction,
        "policies": [{"name": name, "stops": stops(rows)} for name, rows in points.items()],
        "no_cache": explorer["no_cache"],
        "table": [],
        "start": None,
        "units": BYTE_UNITS,
    }
