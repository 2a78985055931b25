"""Keras 3 on its JAX back end: `fit` of a model with a grouped `Conv1D`."""

import os

import numpy as np

os.environ["KERAS_BACKEND"] = "jax"
import keras

keras.utils.set_random_seed(0)
signals = np.random.default_rng(0).normal(size=(64, 20, 4)).astype("float32")
labels = (signals[:, :, 0].mean(1) > 0).astype("int32")

model = keras.Sequential(
    [
        keras.Input((20, 4)),
        keras.layers.Conv1D(8, 3, groups=2, activation="relu"),
        keras.layers.Lambda(keras.ops.square),
        keras.layers.GlobalAveragePooling1D(),
        keras.layers.Dense(2, activation="softmax"),
    ]
)
model.compile(keras.optimizers.Adam(0.01), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(signals, labels, batch_size=16, epochs=3, verbose=0).history
print("losses:", *history["loss"], "accuracy:", history["accuracy"][-1])
print("prediction:", model.predict(signals[:1], verbose=0))
