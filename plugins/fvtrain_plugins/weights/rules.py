"""The rules by which weight files are read. Only `migrations.py` switches any of them off."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple


class Rules(NamedTuple):
    nested_entries: bool = True  # read a .pt's NAME_lora entries, and refuse other nested weights
    named_formats: bool = True  # heed the quantisation that a file names, such as MXFP8
    expert_adapters: bool = True  # give each expert its own adapter from a folder
    foreign_configs: bool = True  # heed other trainers' adapter configs, and refuse LoRA variants


CURRENT_RULES = Rules()
RULES = ContextVar("rules", default=CURRENT_RULES)


@contextmanager
def reading_by(rules: Rules) -> Iterator[None]:
    token = RULES.set(rules)
    try:
        yield
    finally:
        RULES.reset(token)
