"""Exports an untrained 784-512-10 network and its training step, for train.c to train with no Python present.

python export.py build
cc -O2 -march=native -Ibuild train.c build/mnist.c -lm -o build/train
build/train FOLDER_OF_UNZIPPED_IDX_FILES 10 build/trained.safetensors
"""

import argparse

import numpy as np

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim

BATCH = 100

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("folder", help="where to write mnist.c and mnist.h")
arguments = parser.parse_args()

gk.random.seed(0)
model = nn.Sequential(nn.Linear(784, 512), nn.Tanh(), nn.Linear(512, 10))
optimizer = optim.SGD(model.parameters(), lr=0.1)


def logits(images):
    """Pixels come as bytes, just as the files have them."""
    return model((images.astype(gk.float32) / 255 - 0.1307) / 0.3081)


def train(images, labels):
    optimizer.zero_grad()
    loss = F.cross_entropy(logits(images), labels.astype(gk.int64))
    loss.backward()
    optimizer.step()
    return {"loss": loss}


def classify(images):
    return {"digits": logits(images).argmax(axis=1).astype(gk.uint8)}


images, labels = np.zeros((BATCH, 784), np.uint8), np.zeros(BATCH, np.uint8)
functions = {"train": (train, images, labels), "classify": (classify, images)}
print(gk.export_c(functions, path=arguments.folder, name="mnist"))
