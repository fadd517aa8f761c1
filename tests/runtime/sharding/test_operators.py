"""Every operator in PyTorch's op_db, on sharded tensors, against its plain result."""

import json
import os

from modules import on

SCRIPT = f"""
    import json
    abreast.start(**{on(3)}, max_restarts=0)
    from operators import check_operators

    log = open(f"case-{{abreast.rank()}}", "w")
    abreast.barrier()
    found = check_operators(lambda name: True, int(sys.argv[1]), log)
    assert not found.failures, "\\n".join(map(": ".join, found.failures.items()))
    print(json.dumps([found.cases, sorted(found.divided)]))
"""


def test_values_strides_aliasing_and_gradients(scripts):
    """Three samples of each operator, or all of them under `make test-slow`."""
    job = scripts.start(SCRIPT, 0 if os.environ.get("ABREAST_SLOW") else 3)
    try:
        cases, divided = json.loads(job.finish(seconds=1700).partition("\n")[0])
    finally:
        print("the last case was", (scripts.folder / "case-0").read_text())
    assert len(cases) > 600
    # A rule that never applied would pass too, through the gather.
    assert len(divided) > 250
    for name in ("addmm", "cat", "convolution_backward", "index", "native_batch_norm", "sum"):
        assert f"aten::{name}" in divided
