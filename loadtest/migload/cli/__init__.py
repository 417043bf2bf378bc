"""The `migload` command. Each module is a thin layer over the package."""
