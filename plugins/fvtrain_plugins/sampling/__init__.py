"""The student's sampler as a plugin, and videos from a trained model."""
