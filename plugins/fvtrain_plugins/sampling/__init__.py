"""The one sampler, and what is made of its videos."""
