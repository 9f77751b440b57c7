"""What a model family, a codec and a data source provide, and the hooks that tools call."""
