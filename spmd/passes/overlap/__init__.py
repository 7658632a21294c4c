"""Moves the Start of a collective earlier, or its Wait later, so that compute runs in between."""
