"""Measurements of stepscope. This file keeps an installed package of the same name from being found first."""
