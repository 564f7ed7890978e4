"""What every rank imports. The fork server imports it once, so that a rank starts in a fraction of a second."""

# ruff: noqa: E402, F401

import gc
import os

# These ranks are on the CPU wherever the tests run. tests/gpu starts its own.
os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
gc.disable()

import pytest
import transformers.models.llama.modeling_llama

import loftshard.api.model
import tests.support.reference
import tests.support.runs
import tests.support.shards
import train.cli

# Starting and closing an engine both collect garbage. Unless the libraries' objects are set aside, each
# collection walks them all for 0.25 s, and the first copies their pages out of the fork server.
gc.freeze()
gc.enable()
