"""Train a digit classifier in PaddlePaddle."""

import digits
import paddle
from paddle import nn

import feedline


def main():
    dataset, test_images, test_labels = digits.load()
    loader = feedline.DataLoader(dataset, batch_size=64, shuffle=True, framework="paddle", seed=0)

    paddle.seed(0)
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 10))
    optimizer = paddle.optimizer.Adam(0.01, parameters=model.parameters())
    for _ in range(15):
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.clear_grad()
            loss.backward()
            optimizer.step()

    print(loader.report())
    guesses = model(paddle.to_tensor(test_images)).argmax(1).numpy()
    print(f"Held-out accuracy: {(guesses == test_labels).mean():.1%}")


if __name__ == "__main__":
    main()
