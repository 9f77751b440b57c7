"""Files, signals and the terminal: what every command needs of the operating system."""
