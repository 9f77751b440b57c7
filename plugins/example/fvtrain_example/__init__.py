"""A few plugins, as a lab would package them."""
