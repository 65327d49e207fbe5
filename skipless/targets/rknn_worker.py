"""Run by the Python of rknn-toolkit2's own environment, in a folder that holds model.onnx. It imports no skipless."""

import sys
from importlib.metadata import version

import numpy as np
from rknn.api import RKNN

toolkit = RKNN(verbose=True)  # Its estimates are only in its log.
toolkit.config(target_platform=sys.argv[1])
if toolkit.load_onnx("model.onnx") or toolkit.build(do_quantization=False) or toolkit.export_rknn("model.rknn"):
    sys.exit("it could not build the file")
outputs = []
if len(inputs := np.load("inputs.npy")):
    toolkit.init_runtime()
    outputs = [np.concatenate(toolkit.inference([x], data_format="nchw"), None) for x in inputs]
np.savez("outputs.npz", outputs=outputs, version=version("rknn-toolkit2"))
