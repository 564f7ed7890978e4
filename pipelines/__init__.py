"""Recipes for `prep run`."""
