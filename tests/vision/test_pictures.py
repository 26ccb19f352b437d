import numpy as np
import pandas as pd
import pytest
from PIL import Image

import neuro_hw as nh
from neuro_hw.networks.vision import pictures

PLACES = {"t": [0, 50, 100], "x": [0, 3, 3], "y": [0, 1, 1]}
FLOW = pd.DataFrame(PLACES | {"vx": [10.0, 10, -10], "vy": 0.0})
DEPTH = pd.DataFrame(PLACES | {"disparity": [2.0, 2, 9]})


def test_the_flow_field_has_the_colours_of_its_wheel():
    axes = pictures.draw(FLOW, (4, 2)).axes[0]
    field, wheel = axes.images[0].get_array(), axes.child_axes[0].images[0].get_array()
    assert field.shape == (2, 4, 3)
    assert np.allclose(field[0, 0], wheel[64, -1, :3])
    assert np.allclose(field[1, 3], wheel[64, 0, :3])  # the later of its two answers
    assert not field[0, 1].any()


def test_the_disparity_map_has_a_scale():
    figure = pictures.draw(DEPTH, (4, 2))
    picture = figure.axes[0].images[0].get_array()
    assert figure.axes[1].get_ylabel() == "disparity (px)"
    assert not np.allclose(picture[0, 0], picture[1, 3])


@pytest.mark.parametrize("table", [FLOW, DEPTH])
def test_an_animation_has_its_frames_and_an_empty_table_still_draws(table, tmp_path):
    pictures.animate(table, (4, 2), tmp_path / "a.gif", frames=3)
    with Image.open(tmp_path / "a.gif") as film:
        assert film.n_frames == 3
    assert not pictures.draw(table[:0], (4, 2)).axes[0].images[0].get_array().any()


def test_an_animation_must_be_a_gif(tmp_path):
    with pytest.raises(nh.InputError, match="gif"):
        pictures.animate(FLOW, (4, 2), tmp_path / "a.mp4")
