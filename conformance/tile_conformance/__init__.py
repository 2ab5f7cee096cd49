"""The suite that every TileLang target must pass. Its interface is the `tile-conformance` command."""
