"""Training objectives. The model gives per-token log-probabilities, and an objective turns them into a loss.

`--help` lists their options, so these modules import torch only inside functions.
"""
