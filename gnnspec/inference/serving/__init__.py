"""The HTTP server of `gnnspec serve`."""
