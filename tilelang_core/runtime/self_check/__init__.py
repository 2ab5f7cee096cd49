"""Tries a target whose instructions have never met hardware on the user's device, before any kernel relies on it."""
