"""A variational autoencoder (Kingma and Welling, 2014) learns MNIST, and then draws a digit of its own."""

import argparse

import gradkiln as gk
import gradkiln.nn.functional as F
from gradkiln import nn, optim

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--data", metavar="DIR", help="folder of the four IDX files (default: the built-in sample)")
parser.add_argument("--epochs", type=int, default=30)
arguments = parser.parse_args()

LATENT = 8


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, 256), nn.ReLU(), nn.Linear(256, 784))

    def forward(self, images):
        mean, log_variance = gk.split(self.encoder(images), 2, axis=1)
        code = gk.random.normal(mean, gk.exp(log_variance / 2))  # Differentiable in both arguments.
        return self.decoder(code), mean, log_variance


def negative_elbo(output, images):
    logits, mean, log_variance = output
    reconstruction = F.binary_cross_entropy_with_logits(logits, images, reduction="sum")
    divergence = gk.sum(mean**2 + gk.exp(log_variance) - 1 - log_variance) / 2
    return (reconstruction + divergence) / len(images)


digits = gk.data.mnist(arguments.data) if arguments.data else gk.data.mnist_sample()
train, test = (part.images.reshape(-1, 784).astype("float32") / 255 for part in digits)

gk.random.seed(0)
model = VAE()
optimizer = optim.Adam(model.parameters(), lr=2e-3)
history = gk.fit(
    model, negative_elbo, optimizer, (train, train), epochs=arguments.epochs, batch_size=100, validation=(test, test)
)

drawing = gk.sigmoid(model.decoder(gk.random.normal(size=LATENT))).reshape(28, 28)
for row in drawing.tolist()[::2]:
    print("".join(" .:*#"[int(pixel * 4.99)] for pixel in row))
print(f"test loss in nats per image: {history['val_loss'][-1]:.1f}")
