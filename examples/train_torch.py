"""Train a digit classifier in PyTorch, and show what the tuner chose. `make demo` runs this."""

import digits
import torch
from torch import nn

import feedline


def main():
    dataset, test_images, test_labels = digits.load()
    loader = feedline.DataLoader(
        dataset, batch_size=64, shuffle=True, framework="torch", seed=0, progress=True
    )

    torch.manual_seed(0)
    torch.set_num_threads(1)  # A model this small only loses time to threads.
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(15):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()

    print(loader.report())
    guesses = model(torch.from_numpy(test_images)).argmax(1).numpy()
    print(f"Held-out accuracy: {(guesses == test_labels).mean():.1%}")


if __name__ == "__main__":
    main()
