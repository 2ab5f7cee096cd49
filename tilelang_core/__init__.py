"""The backend-agnostic core of TileLang: the tile IR, the shared passes and the plugin contract."""
