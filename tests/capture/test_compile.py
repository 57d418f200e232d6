"""Marks and windows leave torch.compile's work as it would have been."""

import sys

import pytest
import torch
from support import captures, execute, loop, manifests, operators_of

import stepscope
from stepscope import Profiler

pytestmark = pytest.mark.heavy


@pytest.fixture
def compile_():
    """torch.compile, with the sizes of the graphs that it makes in `compile_.graphs`."""

    def compile_(function, **options):
        return torch.compile(function, backend=backend, **options)

    def backend(graph, inputs):
        compile_.graphs.append(len(graph.graph.nodes))
        return graph.forward

    compile_.graphs = []
    torch.compiler.reset()
    return compile_


@stepscope.mark("decorated", color="olive")
def decorated(x):
    return x.sin()


def test_every_form_of_mark_compiles_whole_and_once(tmp_path, compile_):
    profiler = Profiler(tmp_path, "2:4")

    @profiler.capture("decorated alone")
    def double(x):
        return x * 2

    def marked(x):
        handle = stepscope.start_mark("handle", domain="d")
        with stepscope.mark("block", category=1), profiler.capture("alone"):
            x = double(decorated(x.cos()))
        x = stepscope.mark("applied here")(lambda y: y + 1)(x)
        handle.end()
        stepscope.step()
        return x

    compiled = compile_(marked, fullgraph=True)
    compile_(lambda x: x.cos().sin() * 2 + 1, fullgraph=True)(torch.ones(2))
    loop(profiler, 6, actions=dict.fromkeys(range(6), lambda: compiled(torch.ones(2))))

    assert len(compile_.graphs) == 2 and len(set(compile_.graphs)) == 1
    assert captures(tmp_path) == [("complete", [2, 3])] and "block" not in operators_of(tmp_path)


@pytest.mark.parametrize("window", ["0:2", "2:4"])
def test_a_graph_break_inside_a_mark_leaves_both_halves_compiled(tmp_path, compile_, window):
    def broken(x):
        with stepscope.mark("around the break"):
            x = x.sin()
            torch._dynamo.graph_break()
            return x.cos()

    compiled, results = compile_(broken), []
    loop(
        Profiler(tmp_path, window), 5, actions=dict.fromkeys(range(5), lambda: results.append(compiled(torch.ones(1))))
    )
    assert len(compile_.graphs) == 2 and results == [torch.ones(1).sin().cos()] * 5


def test_a_window_does_not_begin_inside_the_compiled_call_where_the_last_ended(tmp_path, compile_):
    step = torch.compiler.disable(stepscope.step)

    def train(x):
        x = x.sin()
        step()
        return x.cos()

    compiled = compile_(train)
    with Profiler(tmp_path, "1:2,2:3,4:5"):
        for _ in range(6):
            compiled(torch.ones(1))

    assert captures(tmp_path) == [("complete", [1]), ("skipped", []), ("complete", [4])]
    assert "leave a step between them" in manifests(tmp_path)[0]["captures"][1]["reason"]


def test_marked_functions_do_not_share_one_limit_on_recompiles(compile_):
    for number in range(10):
        function = stepscope.mark("same")(eval(f"lambda x: x + {number}"))
        assert compile_(function, fullgraph=True)(torch.zeros(1)) == number


@pytest.mark.parametrize("breaks", [False, True])
def test_a_stored_mark_leaves_a_function_compiled(tmp_path, compile_, breaks):
    timed = stepscope.mark("stored")

    def function(x):
        with timed:
            x = x.sin()
            if breaks:
                torch._dynamo.graph_break()
            return x.cos()

    compiled, results = compile_(function, fullgraph=not breaks), []
    loop(Profiler(tmp_path, "1:3"), 4, actions=dict.fromkeys(range(4), lambda: results.append(compiled(torch.ones(1)))))
    assert len(compile_.graphs) == 1 + breaks and results == [torch.ones(1).sin().cos()] * 4


def test_so_does_one_that_was_made_before_torch_was_imported():
    job = "import stepscope; timed = stepscope.mark('a'); import torch\ndef f(x):\n with timed: return x + 1\n"
    job += "print(torch.compile(f, fullgraph=True, backend='eager')(torch.ones(())).item())"
    assert execute(sys.executable, "-c", job).stdout == "2.0\n"
