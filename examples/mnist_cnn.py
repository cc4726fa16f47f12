"""A convolutional network reads MNIST digits, trained by gk.fit. It also runs under `mpiexec`, with --distributed."""

import argparse

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", metavar="DIR", help="folder of the four IDX files (default: the built-in sample)")
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--checkpoint", metavar="FILE", help="save here after each epoch, and resume if it exists")
parser.add_argument("--distributed", action="store_true")
arguments = parser.parse_args()

digits = gk.data.mnist(arguments.data) if arguments.data else gk.data.mnist_sample()
train, test = digits.standardized((1, 28, 28))

gk.random.seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 16, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Conv2d(16, 32, 3, padding=1),
    nn.ReLU(),
    nn.MaxPool2d(2),
    nn.Flatten(),
    nn.Linear(32 * 7 * 7, 128),
    nn.ReLU(),
    nn.Dropout(0.25),
    nn.Linear(128, 10),
)
optimizer = optim.Adam(model.parameters(), lr=2e-3)

# The test set is only reported: the number of epochs is fixed, and nothing is chosen by it.
history = gk.fit(
    model,
    F.cross_entropy,
    optimizer,
    train,
    epochs=arguments.epochs,
    batch_size=50,
    validation=test,
    metrics="accuracy",
    scheduler=optim.lr_scheduler.CosineAnnealingLR(optimizer, arguments.epochs),
    checkpoint=arguments.checkpoint,
    distributed=arguments.distributed,
)
report = gk.distributed.print if arguments.distributed else print
if history.epochs:
    report(f"test accuracy: {history['val_accuracy'][-1]:.4f}")
