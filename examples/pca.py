"""Principal components by `eigh`, and which samples the leading one is most sensitive to."""

import numpy as np

import gradkiln as gk


def principal_components(data):
    """The variances, largest first, and their directions as columns."""
    centred = data - gk.mean(data, axis=0)
    variances, directions = gk.linalg.eigh(centred.T @ centred / (len(data) - 1))
    return variances[::-1], directions[:, ::-1]


def explained_by_first(data):
    variances, _ = principal_components(data)
    return variances[0] / gk.sum(variances)


def make_data():
    generator = np.random.default_rng(0)
    rotation, _ = np.linalg.qr(generator.normal(size=(3, 3)))
    return (generator.normal(size=(500, 3)) * [3.0, 1.0, 0.2]) @ rotation.T


if __name__ == "__main__":
    data = gk.tensor(make_data())
    variances, directions = principal_components(data)
    print("standard deviations:", gk.sqrt(variances).numpy().round(3))
    print("first direction:", directions[:, 0].numpy().round(3))
    share, sensitivity = gk.value_and_grad(explained_by_first)(data)
    print(f"it explains {share:.1%} of the variance")
    print("that share is most sensitive to sample", gk.argmax(gk.linalg.vector_norm(sensitivity, axis=1)).item())
