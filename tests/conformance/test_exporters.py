"""Models that their own frameworks build, export and run, against our spikes."""

import nir
import numpy as np
import pytest

import neuro_hw as nh

torch = pytest.importorskip("torch")
nn = torch.nn

STEPS = 60


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def stronger(model, factor=3):
    """Default weights would leave the last layer nearly silent."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.weight.data = module.weight.data * factor + 0.1 * module.weight.data.abs().mean()
    return model.requires_grad_(False)


def spikes(*shape):
    return (torch.rand(STEPS, *shape) < 0.4).float()


def ours(graph, inputs, tmp_path, **options):
    nir.write(tmp_path / "model.nir", graph, compression=None)  # scalars cannot be compressed
    with nh.compile(tmp_path / "model.nir", **options) as model:
        return model.run(inputs)["output"].dense()


def assert_same(found, theirs):
    assert 0.02 < theirs.mean() < 0.98
    np.testing.assert_array_equal(found, theirs.numpy())


def snntorch_model(kind, **reset):
    snn = pytest.importorskip("snntorch")
    common = {"init_hidden": True, **reset}
    # With the delay, all but Leaky drop the next step's input when they reset to zero.
    prompt = common | {"reset_delay": False} if reset == {"reset_mechanism": "zero"} else common

    def leaky(*shape):
        return snn.Leaky(torch.rand(shape) * 0.4 + 0.55, torch.rand(shape) + 0.5, **common)

    def synaptic(size):
        return snn.Synaptic(
            torch.full([size], 0.5), torch.full([size], 0.8), torch.ones(size), **prompt
        )

    if kind == "dense":
        return [nn.Linear(12, 16), leaky(16), nn.Linear(16, 8), leaky(8)], (12,)
    if kind == "synaptic":
        return [nn.Linear(12, 16), synaptic(16), nn.Linear(16, 8), synaptic(8)], (12,)
    if kind == "recurrent":
        first = snn.RLeaky(0.85, linear_features=16, **prompt)
        if reset:  # RSynaptic's reset_delay=False is broken in snnTorch 1.0.0
            second = snn.RLeaky(0.7, linear_features=8, **prompt)
        else:
            second = snn.RSynaptic(0.5, 0.8, linear_features=8, **common)
        return [nn.Linear(12, 16), first, nn.Linear(16, 8), second], (12,)
    features = [nn.Conv2d(2, 4, 3, padding=1), nn.AvgPool2d(2), leaky(4, 4, 4), nn.Flatten()]
    return [*features, nn.Linear(64, 8), leaky(8)], (2, 8, 8)


def run_snntorch(kind, tmp_path, reset, **arguments):
    layers, shape = snntorch_model(kind, **arguments)
    from snntorch.export_nir import export_to_nir

    model, inputs = stronger(nn.Sequential(*layers)), spikes(*shape)
    theirs = torch.cat([model(frame[None]) for frame in inputs])
    graph = export_to_nir(model, inputs[:1], ignore_dims=[0])
    return ours(graph, inputs, tmp_path, dt=1e-4, reset=reset), theirs


@pytest.mark.parametrize("kind", ["dense", "synaptic", "recurrent", "convolutional"])
class TestSnnTorch:
    def test_default_reset(self, kind, tmp_path):
        assert_same(*run_snntorch(kind, tmp_path, "subtract-late"))

    def test_reset_to_zero(self, kind, tmp_path):
        assert_same(*run_snntorch(kind, tmp_path, None, reset_mechanism="zero"))


@pytest.mark.parametrize("kind", ["synaptic", "recurrent"])
def test_snntorch_delayed_reset_to_zero_has_no_nir_equal(kind, tmp_path):
    found, theirs = run_snntorch(kind, tmp_path, None, reset_mechanism="zero", reset_delay=True)
    assert not (theirs[1:] * theirs[:-1]).any(), "it no longer sits out the step after a spike"
    assert (found[1:] * found[:-1]).any()


@pytest.mark.parametrize("reset", ["subtract", "value"])
def test_sinabs_iaf(reset, tmp_path):
    sinabs = pytest.importorskip("sinabs")
    from sinabs.activation import MembraneReset, MembraneSubtract, SingleSpike

    def neuron():
        reset_fn = MembraneSubtract() if reset == "subtract" else MembraneReset()
        return sinabs.layers.IAFSqueeze(batch_size=1, spike_fn=SingleSpike, reset_fn=reset_fn)

    features = [nn.Conv2d(2, 4, 3, padding=1), neuron(), sinabs.layers.SumPool2d(2), nn.Flatten()]
    model, inputs = stronger(nn.Sequential(*features, nn.Linear(64, 8), neuron())), spikes(2, 8, 8)
    theirs = model(inputs)
    graph = sinabs.to_nir(model, inputs[:1])
    with nh.compile(graph, dt=1, reset=reset) as unsaved:
        assert_same(unsaved.run(inputs)["output"].dense(), theirs)
    graph.infer_types()  # nir cannot write a convolution whose input shape is unknown
    assert_same(ours(graph, inputs, tmp_path, dt=1, reset=reset), theirs)


def test_sinabs_lif_once_its_exponential_decay_is_written_as_euler(tmp_path):
    sinabs = pytest.importorskip("sinabs")
    neuron = sinabs.layers.LIFSqueeze(
        tau_mem=torch.full([8], 4.0),
        spike_threshold=torch.full([8], 0.5),
        spike_fn=sinabs.activation.SingleSpike,
        batch_size=1,
    )
    model, inputs = stronger(nn.Sequential(nn.Linear(12, 8), neuron)), spikes(12)
    theirs = model(inputs)
    graph = sinabs.to_nir(model, inputs[:1])
    assert (ours(graph, inputs, tmp_path, dt=1, reset="subtract") != theirs.numpy()).any()
    graph.nodes["1"].tau = 1 / (1 - torch.exp(-1 / graph.nodes["1"].tau))
    assert_same(ours(graph, inputs, tmp_path, dt=1, reset="subtract"), theirs)


def run_norse(cell, **export):
    import norse.torch

    model, inputs = stronger(norse.torch.SequentialState(nn.Linear(12, 8), cell), 12), spikes(12)
    state, outputs = None, []
    for frame in inputs:
        output, state = model(frame[None], state)
        outputs.append(output.detach())
    return norse.torch.to_nir(model, inputs[:1], **export), inputs, torch.cat(outputs)


@pytest.fixture
def norse():
    return pytest.importorskip("norse.torch")


def test_norse_lif_box(norse, tmp_path):
    graph, inputs, theirs = run_norse(norse.LIFBoxCell(), dt=1)
    assert_same(ours(graph, inputs, tmp_path, dt=1e-3), theirs)


def test_norse_iaf(norse, tmp_path):
    graph, inputs, theirs = run_norse(norse.IAFCell())
    assert_same(ours(graph, inputs, tmp_path, dt=1), theirs)


def test_norse_lif_once_it_has_its_input_gain(norse, tmp_path):
    graph, inputs, theirs = run_norse(norse.LIFCell(), dt=1)
    graph.nodes["1"].w_in = graph.nodes["1"].tau_syn / 1e-3
    assert_same(ours(graph, inputs, tmp_path, dt=1e-3), theirs)


def test_norse_default_export_is_refused_with_the_cause(norse, tmp_path):
    graph, inputs, theirs = run_norse(norse.LIFBoxCell())
    with pytest.raises(nh.NetworkError, match="Norse"):
        ours(graph, inputs, tmp_path, dt=1e-3)
    assert_same(ours(graph, inputs, tmp_path, dt=1e-6), theirs)
