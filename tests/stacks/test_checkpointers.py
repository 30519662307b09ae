"""DeepSpeed's, Megatron's, fairscale's and torch-remat's checkpointing. checkpointer_jobs.py runs the jobs."""

import pytest

from stacks.engine_jobs import needs

pytestmark = needs("deepspeed", "megatron", "fairscale", "torch_remat")

WHOLE = ("deepspeed", "deepspeed hooks", "megatron", "megatron without output", "fairscale")
# An engine, what its blocks hold, and the cause of what stock then gets wrong.
CASES = [
    *((engine, "dropout", None) for engine in WHOLE),
    *((engine, "attribute", "module-state") for engine in (*WHOLE, "remat", "deepspeed tiles")),
    *((engine, "statistics", "repeated-side-effect") for engine in (*WHOLE[:4], "remat")),
    *((engine, "autocast", "ambient-mode") for engine in WHOLE),
    ("fairscale", "statistics", None),
    ("remat", "plain", None),
    ("remat", "dropout", "randomness"),
    ("deepspeed", "tracker of deepspeed", None),
    ("deepspeed hooks", "tracker of deepspeed", None),
    ("megatron", "tracker of megatron", None),
    ("megatron without output", "tracker of megatron", None),
    ("megatron", "tracker and attribute", "module-state"),
    ("torch", "tracker of deepspeed", "randomness"),
    ("torch", "tracker of megatron", "randomness"),
    ("deepspeed tiles", "dropout", "stops"),
]


@pytest.mark.parametrize(("engine", "middle", "cause"), CASES)
def test_an_engine(engine, middle, cause, results_of):
    found = results_of("stacks.checkpointer_jobs")[engine, middle]
    if cause is None:
        found.assert_healthy()
    elif cause == "stops":
        assert found.stock != [] and "error[randomness]" in found.repaired[0]
    else:
        finding = found.assert_repaired("", cause, "")
        assert finding.locations[0].file.endswith(("checkpointer_jobs.py", "parts.py"))
        assert engine == "torch" or "preserve_rng_state=True" not in finding.fix
