"""Plugins that change a family's models: LoRA, and the split into two experts."""
