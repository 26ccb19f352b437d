"""OpenCV writes the files and supplies the right answers; the product does not import it."""

from dataclasses import replace

import numpy as np
import pytest

import neuro_hw as nh
from neuro_hw.networks.vision import scenes
from neuro_hw.networks.vision.rectify import read_rectifiers

cv2 = pytest.importorskip("cv2")

SIZE = (64, 48)
RIG = {
    "M1": np.array([[70, 0, 32.5], [0, 71, 23], [0, 0, 1]]),
    "D1": np.array([[-0.2, 0.08, 0.002, -0.001, 0.01]]),
    "M2": np.array([[72, 0, 30], [0, 72, 26.5], [0, 0, 1]]),
    "D2": np.array([[-0.15, 0.05, 0, 0.003, 0, 0.01, 0.02, 0]]),
    "R": cv2.Rodrigues(np.array([0.03, -0.02, 0.04]))[0],
    "T": np.array([[-0.1], [0.004], [0.002]]),
}
SOLVED = dict(
    zip(
        ("R1", "R2", "P1", "P2"),
        cv2.stereoRectify(*(RIG[k] for k in ("M1", "D1", "M2", "D2")), SIZE, RIG["R"], RIG["T"]),
        strict=False,
    )
)
PIXELS = np.indices(SIZE[::-1])[::-1].reshape(2, -1).T.astype(float)


def save(path, entries):
    storage = cv2.FileStorage(str(path), cv2.FILE_STORAGE_WRITE)
    storage.write("note", "made for a test")
    for name, matrix in entries.items():
        storage.write(name, matrix)
    storage.release()
    return path


def opencv_places(n):
    lens = RIG[f"M{n}"], RIG[f"D{n}"]
    return cv2.undistortPoints(PIXELS[:, None], *lens, R=SOLVED[f"R{n}"], P=SOLVED[f"P{n}"])[:, 0]


@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
def test_a_stored_rectification_agrees_with_opencv(tmp_path, suffix):
    rectifiers = read_rectifiers(save(tmp_path / f"rig.{suffix}", RIG | SOLVED), SIZE)
    for n, rectifier in enumerate(rectifiers, 1):
        assert np.abs(rectifier.places - opencv_places(n)).max() < 0.02


def test_a_rectification_from_r_and_t_is_opencvs_but_for_one_shift(tmp_path):
    names = {"M1": "cameraMatrix1", "D1": "dist_coeffs_left", "M2": "K2"}
    path = save(tmp_path / "rig.yml", {names.get(name, name): each for name, each in RIG.items()})
    pairs = enumerate(read_rectifiers(path, SIZE), 1)
    shifts = np.concatenate([rectifier.places - opencv_places(n) for n, rectifier in pairs])
    assert np.ptp(shifts, axis=0).max() < 0.05
    assert np.abs(shifts).max() < 1


def test_crooked_cameras_work_with_their_calibration_and_fail_without(tmp_path):
    path, pattern = save(tmp_path / "rig.yml", RIG), scenes.dots(3, 0.5, 0)

    def film(n, disparity):
        across, down = opencv_places(n).T.reshape(2, SIZE[1], SIZE[0]) - PIXELS.T.reshape(2, 48, 64)
        camera = replace(scenes.CAMERA, seed=n)
        return scenes.film(
            lambda x, y: pattern(x + across + disparity, y + down), (50, 20), SIZE, 0.15, camera
        )

    left, right = film(1, 0), film(2, 6)
    table = nh.Pipeline("stereo", settings={"calibration": path}).run(left, right).table
    assert len(table) > 0.6 * len(left)
    assert np.mean(abs(table["disparity"] - 6) <= 1.5) > 0.9
    start = min(left.t[0], right.t[0])
    asked = set(zip((left.t - start) // 1000, left.x, left.y, strict=True))
    rows = zip((table["t"] - start + 500) // 1000, table["x"], table["y"], strict=True)
    assert np.mean([row in asked for row in rows]) > 0.9  # the camera's own pixels
    crooked = nh.Pipeline("stereo").run(left, right).table
    assert np.mean(abs(crooked["disparity"] - 6) <= 1.5) < 0.3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"T": -RIG["T"]}, "left camera first"),
        ({"T": 0 * RIG["T"]}, "left camera first"),
        ({"R": 2 * RIG["R"]}, "no rotation"),
        ({"D1": RIG["D1"][:, :4].copy()}, "fisheye"),
        ({"M1": np.eye(2)}, "9 finite numbers in M1"),
        ({"M1": RIG["M1"] * np.nan}, "9 finite numbers in M1"),
        ({"M2": RIG["M2"] * 4}, "does not fit a 64×48"),
        ({"M2": None}, "no matrix M2"),
    ],
)
def test_a_wrong_calibration_is_named(tmp_path, change, message):
    entries = {name: each for name, each in (RIG | change).items() if each is not None}
    with pytest.raises(nh.InputError, match=message):
        read_rectifiers(save(tmp_path / "rig.yml", entries), SIZE)


@pytest.mark.parametrize("suffix", ["yml", "xml", "json"])
def test_a_missing_or_truncated_file_is_refused(tmp_path, suffix):
    path = tmp_path / f"rig.{suffix}"
    with pytest.raises(nh.InputError, match="does not exist"):
        read_rectifiers(path, SIZE)
    text = save(path, RIG).read_text()
    for length in range(0, text.rindex("0.002"), 37):
        path.write_text(text[:length])
        with pytest.raises(nh.InputError, match="rig"):
            read_rectifiers(path, SIZE)
