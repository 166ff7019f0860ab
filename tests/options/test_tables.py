import re
from typing import Annotated, Literal

import msgspec
import pytest

from mrc import MrcError
from mrc.options.tables import checked


class Settings(msgspec.Struct):
    name: str
    share: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0
    ways: Annotated[int, msgspec.Meta(gt=0)] = 1
    write: Literal["write-back", "write-through"] = "write-back"
    ttl_s: float = 0


def test_values_may_be_text_as_flags_give_them():
    read = checked({"Name": "a", "share": "50%", "ways": "2", "ttl": "5m"}, Settings, "here")
    assert read == Settings("a", 0.5, 2, "write-back", 300)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "here: name is missing"),
        ({"name": "a", "shar": 1}, "Did you mean 'share'?"),
        ({"name": "a", "share": "1.5"}, "here: share = 1.5 is impossible: it must be from 0 to 1."),
        ({"name": "a", "share": "half"}, "here: share must be a number"),
        ({"name": "a", "ways": 0}, "here: ways: "),
        ({"name": "a", "write": "write-bak"}, "Did you mean 'write-back'?"),
    ],
)
def test_a_refusal_names_the_key_and_what_would_be_valid(table, message):
    with pytest.raises(MrcError, match=re.escape(message)):
        checked(table, Settings, "here")
