"""Video Sparse Attention (Zhang et al., arXiv 2505.13389)."""
