"""Plugins that change a family's models or where they start: LoRA, experts, stored weights."""
