"""Write the whole segmenter, with its plain backbone, as ONNX."""

import torch
from data import SIDE
from model import Segmenter

import skipless

module = Segmenter()
skipless.load_checkpoint(module, "plain/last.ckpt")
skipless.export_onnx(module, torch.zeros(1, 3, SIDE, SIDE), "segmenter.onnx")
