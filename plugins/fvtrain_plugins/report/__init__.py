"""`fvtrain report`: runs as one HTML page, with nothing to fetch."""
