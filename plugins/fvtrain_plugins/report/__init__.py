"""`fvtrain report`: runs as one HTML page with nothing to fetch, and as tables by setting."""
