"""Two plugins, as a lab would package them."""
