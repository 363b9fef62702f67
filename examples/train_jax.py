"""Train a digit classifier in JAX."""

import digits
import jax
import jax.numpy as jnp

import feedline


def predict(params, images):
    hidden = jax.nn.relu(images @ params["w1"] + params["b1"])
    return hidden @ params["w2"] + params["b2"]


def loss(params, images, labels):
    scores = jax.nn.log_softmax(predict(params, images))
    return -jnp.take_along_axis(scores, labels[:, None], axis=1).mean()


@jax.jit
def step(params, velocity, images, labels):
    gradients = jax.grad(loss)(params, images, labels)
    velocity = jax.tree.map(lambda v, g: 0.9 * v + g, velocity, gradients)
    return jax.tree.map(lambda p, v: p - 0.1 * v, params, velocity), velocity


def main():
    dataset, test_images, test_labels = digits.load()
    loader = feedline.DataLoader(dataset, batch_size=64, shuffle=True, framework="jax", seed=0)

    first, second = jax.random.split(jax.random.key(0))
    weights = jax.nn.initializers.he_normal()
    params = {
        "w1": weights(first, (64, 256)),
        "b1": jnp.zeros(256),
        "w2": weights(second, (256, 10)),
        "b2": jnp.zeros(10),
    }
    velocity = jax.tree.map(jnp.zeros_like, params)
    for _ in range(15):
        for images, labels in loader:
            params, velocity = step(params, velocity, images, labels)

    print(loader.report())
    guesses = predict(params, test_images).argmax(1)
    print(f"Held-out accuracy: {(guesses == test_labels).mean():.1%}")


if __name__ == "__main__":
    main()
