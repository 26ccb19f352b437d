import numpy as np
import pytest

from neuro_hw import InputError, encoders


def test_regular_rates_give_exact_counts(monkeypatch):
    monkeypatch.setattr(encoders, "_BLOCK", 28)
    spikes = encoders.rate([[0, 0.1], [0.25, 1]], steps=100)
    assert spikes.dense().sum(axis=0).tolist() == [[0, 10], [25, 100]]
    assert spikes.step[spikes.index == 1].tolist() == list(range(9, 100, 10))


def test_a_rate_may_change_over_time():
    assert encoders.rate([[0.5], [0.5], [0], [1]]).step.tolist() == [1, 3]


def test_random_rates_follow_their_seed():
    first, again, other = (encoders.rate(np.full(50, 0.2), 200, seed) for seed in (0, 0, 1))
    assert first == again != other
    assert first.count == pytest.approx(2000, rel=0.06)


def test_stronger_values_fire_earlier():
    spikes = encoders.latency([0.5, 0, 1, 0.01], steps=11)
    assert (spikes.step.tolist(), spikes.index.tolist()) == ([0, 5, 10], [2, 0, 3])


def test_delta_spikes_add_up_to_the_change():
    signal = np.array([[5.0], [5.3], [5.3], [5.3], [5.3], [5.15], [5.1]])
    falls, rises = encoders.delta(signal, 0.1).dense()[:, :, 0].T
    assert rises.tolist() == [0, 1, 1, 1, 0, 0, 0]
    assert falls.tolist() == [0, 0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize(
    "encode",
    [
        lambda: encoders.rate([255], 10),
        lambda: encoders.rate([np.nan], 10),
        lambda: encoders.latency([0.5], 0),
        lambda: encoders.latency("bright", 5),
        lambda: encoders.delta([[1.0]], 0),
    ],
)
def test_bad_values_are_refused(encode):
    with pytest.raises(InputError):
        encode()
