"""What a transformer block does between its matrix products, in three forms with one result.

`plain` is the definition. `fused` is for a GPU, and `on_cpu` for a CPU in fp32.
"""
