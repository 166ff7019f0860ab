"""Numbers as people and spreadsheets spell them."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from mrc.errors import MrcError
from mrc.trace.types import Array

_PLAIN = r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"
_MISSING = r"(?i)^(|null|none|nan|n/?a|-|\\n)$"
_SPACED_THOUSANDS = "^[-+]?\\d{1,3}([ '_\u00a0\u202f\u2019]\\d{3})+([.,]\\d+)?$"
_OTHER_MARK = {".": ",", ",": "."}


def any_match(texts: pa.Array, pattern: str) -> bool:
    return bool(pc.any(pc.match_substring_regex(texts, pattern)).as_py())


def matches(texts: pa.Array, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False))


def is_missing(texts: pa.Array) -> Array:
    return matches(pc.utf8_trim_whitespace(texts).fill_null(""), _MISSING)


def plain_numbers(texts: pa.Array) -> Array | None:
    """The column as floats if all of it is spelled as programs write numbers. Missing values are NaN."""
    try:
        return np.array(texts.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))
    except pa.ArrowException:
        return None


class NumberColumn:
    """Reads one column, batch after batch, and remembers which mark it has shown to be the decimal one."""

    def __init__(self, decimal: str | None, delimiter: str | None, *, is_whole: bool) -> None:
        self._decimal, self._delimiter, self._is_whole = decimal, delimiter, is_whole

    def read(self, texts: pa.Array, describe: Callable[[int], str]) -> Array:
        """Floats, with NaN for a missing value and infinity for one that is no number."""
        numbers = plain_numbers(texts)
        may_group_by_dots = self._decimal == "," or (self._decimal is None and self._delimiter in (";", "\t"))
        if numbers is not None and not (may_group_by_dots and any_match(texts, r"\.")):
            return numbers
        texts = pc.utf8_trim_whitespace(texts)
        unspaced = pc.replace_substring_regex(texts, r"[^-+.,\d]", "")
        texts = pc.if_else(matches(texts, _SPACED_THOUSANDS), unspaced, texts)
        decimal = self._decimal_mark(texts, describe)
        thousands = _OTHER_MARK[decimal]
        is_grouped = matches(
            texts, rf"^[-+]?[1-9]\d{{0,2}}(\{thousands}\d{{2,3}})*\{thousands}\d{{3}}(\{decimal}\d*)?$"
        )
        texts = pc.if_else(is_grouped, pc.replace_substring(texts, thousands, ""), texts)
        is_misgrouped = matches(texts, f"\\{thousands}")
        texts = pc.replace_substring(texts, ",", ".")
        is_number = matches(texts, _PLAIN) & ~is_misgrouped
        read: Any = plain_numbers(pc.if_else(is_number, texts, "inf"))
        return np.where(is_missing(texts), np.nan, read)

    def _decimal_mark(self, texts: pa.Array, describe: Callable[[int], str]) -> str:
        self._decimal = self._decimal or self._shown_decimal_mark(texts)
        if self._decimal:
            return self._decimal
        # Every mark left stands before exactly three digits.
        marked = matches(texts, r"^[-+]?\d+[.,]\d{3}$")
        if not marked.any():
            return "."
        mark = "," if any_match(texts.filter(marked), ",") else "."
        if self._is_whole:
            is_padding = marked.all() and not any_match(texts, r"[.,]\d*[1-9]")
            if not is_padding and (mark == "," or self._delimiter in (";", "\t")):
                return _OTHER_MARK[mark]
        # A program that writes three decimals writes them always, so 950 beside 1.205 hints at thousands.
        may_group = self._delimiter in (";", "\t") and not self._is_whole and any_match(texts, r"^[-+]?\d{1,3}$")
        if (mark == "." and not may_group) or (mark == "," and self._delimiter == ";"):
            return mark
        advice = "Give --decimal , or --decimal ."
        raise MrcError(f"{describe(int(marked.argmax()))} could have a decimal mark or a thousands separator. {advice}")

    @staticmethod
    def _shown_decimal_mark(texts: pa.Array) -> str | None:
        def shown(mark: str) -> int:
            other = _OTHER_MARK[mark]
            cannot_group = rf"\d*\{mark}(\d\d?|\d{{4,}}|\d+[eE][-+]?\d+)|(0|\d{{4,}})\{mark}\d+"
            other_groups = rf"\d{{1,3}}(\{other}\d{{3}})+(\{other}\d{{3}}|\{mark}\d+)"
            return int(matches(texts, rf"^[-+]?({cannot_group}|{other_groups})$").sum())

        dots, commas = shown("."), shown(",")
        return None if dots == commas == 0 else "." if dots >= commas else ","
