"""How plugins find each other."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Service(str, Generic[T]):
    """A name for `provides` and `needs` that also says what `run.get` returns for it.

    `JUDGE = Service[Judge]("judge")`. Being a string, it is the same key as "judge".
    """

    __slots__ = ()
