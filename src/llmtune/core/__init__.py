"""Settings, the console and safe files: what every other package builds on."""
