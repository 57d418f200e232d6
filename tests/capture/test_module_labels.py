"""Labelling modules leaves the job as it was."""

import copy
import pickle
import traceback
import weakref

import pytest
import torch
from support import captures, loop, manifests, needs_hidden_frames, sql
from torch import nn

from stepscope import Profiler, StepscopeError, TorchBackend

pytestmark = pytest.mark.heavy

ORIGINAL = vars(nn.Module)["__call__"]


class Passing(nn.Module):
    """Overrides `__call__`, as the layers of Transformers do. torch.compile then guards on `Module.__call__`."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def __call__(self, x):
        return super().__call__(x)

    def forward(self, x):
        return self.linear(x).sin()


class Breaking(Passing):
    def forward(self, x):
        x = x.cos()
        torch._dynamo.graph_break()
        return self.linear(x)


class Net(nn.Module):
    def __init__(self, middle=Passing):
        super().__init__()
        self.first, self.middle, self.hooked = Passing(), middle(), nn.Linear(4, 4)
        self.hooked.register_forward_hook(double)

    def forward(self, x):
        return self.hooked(self.middle(self.first(x)))


def double(module, inputs, output):
    return output * 2


def labels(folder):
    return {name for (name,) in sql(folder, "SELECT name FROM host_events WHERE kind = 'module'")}


def compiled_model(model, **options):
    return torch.compile(model, **options)


def compiled_function(model, **options):
    return torch.compile(lambda x: model(x).exp(), **options)


def compiled_in_place(model, **options):
    model.first.compile(**options)
    model.middle = torch.compile(model.middle, **options)
    return model


@pytest.mark.parametrize("middle", [Passing, Breaking])
@pytest.mark.parametrize("form", [compiled_model, compiled_function, compiled_in_place])
def test_compiled_code_is_the_same_whenever_the_window_comes(tmp_path, form, middle):
    def compilations(window):
        torch.compiler.reset()
        torch.manual_seed(0)
        graphs, results, model = [], [], Net(middle)
        call = form(model, backend=lambda graph, inputs: graphs.append(len(graph.graph.nodes)) or graph.forward)
        actions = dict.fromkeys(range(4), lambda: results.append(call(torch.ones(4)).tolist()))
        loop(Profiler(tmp_path / str(window), window, model=model, warmup=0), 4, actions=actions)
        return graphs, results

    assert compilations(None) == compilations("0:2") == compilations("1:3")
    assert all(not capture["faults"] for capture in manifests(tmp_path / "1:3")[0]["captures"])
    if form is compiled_in_place:
        expected = {"(model): Net", "first: Passing", f"middle: {middle.__name__}", "hooked: Linear"}
        assert labels(tmp_path / "0:2") >= expected <= labels(tmp_path / "1:3")


def test_a_reset_of_the_compiler_inside_the_window_costs_no_graph(tmp_path):
    model, graphs = Net(), []

    def compile_afresh():
        torch.compiler.reset()
        torch.compile(model, fullgraph=True, backend=lambda graph, _: graphs.append(1) or graph.forward)(torch.ones(4))

    loop(Profiler(tmp_path, "1:2", model=model), 2, actions={1: compile_afresh})
    assert graphs == [1] and vars(nn.Module)["__call__"] is ORIGINAL


@pytest.mark.parametrize("strict", [True, False])
def test_a_model_can_be_exported_inside_the_window(tmp_path, strict):
    model, x = Net(), torch.ones(4)
    actions = {1: lambda: torch.export.export(model, (x,), strict=strict), 2: lambda: model(x)}
    loop(Profiler(tmp_path, "1:3", model=model), 3, actions=actions)
    assert "first.linear: Linear" in labels(tmp_path)


def test_labels_last_only_as_long_as_the_window(tmp_path):
    model, seen = Net(), []

    def look():
        model(torch.ones(4))
        seen.append(vars(nn.Module)["__call__"] is ORIGINAL)

    loop(Profiler(tmp_path, "2:3", model=model), 4, actions=dict.fromkeys(range(4), look))
    assert seen == [True, True, False, True]


@pytest.mark.parametrize("options", [{}, {"model": "auto", "backend": TorchBackend(host=False)}])
def test_no_labels_unless_they_are_asked_for_and_of_use(tmp_path, options):
    seen = []
    loop(Profiler(tmp_path, "1:2", **options), 2, actions={1: lambda: seen.append(vars(nn.Module)["__call__"])})
    assert seen == [ORIGINAL]


def test_a_model_can_be_copied_pickled_and_traced_inside_the_window(tmp_path):
    model, x, results = nn.Sequential(nn.Linear(4, 4), nn.ReLU()), torch.ones(4), []
    before = pickle.dumps(model)

    def use():
        assert len(pickle.dumps(model)) == len(before)
        results.extend(each(x).tolist() for each in (copy.deepcopy(model), torch.fx.symbolic_trace(model)))

    loop(Profiler(tmp_path, "1:2", model=model), 2, actions={1: use})
    assert results == [model(x).tolist()] * 2 and vars(nn.Module)["__call__"] is ORIGINAL


def test_the_fast_path_that_hooks_would_turn_off_stays_on(tmp_path):
    layer = nn.TransformerEncoderLayer(8, 2, batch_first=True).eval()
    with torch.no_grad():
        loop(Profiler(tmp_path, "1:2", model=layer), 2, actions={1: lambda: layer(torch.ones(1, 2, 8))})
    query = "SELECT module FROM host_events WHERE name = 'aten::_transformer_encoder_layer_fwd'"
    assert sql(tmp_path, query) == [("(model)",)]


@needs_hidden_frames
def test_an_error_in_a_module_keeps_its_traceback_and_ends_its_ranges(tmp_path):
    model, files = Net(), []

    def fail():
        try:
            model(torch.ones(5))
        except RuntimeError as error:
            files.append([frame.filename for frame in traceback.extract_tb(error.__traceback__)])
        torch.ones(1).neg()

    loop(Profiler(tmp_path, "2:3", model=model), 3, actions={0: fail, 2: fail})
    assert files[0] == files[1]
    assert sql(tmp_path, "SELECT module FROM host_events WHERE name = 'aten::neg'") == [(None,)]


def test_the_profiler_keeps_no_model_alive(tmp_path):
    model = nn.Sequential(nn.Linear(4, 4))
    alive = weakref.ref(model)
    with Profiler(tmp_path, "0:1,2:3", model=model) as profiler:
        model(torch.ones(4))
        del model
        assert alive() is None
        for _ in range(3):
            profiler.step()
    assert [status for status, _ in captures(tmp_path)] == ["complete"] * 2


@pytest.mark.parametrize("model", ["resnet", 3, [nn.ReLU(), None], True])
def test_what_is_no_model_is_refused(tmp_path, model):
    with pytest.raises(StepscopeError, match=r"model must be a torch\.nn\.Module"):
        Profiler(tmp_path, model=model)
