"""LTX-Video (HaCohen et al., arXiv 2501.00103) as a model family, on diffusers' modules."""
