"""Options that change a recipe."""

from typing import Any

from mrc.errors import MrcError
from mrc.options.kinds import as_given, number, text, whole
from mrc.options.structs import Option, Options, option

FACTOR = number(1e-6, 10**9)
ANY_SEED = whole(0, 2**63 - 1)


class RecipeScaleOptions(Options):
    section = "Recipes"

    requests: Option[int | None] = option(whole(1, 10**12), "Stop after this many requests or accesses.", default=None)
    duration: Option[Any] = option(as_given("T"), "Stop after this long, such as 90m or 7d.", default=None)
    users: Option[float | None] = option(FACTOR, "Multiply the traffic.", default=None)
    context: Option[float | None] = option(FACTOR, "Multiply prompt lengths and the context limit.", default=None)
    set: Option[Any] = option(
        as_given("KEY=VALUE", repeats=True), "Change any key of the recipe, such as pause_share=0.2.", default=()
    )


class RecipeOptions(RecipeScaleOptions):
    section = "Recipes"

    seed: Option[int | None] = option(
        ANY_SEED, "The same seed gives the same trace.", default=None, default_text="the recipe's, or 0"
    )
    rate: Option[float | None] = option(FACTOR, "Scale the traffic to X requests a second on average.", default=None)
    arrivals: Option[Any] = option(as_given("RECIPE"), "Vary the rate as another recipe does.", default=None)
    model: Option[str | None] = option(text(), "For moe and decode: a catalog name or a config.json.", default=None)

    def check(self) -> None:
        super().check()
        if self.requests is not None and self.duration is not None:
            raise MrcError("give --requests or --duration, not both. --rate and --users change how the two relate.")
        if self.users is not None and self.rate is not None:
            raise MrcError("give --users or --rate, not both: each scales the traffic.")
