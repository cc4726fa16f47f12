"""What each suite measures. A suite yields one record for each comparison, as it finishes."""

import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from benchmarks import report, workloads
from benchmarks.measure import Contestant, Effort, Record, compare
from benchmarks.workloads import Sizes

COMPILED = Contestant("gradkiln", "gradkiln", "compiled")
EAGER = Contestant("gradkiln", "gradkiln", "eager", caches=False)
BRIDGED = Contestant(report.BRIDGED, "torch", "gradkiln")
NUMPY = Contestant("NumPy", "numpy", "eager", caches=False)
PEERS = {
    "torch": Contestant("PyTorch", "torch", "eager", caches=False),
    "torch.compile": Contestant("torch.compile", "torch", "compiled", may_refuse=True),
    "jax": Contestant("jax.jit", "jax", "compiled"),
    "onnxruntime": Contestant("ONNX Runtime", "onnxruntime", "compiled", caches=False),
}
# The loop as most people write it. The ratio is still to the fastest peer.
PLAIN_SCAN = Contestant("jax.jit, no checkpoint", "jax", "plain", caches=False)


def competes(contestant: Contestant, name: str) -> bool:
    """Whether the workload is written for this contestant."""
    if contestant.library == "onnxruntime":
        return name in workloads.NETWORKS and name in workloads.PREDICTIONS
    if contestant.library == "jax":
        return name not in workloads.NETWORKS
    if contestant.library == "torch":
        # `torch.compile` would unroll the thousand steps of `ode` into one graph.
        return name not in workloads.ARRAYS and (name, contestant.mode) != ("ode", "compiled")
    return True


@dataclass(frozen=True)
class Plan:
    """The choices made on the command line."""

    names: Sequence[str] | None
    peers: Sequence[Contestant]
    peers_only: bool
    effort: Effort

    def chosen(self, names: Sequence[str]) -> list[str]:
        return [name for name in names if self.names is None or name in self.names]

    def race(self, name: str, sizes: Sizes, contestants: Sequence[Contestant], *, starts: bool = False) -> Record:
        entered = [
            contestant
            for contestant in contestants
            if competes(contestant, name)
            and not (self.peers_only and "gradkiln" in (contestant.library, contestant.mode))
        ]
        effort = replace(self.effort, warm_start=self.effort.warm_start and starts)
        return {"title": name} | compare(name, sizes, entered, effort)


def ten_workloads(plan: Plan) -> Iterator[Record]:
    """the ten small steps, compiled, beside the peers"""
    for name in plan.chosen(workloads.STEPS):
        extra = [PLAIN_SCAN] if name == "ode" and PEERS["jax"] in plan.peers else []
        yield plan.race(name, {}, [COMPILED, *plan.peers, *extra], starts=True)


def networks(plan: Plan) -> Iterator[Record]:
    """networks as people build them, beside PyTorch, and for prediction ONNX Runtime"""
    for name in plan.chosen(workloads.NETWORKS):
        yield plan.race(name, {}, [COMPILED, *plan.peers], starts=True)


def arrays(plan: Plan) -> Iterator[Record]:
    """loops, factorisations and a write to one row in float64, beside JAX"""
    for name in plan.chosen(workloads.ARRAYS):
        yield plan.race(name, {}, [COMPILED, *plan.peers], starts=True)


def everything(plan: Plan) -> Iterator[Record]:
    """workloads, networks and arrays"""
    for suite in (ten_workloads, networks, arrays):
        yield from suite(plan)


def pytorch(plan: Plan) -> Iterator[Record]:
    """PyTorch's unchanged steps under `gk.jit`, beside our own and torch.compile"""
    for name in plan.chosen([*workloads.STEPS, "cell", *workloads.GRADIENTS, *workloads.NETWORKS]):
        # The Python loop of `ode` is unrolled, and its thousand steps may not compile in time.
        yield plan.race(name, {}, [replace(BRIDGED, may_refuse=name == "ode"), COMPILED, *plan.peers])


def sizes(plan: Plan) -> Iterator[Record]:
    """widths and batches halved, doubled and odd; a hand-written cell; float64 gradients of array programs"""
    for name in plan.chosen([*workloads.STEPS, *workloads.NETWORKS, *workloads.ARRAYS]):
        for variant, changed in workloads.variants(name).items():
            yield plan.race(name, changed, [COMPILED, *plan.peers]) | {"title": f"{name}, {variant}"}
    for name in plan.chosen(["cell", *workloads.GRADIENTS]):
        yield plan.race(name, {}, [COMPILED, *plan.peers])


def products(plan: Plan) -> Iterator[Record]:
    """a 1024×1024×1024 product beside NumPy's BLAS"""
    for bits in (32, 64):
        yield plan.race("product", {"bits": bits}, [COMPILED, NUMPY]) | {"title": f"float{bits}"}


def eager(plan: Plan) -> Iterator[Record]:
    """steps without `jit`, beside PyTorch's"""
    for name in plan.chosen([name for name in workloads.STEPS if name != "ode"] + ["unet", "resnet", "gpt"]):
        yield plan.race(name, {}, [EAGER, PEERS["torch"]])


def scaling(plan: Plan) -> Iterator[Record]:
    """ten times the batch, the sequence or the length of the trace; the time to import"""
    grown = {name: ["batch"] for name in ("mlp", "pinn", "mnist", "cnn", "transformer")}
    grown |= {"ode": ["steps"], "lstm": ["batch", "steps"], "gru": ["batch", "steps"], "chain": ["operations"]}
    for name in plan.chosen(list(grown)):
        usual = workloads.WORKLOADS[name].sizes
        larger = [replace(COMPILED, label=f"{key} ×10", sizes=((key, 10 * usual[key]),)) for key in grown[name]]
        yield plan.race(name, {}, [COMPILED, *larger])


def design(plan: Plan) -> Iterator[Record]:
    """reverse against forward mode as an LSTM grows; 1,000 steps of `tiny` eagerly, compiled, and as one loop"""
    if plan.chosen(["flat_lstm"]):
        modes = [Contestant("reverse", "gradkiln", "compiled"), Contestant("forward", "gradkiln", "forward")]
        for hidden in (1, 2, 4, 8, 16, 24):
            parameters = workloads.problem("flat_lstm", hidden=hidden).weights["flat"].size
            record = plan.race("flat_lstm", {"hidden": hidden}, modes)
            yield record | {"title": f"LSTM, {parameters} parameters", "parameters": parameters}
    if plan.chosen(["tiny_loop"]):
        labels = {"eager": "eager", "compiled": "jit per step", "scan": "one scan"}
        record = plan.race("tiny_loop", {}, [Contestant(label, "gradkiln", mode) for mode, label in labels.items()])
        yield record | {"title": "tiny, 1,000 steps"}


def import_seconds(rounds: int) -> dict[str, float]:
    """The best time to import NumPy, and to import gradkiln, in a new process."""
    times: dict[str, list[float]] = {"numpy": [], "gradkiln": []}
    for _ in range(rounds):
        for module, seconds in times.items():
            program = f"from time import perf_counter as now; start = now(); import {module}; print(now() - start)"
            seconds.append(float(subprocess.check_output([sys.executable, "-c", program])))
    return {module: min(seconds) for module, seconds in times.items()}


SUITES = {
    "all": everything,
    "workloads": ten_workloads,
    "networks": networks,
    "arrays": arrays,
    "pytorch": pytorch,
    "sizes": sizes,
    "products": products,
    "eager": eager,
    "scaling": scaling,
    "design": design,
}
