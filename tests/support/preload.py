"""What every rank imports. The fork server imports it once, so that a launch of ranks takes about a second."""

import os

# These ranks are on the CPU wherever the tests run. tests/gpu starts its own.
os.environ.update(CUDA_VISIBLE_DEVICES="", DS_ACCELERATOR="cpu", OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")

import transformers.models.llama.modeling_llama  # noqa: F401

import loftshard._model  # noqa: F401
import train.trainer  # noqa: F401
