"""The diffusers pipeline that a causal export carries, and the code that writes it."""
