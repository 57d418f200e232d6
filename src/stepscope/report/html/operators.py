"""The operator and kernel tables."""

from __future__ import annotations

from stepscope.report.html.panels import Column, Section, section, table
from stepscope.report.summary import Record


def operator_section(
    operators: list[Record], kernels: list[Record], families: list[Record], ranks: int, most: int
) -> list[Section]:
    side = "device" if any(row["device_self_ms"] for row in operators) else "host"
    scope = "Over the whole trace" + (f", added over {ranks:,} ranks." if ranks > 1 else ".")
    of_operators = [
        Column("Operator", "name", "name"),
        Column("Calls", "calls", "count"),
        Column("Host total", "host_total_ms", "ms"),
        Column("Host self", "host_self_ms", "ms"),
        Column("Device total", "device_total_ms", "ms"),
        Column("Device self", "device_self_ms", "ms"),
        Column("FLOPs", "flops", "flops"),
        Column(f"Share of {side}", f"{side}_share", "share"),
    ]
    of_kernels = [
        Column("Kernel", "name", "name"),
        Column("Kind", "kind", "text"),
        Column("Calls", "calls", "count"),
        *(Column(name.capitalize(), f"device_{name}_ms", "ms") for name in ("total", "mean", "min", "max")),
        Column("Share", "device_share", "share"),
    ]
    of_families = [
        Column("Family", "family", "text"),
        Column("Precision", "precision", "text"),
        Column("Calls", "calls", "count"),
        Column("Total", "device_total_ms", "ms"),
        Column("A step", "step_ms", "ms"),
        Column("Share", "device_share", "share"),
        Column("Top kernel", "top_kernel", "name"),
    ]
    lead = f"{scope} Self time leaves out the operators inside."
    return section(
        "operators",
        "Operators",
        table(
            "family-table",
            "Device work by family",
            families,
            of_families,
            most=most,
            by="device_total_ms",
            lead=f"{scope} Work that overlaps counts for each family.",
        ),
        table(
            "operator-table",
            "Operators",
            operators,
            of_operators,
            most=most,
            by=f"{side}_self_ms",
            lead=lead,
            searched=True,
        ),
        table(
            "kernel-table", "Kernels", kernels, of_kernels, most=most, by="device_total_ms", lead=scope, searched=True
        ),
    )
