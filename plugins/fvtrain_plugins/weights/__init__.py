"""Weight files, what lies over what, and where a role starts. It holds no plugin."""
