"""The host side: compiling, caching, checking arguments, launching and measuring."""
