"""Questions about graphs and traced functions. Nothing here changes one."""
