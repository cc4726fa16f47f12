"""Every operation and edge value that has a C form: no warnings, no undefined behaviour, NumPy's numbers."""

import pytest
from export_support import SANITIZED, STRICT, run, run_self_test
from operations.records import all_records
from operations.test_operations import operands
from operations.test_operations import run as apply

import gradkiln as gk

GROUPS = 6


def has_c_form(call, folder):
    try:
        gk.export_c(*call, path=folder)
    except ValueError as error:
        if "needs Python" not in str(error):
            raise
        return False
    return True


@pytest.mark.slow
@pytest.mark.parametrize("group", range(GROUPS))
def test_operations(group, tmp_path):
    calls = {
        f"{record.name} {number}": (lambda *inputs, record=record, own=own: apply(record, own, inputs), *operands(own))
        for record in all_records()[group::GROUPS]
        for number, own in enumerate(record.samples + record.edges)
        if record.traceable
    }
    calls = {name: call for name, call in calls.items() if has_c_form(call, tmp_path)}
    export = gk.export_c(calls, path=tmp_path, self_test=True)
    run("clang", *STRICT, "-fsyntax-only", *export.files[::2])
    run("c++", *STRICT[1:], "-x", "c++", "-fsyntax-only", *export.files[::2])
    run("gcc", *STRICT, "-O2", "-c", "model.c", folder=tmp_path)
    run_self_test(export, "gcc", [*SANITIZED, "-O0", "-fsanitize=float-cast-overflow"])
