"""The Apple backend of TileLang: Metal Shading Language 3.1, built and launched through torch."""
