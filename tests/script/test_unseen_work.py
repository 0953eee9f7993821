"""`ranges` and `capture` watch what a script computes, or say what they missed."""

import importlib
import os
import sys

import pytest

pytestmark = pytest.mark.needs("torch")

ALONE = "import torch; print(torch.ones(3).half().exp())"
FORKED = "child = multiprocessing.get_context('fork').Process(target={}); child.start()"
LOADER = """
    class Data:
        def __len__(self): return 2
        def __getitem__(self, index): return {}
    if __name__ == "__main__":
        list(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context={!r}))
"""
SPAWNED = """
    if __name__ == "__main__":
        os.environ["PYTHONPATH"] = os.pathsep.join(sys.path)
        multiprocessing.get_context("spawn").Process(target=overflow).start()
"""


def assert_missed(ran, words):
    assert (ran.code, ran.summary["complete"], words in ran.said) == (3, False, True), ran.said
    assert words in " ".join(ran.summary["gaps"])


@pytest.mark.parametrize(
    "child",
    [
        FORKED.format("overflow") + "; child.join()",
        FORKED.format("overflow"),  # Python joins it on its way out
        FORKED.format("lambda: torch.tensor([1e5]).half()"),
        FORKED.format("lambda: threading.Thread(target=overflow).start()"),
        "os.wait() if os.fork() else overflow()",
        "if not os.fork(): overflow(); os._exit(0)\nos.wait()",
        "with multiprocessing.get_context('fork').Pool(1) as pool: pool.apply(overflow)",
        LOADER.format("overflow()", "fork"),
        LOADER.format("torch.nn.Linear(12, 2)(x.float()).detach()", "fork"),
    ],
)
def test_a_forked_child_that_computes(watch, command, child):
    assert_missed(watch(command, "x.sin()", child), "A child process computed on float tensors")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "child"),
    [
        ("ranges", SPAWNED),
        ("capture", f"subprocess.run([sys.executable, '-c', {ALONE!r}], env=OWN, check=True)"),
    ],
)
def test_a_new_python_that_computes(watch, command, child):
    ran = watch(command, "x.sin(); OWN = {'PYTHONPATH': os.pathsep.join(sys.path)}", child)
    assert_missed(ran, "A child process computed on float tensors")
    assert "Error" not in ran.said


def test_a_python_that_cannot_be_looked_into(watch, cli):
    ran = watch("ranges", "x.sin(); subprocess.run([sys.executable, '-uI', '-c', ''])")
    assert_missed(ran, "could not look into it")
    cli.write("other/ampcheck.py", "raise SyntaxError")
    cli.write("other/torch.py", "")
    child = "subprocess.run([sys.executable, '-c', 'import torch'], env={'PYTHONPATH': 'other'})"
    assert_missed(watch("ranges", "x.sin()", child), "A child process imported PyTorch")


@pytest.mark.parametrize(
    "child",
    [
        "subprocess.run(['true']); os.system('true')",
        "subprocess.run([sys.executable, '-c', 'print(1)', '-I'], check=True)",
        "manager = multiprocessing.get_context('fork').Manager()",
        "from concurrent.futures import *; pool = ThreadPoolExecutor(); pool.submit(print)",
        FORKED.format("lambda: torch.save(torch.stack([x, x]).float().clone(), 'x.pt')"),
        FORKED.format("lambda: (torch.arange(9) * 2).sum()"),
        LOADER.format("((torch.rand(4) - 0.5) / 0.2).half() * 2", "fork"),
        LOADER.format("x.masked_fill(x > 0, -torch.inf).clamp(min=-9)", "fork"),
    ],
)
def test_a_child_that_does_no_work_that_matters(watch, command, child):
    ran = watch(command, "x.sin()", child)
    assert (ran.code, ran.summary["complete"], ran.summary["gaps"]) == (0, True, []), ran.said


@pytest.mark.slow
def test_a_spawned_loader_may_import_the_script_again(watch):
    ran = watch("ranges", "x.sin()", LOADER.format("torch.rand(4) * 2", "spawn"))
    assert (ran.code, "Error" in ran.said) == (0, False), ran.said


def test_a_child_keeps_its_own_sitecustomize_and_path(watch, cli):
    cli.write("site/sitecustomize.py", "mine = True")
    child = "import sitecustomize, sys; assert sitecustomize.mine and sys.path[1].endswith('site')"
    env = {"PYTHONPATH": os.pathsep.join(["site", *sys.path])}
    run = f"subprocess.run([sys.executable, '-c', {child!r}], env={env}, check=True)"
    assert watch("ranges", "x.sin()", run).code == 0


@pytest.mark.parametrize(
    "thread",
    [
        "threading.Timer(0.2, overflow).start()",
        "from concurrent.futures import *; import time; pool = ThreadPoolExecutor(1)\n"
        "pool.submit(time.sleep, 0.2); pool.submit(overflow); sys.exit()",
    ],
)
@pytest.mark.slow
def test_a_thread_that_outlives_the_script_is_watched(watch, thread):
    assert watch("ranges", thread).summary["first_overflow"]["op"] == "pow"
    ran = watch("capture", thread)
    assert (ran.code, ran.summary["calls"]) == (0, 4)


@pytest.mark.slow
@pytest.mark.parametrize("whole", [False, True])
def test_code_that_a_compiler_replaced(watch, command, whole):
    importlib.import_module("torch._dynamo")
    compiled = f"""
        def in_numpy(graph, inputs):
            return lambda x: [torch.from_numpy(x.numpy() * 0)]
        torch.compile(overflow, backend=in_numpy, fullgraph={whole})()
    """
    assert_missed(watch(command, "x.sin()", compiled), "TORCH_COMPILE_DISABLE=1")
    # The advice works.
    advised = "os.environ['TORCHDYNAMO_DISABLE'] = '1'" if whole else "config.disable = True"
    ran = watch(command, "from torch._dynamo import config", advised, compiled)
    assert (ran.code, ran.summary["complete"]) == (int(command == "ranges"), True)


def test_a_model_that_was_compiled_ahead(watch):
    importlib.import_module("torch._dynamo")
    script = """
        from torch.export.pt2_archive._package import AOTICompiledModel
        from torch.utils._pytree import tree_structure, treespec_dumps
        class Loader:  # in place of the shared library
            def get_call_spec(self):
                return [treespec_dumps(tree_structure(each)) for each in (((x,), {}), x)]
            def boxed_run(self, inputs): return inputs
        AOTICompiledModel(Loader())(x.sin())
    """
    assert_missed(watch("ranges", script), "AOTInductor")


SCRIPTED = """
    @torch.jit.script
    def norm(x):
        return ((x * 300) * (x * 300) + 1).rsqrt()
"""


def test_torchscript(watch):
    assert watch("ranges", SCRIPTED, "norm(x)").summary["first_overflow"]["op"] == "mul"
    assert watch("ranges", SCRIPTED, "norm(x.float())").code == 0
    assert_missed(watch("capture", SCRIPTED, "norm(x.sin())"), "PYTORCH_JIT=0")
    fused = """
        torch._C._jit_override_can_fuse_on_cpu(True)  # as it does on a GPU
        torch._C._jit_set_te_must_use_llvm_cpu(False)
        for _ in range(4): norm(x.float())
    """
    assert_missed(watch("ranges", SCRIPTED, fused), "PYTORCH_JIT=0")


@pytest.mark.needs("triton")
def test_a_triton_launch(watch, command):
    importlib.import_module("triton.runtime.interpreter")
    script = """
        from triton.runtime.interpreter import InterpretedFunction
        import triton.language as tl
        @InterpretedFunction
        def doubled(at):
            tl.store(at, tl.load(at) * 2)
        doubled[(1,)](x.sin())
    """
    assert_missed(watch(command, script), "The Triton kernel doubled")


def test_a_cuda_graph(watch, command):
    script = """
        x.sin()
        torch.cuda.is_initialized = torch.cuda.is_current_stream_capturing = lambda: True
        overflow()
    """
    assert_missed(watch(command, script), "CUDA graph")


@pytest.mark.slow
def test_the_branches_of_a_cond(watch):
    importlib.import_module("torch._dynamo")
    script = "torch.cond(x.sum() > 0, lambda: overflow(), lambda: x.clone())"
    assert_missed(watch("ranges", script), "inside cond")


def test_a_finding_outranks_a_gap(watch):
    ran = watch("ranges", "overflow()", FORKED.format("overflow"))
    assert (ran.code, "A child process" in ran.said) == (1, True)


def test_a_script_that_would_replace_the_process(watch, command):
    assert_missed(watch(command, "x.sin(); os.execvp('true', ['true'])"), "os.exec")
