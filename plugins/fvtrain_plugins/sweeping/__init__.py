"""`fvtrain sweep`: trains and scores a grid of settings and seeds."""
