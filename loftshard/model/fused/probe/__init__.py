"""Work out a layer's recipe by running its stock code on stubs, and prove that the recipe computes the same.

Families that differ by one scale or clamp share every module name, so no name is trusted.
"""
