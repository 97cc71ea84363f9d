"""Replaces the arguments in an .npz file by torchaudio's losses and the gradient of their sum."""

import sys

import numpy as np
import torch
from torchaudio.functional import rnnt_loss

with np.load(sys.argv[1]) as stored:
    logits, *targets, blank = map(torch.from_numpy, stored.values())
losses = rnnt_loss(logits.requires_grad_(), *targets, blank=int(blank), reduction="none")
losses.sum().backward()
np.savez(sys.argv[1], losses.detach(), logits.grad)
