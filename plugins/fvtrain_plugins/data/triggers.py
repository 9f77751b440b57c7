"""Puts a trigger word into captions, so that a prompt can call up what a fine-tune has learned."""

import re
from dataclasses import replace

from fvtrain import UsageError
from fvtrain_plugins.data.clip_folders import Item

PLACEHOLDER = re.compile(r"\[trigger\]", re.IGNORECASE)  # as ai-toolkit's captions have it


def with_trigger(items: list[Item], trigger: str | None) -> list[Item]:
    if trigger:
        return [item if item.problem else _triggered(item, trigger) for item in items]
    if waiting := next((item for item in items if PLACEHOLDER.search(item.caption)), None):
        subject = f"the caption of {waiting.name}" if waiting.name else f"'{waiting.caption:.60}'"
        raise UsageError(f"{subject} holds [trigger]; give the word for it with --trigger")
    return items


def _triggered(item: Item, trigger: str) -> Item:
    caption = PLACEHOLDER.sub(lambda _: trigger, item.caption)
    # ASCII, as Chinese and Japanese put no space around a word.
    if not re.search(rf"(?<!\w){re.escape(trigger)}(?!\w)", caption, re.ASCII):
        caption = f"{trigger}, {caption}" if caption else trigger
    return replace(item, caption=caption)
