"""The command line and the web app, which are thin layers over llmtune's functions."""
