"""Private torch APIs appear only in finetune/backends, and each has a contract test against the installed torch."""

import ast
import re
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import finetune

PACKAGE_DIRECTORY = Path(finetune.__file__).parent
UNDOCUMENTED_OPTIMIZER_ATTRIBUTES = {"grad_scale", "found_inf"}
NAMEDTUPLE_ATTRIBUTES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
TESTED_APIS = set()

requires_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="requires oneDNN")


def mark_contract(*api_names):
    """Register the decorated test as the contract test of `api_names`."""
    TESTED_APIS.update(api_names)
    return lambda test: test


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in NAMEDTUPLE_ATTRIBUTES


def find_private_apis(source):
    """Return the private torch names, operators and optimizer attributes that `source` uses.

    If it imports torch, a private attribute of any object but `self` or `cls` counts, since it may be a tensor.
    """
    nodes = list(ast.walk(ast.parse(source)))
    imports = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    imports += [
        f"{node.module}.{alias.name}" for node in nodes if isinstance(node, ast.ImportFrom) for alias in node.names
    ]
    torch_imports = [name for name in imports if name.split(".")[0] == "torch"]
    api_names = {name for name in torch_imports if any(map(is_private, name.split("."))) or name == "torch.ops"}

    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    inner_nodes = {node.value for node in attributes}
    for node in attributes:
        dotted_name = ast.unparse(node)
        if re.fullmatch(r"torch(\.\w+)+", dotted_name):
            is_private_name = dotted_name.startswith("torch.ops") or any(map(is_private, dotted_name.split(".")))
            if is_private_name and node not in inner_nodes:
                api_names.add(dotted_name)
        elif torch_imports and is_private(node.attr) and ast.unparse(node.value) not in ("self", "cls", "super()"):
            api_names.add(node.attr)
    keywords = {node.arg for node in nodes if isinstance(node, ast.keyword)}
    return api_names | (UNDOCUMENTED_OPTIMIZER_ATTRIBUTES & (keywords | {node.attr for node in attributes}))


@pytest.fixture(scope="module")
def private_apis_by_path():
    return {
        path.relative_to(PACKAGE_DIRECTORY): find_private_apis(path.read_text(encoding="utf-8"))
        for path in PACKAGE_DIRECTORY.rglob("*.py")
    }


def test_private_apis_are_confined_to_backends(private_apis_by_path):
    violations = {path: names for path, names in private_apis_by_path.items() if names and path.parts[0] != "backends"}
    assert violations == {}


def test_every_private_api_has_a_contract_test(private_apis_by_path):
    assert set().union(*private_apis_by_path.values()) == TESTED_APIS


@pytest.mark.parametrize(
    "statement, expected",
    [
        ("torch._C._nn.gelu(x)", {"torch._C._nn.gelu"}),
        ("torch.ops.aten.mm(x, x)", {"torch.ops.aten.mm"}),
        ("from torch.utils import _pytree", {"torch.utils._pytree"}),
        ("import torch._dynamo", {"torch._dynamo"}),
        ("x.untyped_storage()._checkpoint_offset", {"_checkpoint_offset"}),
        ("optimizer.found_inf = x", {"found_inf"}),
        ("torch.__version__, self._cache, record._replace(x=1)", set()),
    ],
)
def test_find_private_apis_detects_each_form(statement, expected):
    assert find_private_apis(f"import torch\n{statement}") == expected


@mark_contract("torch._foreach_add_", "torch._foreach_zero_")
def test_foreach_operators_update_each_tensor_in_place():
    tensors = [torch.ones(2), torch.ones(1)]
    torch._foreach_add_(tensors, (torch.tensor([1.0, 2.0]), torch.tensor([3.0])))
    assert [tensor.tolist() for tensor in tensors] == [[2, 3], [4]]
    torch._foreach_zero_(tensors)
    assert [tensor.tolist() for tensor in tensors] == [[0, 0], [0]]


@mark_contract("torch._int_mm")
@pytest.mark.parametrize("row_count", [1, 40])
def test_int_mm_multiplies_int8_exactly_into_int32(row_count):
    torch.manual_seed(0)
    x, weight = (torch.randint(-60, 60, (count, 64), dtype=torch.int8) for count in (row_count, 24))
    assert_close(torch._int_mm(x, weight.T), x.int() @ weight.int().T)


@mark_contract("torch.ops.aten._softmax_backward_data")
def test_softmax_backward_equals_its_formula():
    torch.manual_seed(0)
    probabilities, grad_output = torch.randn(3, 5).softmax(-1), torch.randn(3, 5)
    expected = probabilities * (grad_output - (grad_output * probabilities).sum(-1, keepdim=True))
    assert_close(torch.ops.aten._softmax_backward_data(grad_output, probabilities, -1, torch.float32), expected)


@requires_onednn
@mark_contract("torch.ops.mkldnn._linear_pointwise", "torch.ops.mkldnn._reorder_linear_weight")
@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    "post_op, algorithm, activation",
    [
        ("none", "", torch.clone),
        ("relu", "", F.relu),
        ("swish", "", F.silu),
        ("gelu", "none", F.gelu),
        ("gelu", "tanh", lambda x: F.gelu(x, approximate="tanh")),
    ],
)
def test_onednn_linear_equals_linear_and_activation(is_packed, post_op, algorithm, activation):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(5, 16), torch.randn(8, 16), torch.randn(8)
    operand = torch.ops.mkldnn._reorder_linear_weight(weight, 64) if is_packed else weight
    actual = torch.ops.mkldnn._linear_pointwise(x, operand, bias, post_op, [], algorithm)
    assert_close(actual, activation(F.linear(x, weight, bias)))


@mark_contract("grad_scale", "found_inf")
@pytest.mark.parametrize("found_inf, expected_step, expected_moment", [(0.0, 1, 0.2), (1.0, 0, 0.0)])
def test_fused_adamw_unscales_gradients_and_skips_on_found_inf(found_inf, expected_step, expected_moment):
    parameter = torch.nn.Parameter(torch.ones(1))
    parameter.grad = torch.tensor([8.0])
    optimizer = torch.optim.AdamW([parameter], lr=0.5, betas=(0.9, 0.999), weight_decay=0, fused=True)
    vars(optimizer).update(grad_scale=torch.tensor(4.0), found_inf=torch.tensor(found_inf))
    optimizer.step()
    state = optimizer.state[parameter]
    assert state["step"].item() == expected_step
    assert state["exp_avg"].item() == pytest.approx(expected_moment)
    assert parameter.item() == pytest.approx(1 - 0.5 * expected_step)


@mark_contract("torch._dynamo.maybe_mark_dynamic")
def test_maybe_mark_dynamic_compiles_once_for_all_lengths():
    graphs = []

    def record_graph(graph, example_inputs):
        graphs.append(graph)
        return graph.forward

    compiled_function = torch.compile(lambda x: x + 1, backend=record_graph)
    for length in (3, 7):
        x = torch.zeros(length, 2)
        torch._dynamo.maybe_mark_dynamic(x, 0)
        assert_close(compiled_function(x), x + 1)
    assert len(graphs) == 1


@mark_contract("torch.ops.aten._flash_attention_forward", "torch.ops.aten._flash_attention_backward")
@pytest.mark.parametrize(
    "operator_name, expected_arguments, expected_outputs",
    [
        (
            "_flash_attention_forward",
            "query key value cum_seq_q cum_seq_k max_q max_k dropout_p is_causal return_debug_mask",
            ["output", "softmax_logsumexp", "rng_state", "unused", "debug_attn_mask"],
        ),
        (
            "_flash_attention_backward",
            "grad_out query key value out logsumexp cum_seq_q cum_seq_k max_q max_k dropout_p is_causal "
            "rng_state unused",
            ["", "", ""],
        ),
    ],
)
def test_cuda_only_flash_attention_operator_schema(operator_name, expected_arguments, expected_outputs):
    schema = getattr(torch.ops.aten, operator_name).default._schema
    positional_names = [argument.name for argument in schema.arguments if not argument.kwarg_only]
    keyword_arguments = {argument.name: argument for argument in schema.arguments if argument.kwarg_only}
    assert positional_names == expected_arguments.split()
    assert keyword_arguments.keys() >= {"scale", "window_size_left", "window_size_right"}
    assert all(argument.has_default_value() for argument in keyword_arguments.values())
    assert [output.name for output in schema.returns] == expected_outputs
