"""The GAN term: a head on a denoiser's hidden states, beside DMD."""
