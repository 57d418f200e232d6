"""Divides a capture into steps: by its markers, or else by what repeats in it."""
