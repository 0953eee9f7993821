"""What capture meets on a GPU, imitated on the CPU, and run where there is one."""

import itertools

import pytest

pytestmark = pytest.mark.needs("torch")
IN_A_GRAPH = "a CUDA graph is being captured"


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


@pytest.mark.parametrize("version", ["2.9.1+cu128", "1.13.0a0+git1234"])
def test_an_old_pytorch_is_refused_before_the_script_runs(cli, monkeypatch, version):
    cli.write("site/torch-0.dist-info/METADATA", f"Name: torch\nVersion: {version}\n")
    monkeypatch.syspath_prepend(cli.folder / "site")
    ran = cli("capture", cli.write("s.py", "open('ran', 'w')"), "--out", "out")
    assert ran.code == 3
    assert f"capture needs torch 2.13 or later, and this is {version}" in ran.said
    assert not (cli.folder / "ran").exists()


@pytest.mark.slow
def test_no_tensor_is_touched_while_a_cuda_graph_is_captured(capturing, torch, monkeypatch):
    x, in_graph = torch.randn(4, 8, requires_grad=True), [False]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: in_graph[0])

    def ops_of(step):
        with torch.profiler.profile() as profile:
            step()
        x.grad = None
        return [each.name for each in profile.events() if each.name.startswith("aten::")]

    before = x.exp()
    plain = ops_of(lambda: (before.sum() + x.tanh().sum()).backward())
    with capturing() as found:
        before = x.exp()  # its gradient comes inside the graph
        in_graph[0] = True
        watched = ops_of(lambda: (before.sum() + x.tanh().sum()).backward())
        in_graph[0] = False
    assert watched == plain
    assert found.record.is_partial
    assert [entry.op for entry in found.record.entries] == ["exp"]
    assert found.record.missed == {
        (n, IN_A_GRAPH): k for n, k in [("sum", 2), ("tanh", 1), ("add", 1)]
    }


@pytest.fixture
def with_atomics(torch):
    """Gives two ops a CPU kernel that adds in another order each time, and then `spoils` that."""
    orders = (torch.Generator().manual_seed(seed) for seed in itertools.count())

    def install(spoils=lambda out: out):
        def put(x, index, source, accumulate=False):
            out = x.clone()
            for at in torch.randperm(len(index), generator=next(orders)).tolist():
                out[index[at]] += source[at]
            return spoils(out)

        library.impl("put", put, "CPU")
        library.impl(
            "index_add", lambda x, dim, index, source, alpha=1: put(x, index, source), "CPU"
        )

    with torch.library._scoped_library("aten", "IMPL") as library:
        yield install


def scatter(torch, capturing, device="cpu", terms=96):
    x, source = (
        torch.zeros(8, device=device).bfloat16(),
        torch.rand(terms, device=device).bfloat16(),
    )
    index = torch.arange(terms, device=device) % 8
    with capturing() as found:
        x.index_add(0, index, source)
        x.put(index, source, True)
    return sorted(entry.op for entry in found.record.entries), found.record.missed


@pytest.mark.filterwarnings("ignore:Warning only once")
def test_a_kernel_with_atomics_is_covered(capturing, torch, with_atomics):
    with_atomics()
    assert scatter(torch, capturing) == (["index_add", "torch.put"], {})


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize("fault", ["the model's is another", "garbage"])
def test_varying_excuses_no_other_difference(capturing, torch, with_atomics, monkeypatch, fault):
    from ampcheck._capture import replay

    replaying, real, calls = [], replay._faithful, itertools.count(1)

    def faithful(*args):
        replaying.append(True)
        try:
            return real(*args)
        finally:
            replaying.clear()

    monkeypatch.setattr(replay, "_faithful", faithful)
    with_atomics(
        lambda out: out * (next(calls) if fault == "garbage" else 1 if replaying else 1.08)
    )
    covered, missed = scatter(torch, capturing)
    assert covered == []
    assert {why for _, why in missed} == {"its replay gives other bits than the model's call"}


@pytest.fixture
def with_cuda(torch):
    if not torch.cuda.is_available():
        pytest.skip("torch was built without CUDA")


@pytest.mark.gpu
@pytest.mark.usefixtures("with_cuda")
def test_real_atomics_are_covered(capturing, torch):
    assert "index_add" in scatter(torch, capturing, "cuda", 1024)[0]


@pytest.mark.gpu
@pytest.mark.usefixtures("with_cuda")
def test_a_real_cuda_graph_survives(capturing, torch):
    x, graph = torch.randn(64, 64, device="cuda").half(), torch.cuda.CUDAGraph()
    with capturing() as found, torch.cuda.graph(graph):
        out = x.tanh()
    graph.replay()
    assert torch.equal(out, x.tanh())
    assert found.record.missed == {("tanh", IN_A_GRAPH): 1}
