"""`fvtrain play`: a page on which the keys steer a causal model."""
