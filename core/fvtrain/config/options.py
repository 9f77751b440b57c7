"""Keep this class near the top: mypy rejects a `class Options(Options)` on any earlier line."""

from pydantic import BaseModel, ConfigDict


class Options(BaseModel):
    """A base for recipe tables. The string below a field is its documentation."""

    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)
