"""What the names of host ranges mean under any recorder: steps, phases, escaped labels, the stop.

The constants are SQL over the columns `name` and `kind`, for dialects that work piece by piece. Other
readers pass their query through `interpret`.
"""

from __future__ import annotations

from stepscope.runfolder.labels import (
    ESCAPE_PREFIX,
    MODULE_PREFIX,
    NEW_PASS,
    PADDLE_STEP_PREFIX,
    PHASE_PREFIX,
    STEP_PREFIX,
    STOP,
)
from stepscope.trace.kernels import communicates
from stepscope.trace.schema import PHASES
from stepscope.trace.sql import literals, lookup

_ROLES_OF_MARKS = {
    "data": ("data", "dataloader", "data_load", "data_loading", "load_data", "load_batch"),
    "forward": ("forward", "distributeddataparallel.forward", "fullyshardeddataparallel.forward"),
    "backward": ("backward",),
    "optimizer": ("optimizer", "optimizer_step"),
}

STEP_NUMBER = "try_cast(name[strpos(name, '#') + 1:] AS UINTEGER)"
_OWN_PHASE = f"split_part(name[{len(PHASE_PREFIX) + 1}:], '#', 1)"


def _decoded(text: str) -> str:
    return f"coalesce(try(url_decode({text})), {text})"


SPECIAL_KIND = f"""CASE WHEN name = '{STOP}' THEN 'stop'
    WHEN (starts_with(name, '{STEP_PREFIX}') OR starts_with(name, '{PADDLE_STEP_PREFIX}'))
        AND {STEP_NUMBER} IS NOT NULL THEN 'step'
    WHEN starts_with(name, '{PHASE_PREFIX}') AND {_OWN_PHASE} IN {literals([*PHASES[:-1], NEW_PASS])} THEN 'phase'
    WHEN starts_with(name, '{MODULE_PREFIX}') THEN 'module'
    WHEN starts_with(name, 'gloo:') OR starts_with(name, 'mpi:') OR starts_with(name, 'c10d::')
        OR starts_with(name, '_c10d_functional::') THEN 'collective' END"""
"""The kind that its name gives an operator or a mark, or NULL."""

NAME = f"""CASE WHEN kind = 'phase' AND contains(name, '#') THEN {_decoded("name[strpos(name, '#') + 1:]")}
    WHEN kind = 'phase' THEN {_OWN_PHASE}
    WHEN kind = 'module' THEN {_decoded(f"name[{len(MODULE_PREFIX) + 1}:]")}
    WHEN starts_with(name, '{ESCAPE_PREFIX}') THEN {_decoded(f"name[{len(ESCAPE_PREFIX) + 1}:]")}
    ELSE name END"""

ROLE = f"""CASE WHEN kind = 'phase' THEN split_part({_OWN_PHASE}, '.', 1)
    WHEN kind = 'module' THEN 'forward'
    WHEN kind = 'python' THEN CASE WHEN starts_with(name, 'nn.Module: ') THEN 'forward' END
    WHEN kind NOT IN ('operator', 'mark') THEN NULL
    WHEN starts_with(name, 'enumerate(DataLoader)#') OR starts_with(name, 'enumerate(DataPipe)#') THEN 'data'
    WHEN starts_with(name, 'Optimizer.step#') OR starts_with(name, 'Optimizer.zero_grad#') THEN 'optimizer'
    WHEN kind = 'operator' AND (starts_with(name, 'autograd::engine::evaluate_function')
        OR starts_with(name, 'torch::autograd::') OR starts_with(name, 'torch.distributed.ddp.reducer::copy'))
        THEN 'backward'
    WHEN NOT starts_with(name, 'aten::') THEN {lookup("lower(trim(name, '# '))", _ROLES_OF_MARKS)} END"""

LOADER = f"""CASE WHEN kind = 'phase' AND {_OWN_PHASE} = '{NEW_PASS}' THEN 'restart'
    WHEN name = 'aten::random_' THEN 'restart' -- a new DataLoader iterator draws its seed
    WHEN starts_with(name, 'enumerate(DataLoader)#_SingleProcess') THEN 'inline'
    WHEN starts_with(name, 'enumerate(DataLoader)#_MultiProcess') THEN 'workers' END"""

IS_COLLECTIVE_KERNEL = communicates()


def device_kind(kind: str) -> str:
    """For files that store a kind: a kernel may since have come to be known as communication."""
    return f"CASE WHEN {kind} = 'kernel' AND {IS_COLLECTIVE_KERNEL} THEN 'collective' ELSE {kind} END"


ANNOUNCES_DEVICE = "(starts_with(name, 'nccl:') OR starts_with(name, 'xccl:') OR starts_with(name, 'hccl:'))"

STARTS_A_KERNEL = "regexp_matches(name, 'Launch(Cooperative)?Kernel|KernelLaunch|GraphLaunch')"


def interpret(host_events: str) -> str:
    """Read the names in a query for host events. Any `finished`, `step_label`, `role` or `loader` of its own holds."""
    optional = "true AS finished, NULL::BIGINT AS step_label, NULL::VARCHAR AS role, NULL::VARCHAR AS loader"
    kind = f"coalesce(CASE WHEN kind IN ('operator', 'mark') THEN {SPECIAL_KIND} END, kind)"
    return cut_at_stop(
        f"""SELECT * REPLACE ({NAME} AS name, coalesce(role, {ROLE}) AS role, coalesce(loader, {LOADER}) AS loader,
            coalesce(step_label, CASE WHEN kind = 'step' THEN {STEP_NUMBER} END) AS step_label)
        FROM (SELECT * REPLACE ({kind} AS kind)
              FROM (({host_events}) UNION ALL BY NAME (SELECT {optional} WHERE false)))"""
    )


def cut_at_stop(host_events: str) -> str:
    """Drop the rows of kind `stop`, and mark as unfinished what outlasts them on their thread."""
    return f"""SELECT * EXCLUDE (stop_ns) REPLACE (
            coalesce(finished, true) AND NOT coalesce(start_ns::HUGEINT + duration_ns > stop_ns, false) AS finished)
        FROM ({host_events}) LEFT JOIN (
            SELECT thread, max(start_ns) AS stop_ns FROM ({host_events}) WHERE kind = 'stop' GROUP BY thread
        ) USING (thread) WHERE kind IS DISTINCT FROM 'stop'"""
