"""Warnings that go with a result."""

from typing import Self


class ResultWarning(str):
    """A sentence for people, with a `code` for programs. The wording may change between releases; the code does not."""

    code: str

    def __new__(cls, code: str, text: str) -> Self:
        warning = super().__new__(cls, text)
        warning.code = code
        return warning

    def __reduce__(self) -> tuple[type[Self], tuple[str, str]]:
        return type(self), (self.code, str(self))
