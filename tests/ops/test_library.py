"""What holds for every operator: PyTorch's tools take it, it repeats, and it checks its input."""

import contextlib
import subprocess
import sys

import pytest
import torch
from operator_checks import BF16, Backend, as_tuple, assert_near
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from puffer_train import nn, ops
from puffer_train.backend import cpu, graphs
from puffer_train.core import lazy_torch
from puffer_train.ops import kernels, library

NAMES = sorted(set(ops.__all__) - {"reference"})
every_operator = pytest.mark.parametrize("name", NAMES)
LEARNED = {"combined", "x", "weight", "gate", "hidden", "log_coeffs", "log_values", "logits"}
LEARNED |= {"head", "newvalue", "log_std", "A_log", "dt_bias", "q", "k", "v", "a", "b", "state"}
NO_GRADIENT = {"advantages", "gated_delta_update", "sample_actions", "sample_logits"}


def arguments_of(name, device, batch=3):
    """The same small input on every call. Different dimensions have different sizes."""
    torch.manual_seed(0)
    backend = Backend(device.type)
    normal, place = backend.normal, backend.place

    def many(names, *shape):
        return {key: normal(*shape) for key in names.split()}

    rows, reset = (batch, 10), backend.flags(batch, 10, chance=0.2)
    indices, state = place(torch.randint(2, rows)), normal(batch, 7)
    drawn = many("value logprobs value_out", batch) | {
        "seed": 1,
        "offset": place(torch.tensor([4])),
    }
    loss = many("newvalue old_logprobs advantages values returns", *rows) | {"prio": normal(batch)}
    layout = {"heads": (2, 3), "log_std": normal(1), "masks": place(torch.ones(*rows, 5) > 0)}
    delta = many("q k", *rows, 2, 5) | many("A_log dt_bias", 4) | many("a b", *rows, 4)
    delta |= {"v": normal(*rows, 4, 6), "state": normal(batch, 4, 5, 6)}
    return {
        "advantages": many("rewards values next_values ratios", *rows)
        | {"ended": reset, "gamma": normal().sigmoid(), "gae_lambda": 0.9},
        "batch_invariant_logp": {"logits": normal(*rows, 99), "target_ids": indices},
        "fused_ppo_loss": {"logits": normal(*rows, 40), "actions": indices, **loss}
        | {"adv_mean": normal(), "adv_std": normal().exp(), "clip_coef": 0.2}
        | {"vf_clip_coef": float("inf"), "vf_coef": 0.5, "ent_coef": 0.1},
        "fused_scan": {
            "log_coeffs": -normal(*rows, 7).abs(),
            "log_values": normal(*rows, 7),
            "state": normal(batch, 1, 7),
        },
        "gated_delta_scan": delta | {"reset": reset},
        "gated_delta_update": delta | {"indices": place(torch.randperm(batch))},
        "log_coeffs_and_values": many("gate hidden", *rows, 7),
        "logcumsumexp": {"x": normal(*rows, 7)},
        "mingru_gate": {"combined": normal(batch, 21), "state": state, "reset": reset[:, 0]},
        "mingru_scan": {"combined": normal(*rows, 21), "state": state, "reset": reset},
        "ppo_loss": {"head": normal(*rows, 6), "actions": normal(*rows, 3).sign().relu(), **loss}
        | {"advantage_moments": normal(2).exp(), "coefficients": normal(4).sigmoid()}
        | {"valid": ~reset, **layout},
        "rmsnorm": {"x": normal(*rows, 7), "weight": normal(7), "eps": 1e-5},
        "sample_actions": {"head": normal(batch, 6), "actions": normal(batch, 3), **drawn, **layout}
        | {"masks": layout["masks"][:, 0]},
        "sample_logits": {"logits": normal(batch, 5), "actions": indices[:, 0].clone(), **drawn},
    }[name]


def effects(name, arguments, function=None):
    """All that a call gives or could change: results, gradients, and the arguments afterwards."""
    tensors = {key: x for key, x in arguments.items() if torch.is_tensor(x)}
    wanted = LEARNED - ({"state"} if name in NO_GRADIENT else set())
    learned = [x.requires_grad_() for key, x in tensors.items() if key in wanted]
    results = (function or getattr(ops, name))(**arguments)
    results = () if results is None else as_tuple(results)
    if name in NO_GRADIENT:
        assert not any(result.requires_grad for result in results)
    else:
        total = sum(result.sin().sum() for result in results if result.requires_grad)
        results += torch.autograd.grad(total, learned)
    return [x.detach() for x in (*results, *tensors.values())]


def assert_same_bits(first, second):
    assert all(torch.equal(x, y) for x, y in zip(first, second, strict=True))


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "puffer":
            self.calls.append((operator, args))
        return operator(*args, **(kwargs or {}))


@every_operator
def test_opcheck_passes_forward_and_backward(name, device):
    with Recorder() as recorder:
        effects(name, arguments_of(name, device))
    (forward, arguments), *backward = recorder.calls
    assert len(backward) == (name not in NO_GRADIENT)
    torch.library.opcheck(forward, arguments)
    for operator, arguments in backward:
        detached = [x.detach() if torch.is_tensor(x) else x for x in arguments]
        torch.library.opcheck(operator, detached, test_utils=("test_schema", "test_faketensor"))


@every_operator
@pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]
)
def test_it_compiles_into_one_graph_with_the_same_results(name, compiler, device):
    torch.compiler.reset()
    compiled = torch.compile(getattr(ops, name), fullgraph=True, backend=compiler, dynamic=True)
    found = effects(name, arguments_of(name, device), compiled)
    assert_same_bits(found, effects(name, arguments_of(name, device)))


@every_operator
def test_fake_cuda_tensors_give_the_results_shapes_and_launch_nothing(name, monkeypatch):
    def forms(results):
        return [(x.shape, x.dtype) for x in as_tuple(results) if x is not None]

    arguments = arguments_of(name, torch.device("cpu"))
    expected = forms(getattr(ops.reference, name)(**arguments))
    monkeypatch.setattr(library, "_obstacle", lambda device: None)
    monkeypatch.delattr(kernels.Call, "__init__")
    with FakeTensorMode():
        for key, x in arguments.items():
            if torch.is_tensor(x):
                arguments[key] = torch.empty(x.shape, dtype=x.dtype, device="cuda")
        assert forms(getattr(ops, name)(**arguments)) == expected


@pytest.mark.gpu
@every_operator
def test_a_cuda_graphs_replays_do_what_calls_do(name):
    device = torch.device("cuda:0")
    arguments, eager, found = arguments_of(name, device), arguments_of(name, device), []
    tensors = [x for x in arguments.values() if torch.is_tensor(x)]
    replay = graphs.capture(lambda: found.append(effects(name, arguments)), tensors)
    for _ in range(2):
        replay()
        assert_same_bits(found[-1], effects(name, eager))


@every_operator
def test_the_bits_repeat_on_any_number_of_threads(name, device):
    before, runs = torch.get_num_threads(), []
    arguments = [arguments_of(name, device, batch=601) for _ in range(2)]

    def on_threads(**given):
        torch.set_num_threads(1 + 2 * len(runs))
        return getattr(ops, name)(**given)

    try:
        for given in arguments:
            runs.append(effects(name, given, on_threads))
    finally:
        torch.set_num_threads(before)
    assert_same_bits(*runs)


@every_operator
def test_every_instruction_set_agrees_with_the_reference(name):
    device = torch.device("cpu")
    expected = effects(name, arguments_of(name, device, 21), getattr(ops.reference, name))
    for isa in cpu.supported_isas():
        with cpu.using_isa(isa):
            found = effects(name, arguments_of(name, device, 21))
        for x, y in zip(found, expected, strict=True):
            assert_near(x.double(), y.double(), 1e-4, isa)


@every_operator
def test_an_empty_batch_works(name, device):
    expected = effects(name, arguments_of(name, device, 0), getattr(ops.reference, name))
    assert_same_bits(effects(name, arguments_of(name, device, 0)), expected)


FAULTS = {
    "shape": lambda x: x.unsqueeze(-1).expand(*x.shape, 11).unsqueeze(0),
    "type": lambda x: x.to(torch.complex64),
    "device": lambda x: x.to("meta" if x.is_cpu else "cpu"),
}


@every_operator
@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_argument_is_named(name, fault, device):
    arguments = arguments_of(name, device)
    for key in (key for key, x in arguments.items() if torch.is_tensor(x)):
        # The argument that the others are measured against may be blamed on one of them.
        sets_them = key in {"combined", "x", "gate", "log_coeffs", "logits", "head", "q", "rewards"}
        blamed = r"^\w+ (must|is on)" if sets_them and fault != "type" else f"^{key} "
        if name == "logcumsumexp" and fault == "device":
            continue
        with pytest.raises(ValueError, match=blamed):
            getattr(ops, name)(**arguments | {key: FAULTS[fault](arguments[key])})


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("batch_invariant_logp", {"logits": torch.zeros(3, 10, 0)}, "V is 0"),
        ("batch_invariant_logp", {"target_ids": torch.zeros(3, 10)}, "target_ids must be int"),
        ("gated_delta_update", {"indices": torch.tensor([0, 3, 1])}, "indices holds 3"),
        ("gated_delta_update", {"indices": torch.tensor([2, 0, 2])}, "indices names a slot twice"),
        ("gated_delta_update", {"cu_seqlens": torch.tensor([0, 10])}, "cu_seqlens needs a batch"),
        ("gated_delta_update", {"v": torch.zeros(3, 10, 3, 6)}, "v has 3 heads"),
        ("mingru_gate", {"combined": torch.zeros(3, 20)}, "combined must end in three"),
        ("sample_actions", {"heads": (2, 5)}, "heads .* take 7 logits"),
        ("sample_actions", {"log_std": None}, "need log_std"),
        ("sample_logits", {"logprobs": torch.zeros(1).expand(3)}, "logprobs is written to"),
    ],
)
def test_sizes_and_indices_that_make_no_sense_are_refused(name, changes, message):
    with pytest.raises(ValueError, match=message):
        getattr(ops, name)(**arguments_of(name, torch.device("cpu")) | changes)


def test_a_second_derivative_is_refused_and_not_silently_zero():
    x = torch.randn(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(ops.rmsnorm(x, None, 1e-5).sum(), x, create_graph=True)


def test_the_operators_need_neither_dynamo_nor_the_trainer():
    program = (
        "import sys, torch; from puffer_train import ops\n"
        "ops.rmsnorm(torch.ones(2, 3, requires_grad=True), None, 1e-5).sum().backward()\n"
        "print(*sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    modules = set(done.stdout.split())
    assert "puffer_train.ops" in modules, done.stderr
    assert not modules & {"torch._dynamo", "gymnasium", "rich", "puffer_train.config"}


def test_the_module_gives_the_same_by_steps_as_by_sequences_and_learns(device):
    torch.manual_seed(0)
    layer, x = nn.MinGRU(5, 8, bias=True).to(device), torch.randn(3, 6, 5, device=device)
    out, final = layer(x)
    state = None
    for step in range(6):
        one, state = layer(x[:, step], state)
        assert_near(one, out[:, step], 1e-5)
    assert_near(state, final, 1e-5)
    with torch.autocast(device.type, BF16):
        narrow, state = layer(x)
        out, _ = ops.reference.mingru_scan(layer.linear(x), layer.initial_state(3))
    assert (narrow.dtype, state.dtype) == (BF16, torch.float32)
    found, expected = (
        torch.autograd.grad(y.sum(), layer.linear.weight, retain_graph=True)[0]
        for y in (narrow, out)
    )
    assert_near(found, expected, 1e-2)


@every_operator
def test_without_kernels_it_gives_the_same_and_says_once_that_it_is_slower(
    name, device, monkeypatch, caplog, request
):
    expected = effects(name, arguments_of(name, device))
    library._obstacle.cache_clear()
    request.addfinalizer(library._obstacle.cache_clear)
    monkeypatch.setattr(cpu, "_extension", lambda: "the CPU extension is not built")
    monkeypatch.setattr(lazy_torch, "build", lambda: lazy_torch.Build(cuda=None, hip="6.3"))
    functions = [getattr(ops, name)]
    if name == "rmsnorm":
        torch.compiler.reset()
        functions.insert(0, torch.compile(ops.rmsnorm, fullgraph=True, backend="aot_eager"))
    for function in functions:
        with Recorder() if function is functions[-1] else contextlib.nullcontext() as recorder:
            found = effects(name, arguments_of(name, device), function)
        for pair in zip(found, expected, strict=True):
            assert_near(*(x.double() for x in pair), 2e-5)  # each is within 1e-5 of float64
    assert not recorder.calls
    assert caplog.text.count("slower") == 1
