"""Shows a plan's changes to a recipe as a user would type them. It needs no torch."""


def as_flags(overrides: list[str]) -> str:
    return " ".join(f"--set {override}" for override in overrides)
