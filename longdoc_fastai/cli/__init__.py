"""The command line, which parses and shows."""
