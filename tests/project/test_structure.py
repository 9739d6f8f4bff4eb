"""The direction of the package's imports, and the Python overhead of a small call."""

import ast
import graphlib
import importlib.util
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_softmax as ts

PACKAGE_DIRECTORY = Path(ts.__file__).parent
# A layer may import only the layers listed after it. `migrations` is exempt, since it converts to any layer's types.
LAYERS = """__main__ cli estimator training data hf monitor parallel fusing module functional ops schedules kernels
runtime formula""".split()


def get_module_name(path):
    return ".".join(path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts).removesuffix(".__init__")


MODULE_PATHS = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}


def find_imports(module_name):
    """Return the package's modules that `module_name` imports, including imports inside functions."""
    path = MODULE_PATHS[module_name]
    package = module_name if path.name == "__init__.py" else module_name.rpartition(".")[0]
    imports = set()
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            imports |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{source}.{alias.name}" for alias in node.names]
            imports |= {name if name in MODULE_PATHS else source for name in names}
    return imports & MODULE_PATHS.keys() - {"torch_softmax"}


def get_layer(module_name):
    return module_name.split(".")[1]


@pytest.fixture(scope="module")
def import_graph():
    return {name: find_imports(name) for name in MODULE_PATHS.keys() - {"torch_softmax"}}


def test_imports_point_to_lower_layers(import_graph):
    assert "torch_softmax.schedules.base" in import_graph["torch_softmax.ops.autograd"]
    edges = [(name, imported) for name, imports in import_graph.items() for imported in imports]
    upward_imports = [
        (name, imported)
        for name, imported in edges
        if "migrations" not in (get_layer(name), get_layer(imported))
        and LAYERS.index(get_layer(imported)) < LAYERS.index(get_layer(name))
    ]
    assert upward_imports == []


def test_imports_have_no_cycle(import_graph):
    assert len(list(graphlib.TopologicalSorter(import_graph).static_order())) == len(import_graph)


def test_trainer_imports_only_ops_direct_from_ops_and_schedules(import_graph):
    imports = set().union(*(imports for name, imports in import_graph.items() if get_layer(name) == "training"))
    assert {name for name in imports if get_layer(name) in ("ops", "schedules")} == {"torch_softmax.ops.direct"}


class OperatorNameRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.append(operator.__name__)
        return operator(*args, **kwargs or {})


def record_package_frames(function):
    """Call `function`, and return the names of the package's Python functions that it called."""
    names = []

    def record_frame(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(str(PACKAGE_DIRECTORY)):
            names.append(frame.f_code.co_name)

    sys.setprofile(record_frame)
    try:
        function()
    finally:
        sys.setprofile(None)
    return names


@pytest.mark.parametrize("interface, max_frames", [("module", 22), ("function", 20)])
def test_small_call_stays_within_python_frame_and_operator_limits(interface, max_frames):
    """At this size, each Python frame and each torch operator adds measurably to the time."""
    head = ts.SoftmaxLinear(784, 10)
    x = torch.randn(128, 784)
    labels = torch.randint(10, (128,))

    def run_step():
        head.zero_grad()
        loss = head(x, labels) if interface == "module" else ts.linear_cross_entropy(x, head.weight, labels, head.bias)
        loss.backward()

    run_step()
    assert 0 < len(record_package_frames(run_step)) <= max_frames
    with OperatorNameRecorder() as operators:
        run_step()
    # Autograd creates `grad_output`, and backward reads it. Autograd also detaches each gradient.
    assert [name for name in operators.names if "detach" not in name] == [
        "ones_like.default",
        "_local_scalar_dense.default",
    ]
    assert len(operators.names) <= 4
