"""Writes made-up digits where Lightning's demos or Keras look for MNIST, which the tests cannot download.

digits.py lightning|keras FOLDER
"""

import os
import sys

import numpy as np

random = np.random.RandomState(1)
shapes, labels = random.randint(0, 200, (10, 28, 28), "uint8"), random.randint(0, 10, 60000)
images = shapes[labels] + random.randint(0, 56, (60000, 28, 28), "uint8")
twice = np.arange(64).repeat(2)  # so that each of two ranks is tested on the same digits as one rank is
os.makedirs(sys.argv[2], exist_ok=True)
os.chdir(sys.argv[2])
if sys.argv[1] == "keras":
    np.savez("mnist.npz", x_train=images, y_train=labels, x_test=images[twice], y_test=labels[twice])
else:
    import torch

    torch.save((torch.tensor(images), torch.tensor(labels)), "training.pt")
    torch.save((torch.tensor(images[twice]), torch.tensor(labels[twice])), "test.pt")
