"""The graph that passes work on, and the tools to read, print, check and match it."""
