"""The routes that `--enable-rl` adds."""
