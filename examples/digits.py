"""scikit-learn's 8x8 handwritten digits, as the plain dataset that all three examples share."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split


class Digits:
    """No base class is needed: `__len__` and `__getitem__` make a dataset."""

    def __init__(self, images, labels):
        self.images = images
        self.labels = labels

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        # feedline seeds np.random for each batch, so any worker count gives the same draws.
        image = self.images[index]
        if np.random.random() < 0.3:
            top, left = np.random.randint(3, size=2)
            image = np.pad(image, 1)[top : top + 8, left : left + 8]
        image = image + np.random.normal(0, 0.05, image.shape)
        return image.astype(np.float32).ravel(), self.labels[index]


def load():
    """The augmented training set, and the held-out images and labels."""
    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        (digits.images / 16).astype(np.float32), digits.target, test_size=0.2, random_state=0
    )
    return Digits(images, labels), test_images.reshape(-1, 64), test_labels
