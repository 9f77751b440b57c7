"""The Wan family, on the modules of diffusers."""
