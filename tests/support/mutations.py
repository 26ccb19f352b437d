"""Seeded damage to files: to their bytes, or to one entry of an HDF5 or JSON tree."""

import json
import random

import h5py
import numpy as np

PIECES = [b"\n", b",", b";", b'"', b"-", b"#", b"%", b"nan", b"1e400", b"9" * 30, b"\xff" * 4]


def mutated(content, seed):
    dice, data = random.Random(seed), bytearray(content)
    for _ in range(dice.randint(1, 3)):
        # Half of the changes fall near the start, where the headers are.
        at = dice.randrange(max(min(len(data), dice.choice([120, len(data)])), 1))
        piece = dice.choice([*PIECES, bytes(4), *(dice.randbytes(1) for _ in PIECES)])
        match dice.randrange(8):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + dice.randint(1, 12)]
            case 2:
                data[at:at] = piece
            case _:
                data[at : at + len(piece)] = piece
    return bytes(data)


ODD_VALUES = [
    0,
    -1,
    1,
    2,
    0.5,
    255,
    10**5,
    10**12,
    10**30,
    1e300,
    1e-320,
    float("nan"),
    float("inf"),
]
ODD_VALUES += [None, True, "", "text", [], [[]], [1, 2], ["a", "b"], {}, {"a": 1}]
NODE_TYPES = ["NIRGraph", "Input", "Output", "Linear", "Conv1d", "Conv2d", "SumPool2d", "Flatten"]
NODE_TYPES += ["Delay", "LIF", "Threshold", "dense", "dense_rec", "conv", "input", "flatten"]


def mutated_json(text, seed):
    dice, document, places = random.Random(seed), json.loads(text), []

    def visit(tree):
        for key in tree if isinstance(tree, dict) else range(min(len(tree), 3)):
            places.append((tree, key))
            if isinstance(tree[key], dict | list):
                visit(tree[key])

    visit(document)
    tree, key = dice.choice(places)
    if dice.random() < 0.15:
        del tree[key]
    else:
        tree[key] = dice.choice(ODD_VALUES)
    return json.dumps(document)


def mutate_hdf5(path, seed):
    """The file stays valid HDF5, so the damage reaches the code behind the library."""
    dice, names = random.Random(seed), []
    with h5py.File(path, "a") as file:
        file.visit(names.append)
        name = "header" if "header" in file and dice.random() < 0.5 else dice.choice(names)
        old = file[name][()] if isinstance(file[name], h5py.Dataset) else 0
        del file[name]
        if name == "header":
            file[name] = mutated_json(old, seed)
        elif dice.random() < 0.08:
            file.create_group(name)
        elif dice.random() < 0.9:
            file[name] = _changed(np.asarray(old), dice)


def _changed(old, dice):
    odd = dice.choice([each for each in ODD_VALUES if isinstance(each, int | float)]) * 1.0
    choices = [odd, dice.choice(NODE_TYPES), h5py.Empty("f"), np.zeros(2, "f,i"), np.ones(2) * 1j]
    if old.dtype.kind in "OS":
        old = old.astype("S")
        choices += [dice.choice(NODE_TYPES)] * 5
    else:
        one = old.astype(float)
        one.flat[:1] = odd
        choices += [np.full(old.shape, odd), one] * 4
    flat = old.ravel()
    return dice.choice([*choices, old.T, old[None], flat[1:], flat[:0], np.flip(old)])
