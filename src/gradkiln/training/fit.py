"""`gk.fit`: the usual loop around a compiled training step."""

from __future__ import annotations

import math
import numbers
import os
import signal
import statistics
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tqdm import tqdm

import gradkiln as gk
from gradkiln.array import random
from gradkiln.formats.checkpoints import restore, states_of
from gradkiln.formats.storage import PathLike
from gradkiln.nn import Module
from gradkiln.optim import Optimizer
from gradkiln.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from gradkiln.training import steps
from gradkiln.training.distributed import DistributedOptimizer
from gradkiln.training.examples import Examples
from gradkiln.training.history import Callback, History
from gradkiln.training.team import Team
from gradkiln.training.world import world


def fit(
    model: Module,
    loss: steps.Measure,
    optimizer: Optimizer,
    data: Sequence[Any],
    *,
    epochs: int = 1,
    batch_size: int = 32,
    shuffle: bool = True,
    drop_last: bool = False,
    seed: int | None = None,
    validation: Sequence[Any] | float | None = None,
    metrics: Any = (),
    patience: int | None = None,
    monitor: str | None = None,
    mode: str | None = None,
    min_delta: float = 0.0,
    scheduler: LRScheduler | None = None,
    schedule_every: str = "epoch",
    clip_norm: float | None = None,
    callbacks: Sequence[Callback | Callable[[History], bool | None]] = (),
    checkpoint: PathLike | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
    jit: bool = True,
    distributed: bool = False,
) -> History:
    """Train `model` to lower `loss(model(*inputs), targets)`, the mean over a batch, for `data = (*inputs, targets)`.

    seed: fixes the order of the examples. By default it is drawn from `gk.random`.
    validation: more data, or the fraction of `data` to hold out. It is measured in eval mode after each epoch.
    metrics: "accuracy", "binary_accuracy", "mae" or functions like the loss; in a list, or in a dict by name.
    patience: stop after this many epochs in which `monitor` gains no more than `min_delta`; end on the best weights.
    monitor: a name in the history, by default "val_loss" or else "loss". `mode` is "min" or "max" for it.
    scheduler: steps after each "epoch" or "step", as `schedule_every` says. ReduceLROnPlateau is given `monitor`.
    clip_norm: the most that the norm of all gradients together may be.
    callbacks: `Callback` objects, or functions of the history to call after each epoch. True stops the training.
    checkpoint: a file that is written after each epoch and every `checkpoint_every` steps, and resumed if it exists.
    jit: False runs the step eagerly, for debugging.
    distributed: split each batch among the ranks of `mpiexec`.

    Ctrl-C finishes the step, writes the checkpoint and returns. A loss that is not finite raises FloatingPointError,
    after the model and optimiser have gone back to where the epoch, or the last checkpoint within it, began.
    """
    if not isinstance(model, Module) or not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"fit: got {type(model).__name__} as the model and {type(optimizer).__name__} as the optimiser; "
            "call it as fit(module, loss, optimizer, data)"
        )
    if isinstance(optimizer, DistributedOptimizer):
        raise TypeError("fit: got a DistributedOptimizer; pass the optimiser that it wraps, and distributed=True")
    if not set(model.parameters()) & {parameter for group in optimizer.param_groups for parameter in group["params"]}:
        raise ValueError("fit: the optimiser has none of the model's parameters; make it from model.parameters()")
    counts = {"epochs": epochs, "batch_size": batch_size, "patience": patience, "checkpoint_every": checkpoint_every}
    for name, count in counts.items():
        optional = count is None and name in ("patience", "checkpoint_every")
        _require(optional or (isinstance(count, numbers.Integral) and count >= 1), name, count, "an integer above 0")
    _require(seed is None or (isinstance(seed, numbers.Integral) and 0 <= seed < 2**64), "seed", seed, "0 to 2**64 - 1")
    _require(clip_norm is None or clip_norm > 0, "clip_norm", clip_norm, "above 0")
    _require(checkpoint_every is None or checkpoint is not None, "checkpoint", None, "a path, for checkpoint_every")
    _require(schedule_every in ("epoch", "step"), "schedule_every", schedule_every, '"epoch" or "step"')
    if scheduler is not None:
        _require(getattr(scheduler, "optimizer", None) is optimizer, "scheduler", scheduler, "one of this optimiser")
        by_step = isinstance(scheduler, ReduceLROnPlateau) and schedule_every == "step"
        _require(not by_step, "schedule_every", schedule_every, '"epoch" for ReduceLROnPlateau')
    _require(isinstance(callbacks, Sequence), "callbacks", callbacks, "a list")
    for callback in callbacks:
        usable = isinstance(callback, Callback) or (callable(callback) and not isinstance(callback, type))
        _require(usable, "callback", callback, "a function of the history, or an instance of gk.Callback")

    training, held_out = Examples.of("data", data), None
    if isinstance(validation, numbers.Real):
        training, held_out = training.split(float(validation))
    elif validation is not None:
        held_out = Examples.of("validation", validation)
        found, wanted = ([array.shape[1:] for array in part.arrays] for part in (held_out, training))
        _require(list(map(len, found)) == list(map(len, wanted)), "validation shapes", found, f"like data's, {wanted}")
    _require(not drop_last or batch_size <= len(training), "batch_size", batch_size, f"at most {len(training)}")

    measures = steps.named_measures(loss, metrics)
    columns = [*measures, *[f"val_{name}" for name in measures if held_out]]
    monitor = monitor or ("val_loss" if held_out else "loss")
    _require(monitor in columns, "monitor", monitor, f"one of {columns}")
    mode = mode or _KNOWN_MODES.get(monitor.removeprefix("val_"))
    _require(mode in ("min", "max"), "mode", mode, f'"min" or "max", to say which way {monitor} is better')
    if isinstance(scheduler, ReduceLROnPlateau):
        _require(scheduler.mode == mode, "ReduceLROnPlateau's mode", scheduler.mode, f"{mode!r} for {monitor}")

    team = world() if distributed else Team()
    stage: Callable[..., Any] = gk.jit if jit else lambda function: function
    run = _Run(
        model=model,
        optimizer=optimizer,
        team=team,
        names=list(measures),
        step=stage(steps.training_step(model, measures, optimizer, clip_norm, team)),
        evaluate=stage(steps.evaluation(model, measures)),
        training=training,
        held_out=held_out,
        batch_size=batch_size,
        epoch_length=len(training) - (len(training) % batch_size if drop_last else 0),
        shuffle=shuffle,
        watch=_Watch(monitor, 1 if mode == "min" else -1, min_delta, patience),
        scheduler=scheduler,
        schedule_every=schedule_every,
        callbacks=callbacks,
        checkpoint=checkpoint,
        checkpoint_every=checkpoint_every,
    )
    run.begin(seed)
    with _in_mode(model, training=True), _deferring_interrupts(run.interrupt):
        run.train(epochs, progress and team.rank == 0)
    return run.history


_KNOWN_MODES = {"loss": "min", "mae": "min", "accuracy": "max", "binary_accuracy": "max"}


def _require(holds: Any, name: str, value: Any, wanted: str) -> None:
    if not holds:
        raise ValueError(f"fit: got {name}={value!r:.80}; it must be {wanted}")


def _say_stop(answers: list[Any]) -> bool:
    """Only a bool counts, as a lambda returns whatever its one call gave."""
    return any(isinstance(answer, bool | np.bool_) and answer for answer in answers)


@contextmanager
def _in_mode(model: Module, training: bool) -> Iterator[None]:
    """A model that is training already keeps the layers that its user has put in eval mode."""
    before = [(module, module.training) for module in model.modules()]
    if not (training and model.training):
        model.train(training)
    try:
        yield
    finally:
        for module, was_training in before:
            module.training = was_training


@contextmanager
def _deferring_interrupts(interrupt: threading.Event) -> Iterator[None]:
    """The first Ctrl-C only sets `interrupt`, so that no update is left half done. A second one acts as usual."""
    main = threading.current_thread() is threading.main_thread()
    if not main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return

    def note(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        interrupt.set()

    signal.signal(signal.SIGINT, note)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)


@dataclass
class _Watch:
    """Early stopping. `sign` makes lower better."""

    monitor: str
    sign: int
    min_delta: float
    patience: int | None

    def best_epoch(self, history: History) -> int | None:
        best, found = math.inf, None
        for epoch, value in enumerate(history.get(self.monitor, ()), 1):
            if self.sign * value < best - self.min_delta:
                best, found = self.sign * value, epoch
        return found

    def is_exhausted(self, history: History) -> bool:
        return self.patience is not None and history.epochs - (self.best_epoch(history) or 0) >= self.patience


@dataclass
class _Place:
    """How far a run has come. With the history, this is what a checkpoint needs beyond the objects' own state."""

    examples: int
    seed: int
    steps: int = 0
    position: int = 0  # Examples done in this epoch,
    totals: list[float] = field(default_factory=list)  # and the sum of each measure over them.
    best_weights: Mapping[str, Any] | None = None


@dataclass
class _Run:
    model: Module
    optimizer: Optimizer
    team: Team
    names: list[str]
    step: Callable[..., Any]
    evaluate: Callable[..., Any]
    training: Examples
    held_out: Examples | None
    batch_size: int
    epoch_length: int
    shuffle: bool
    watch: _Watch
    scheduler: LRScheduler | None
    schedule_every: str
    callbacks: Sequence[Any]
    checkpoint: PathLike | None
    checkpoint_every: int | None

    def __post_init__(self) -> None:
        self.history = History()
        self.interrupt = threading.Event()
        self.durations: deque[float] = deque(maxlen=1000)
        self.step_hooks = [callback.on_step for callback in self.callbacks if isinstance(callback, Callback)]
        self.trained: dict[str, Any] = {"model": self.model, "optimizer": self.optimizer}
        self.trained |= {} if self.scheduler is None else {"scheduler": self.scheduler}
        kept = [callback for callback in self.callbacks if hasattr(callback, "load_state_dict")]
        self.objects = {**self.trained, "random": self.team, "callbacks": kept}

    def begin(self, seed: int | None) -> None:
        if self.checkpoint is not None and self.team.exists(self.checkpoint):
            self.resume(self.checkpoint)
        else:
            self.team.synchronize(self.trained)
            seed = int(random.integers(2**63)) if seed is None else int(seed)
            self.place = _Place(len(self.training), self.team.broadcast(seed))
            self.team.part_streams()
        if (sizes := set(self.team.gather(len(self.training)))) != {len(self.training)}:
            raise ValueError(f"fit: the ranks have {sorted(sizes)} examples; give all the whole data, which fit shards")
        self.record()  # A path that cannot be written is found now, not after an epoch.

    def resume(self, path: PathLike) -> None:
        saved, name = self.team.load(path), os.fspath(path)
        remedy = "remove it, or name another file, to start afresh"
        if not isinstance(saved, dict) or not {"place", "history", "measures"} <= saved.keys():
            raise ValueError(f"fit: {name} exists, but is not a checkpoint of fit; {remedy}")
        place = _Place(**saved["place"])
        for what, found, own in [
            ("number of examples", place.examples, len(self.training)),
            ("measures", saved["measures"], self.measures()),
            ("use of a scheduler", "scheduler" in saved, self.scheduler is not None),
        ]:
            if found != own:
                raise ValueError(f"fit: {name} is from a run whose {what} was {found}, and now it is {own}; {remedy}")
        restore(f"fit: {name}", self.objects, saved)
        self.place, self.history.columns = place, saved["history"]

    def measures(self) -> list[str]:
        return [*self.names, *[f"val_{name}" for name in self.names if self.held_out]]

    def keep(self) -> None:
        """Make this the state to go back to: after a NaN and, if there is a checkpoint, after a crash."""
        for name, parameter in self.model.named_parameters():
            if parameter.requires_grad and not np.isfinite(parameter.numpy()).all():
                self.give_up(f"the parameter {name} is NaN or infinite")
        self.record()

    def record(self) -> None:
        self.sound = (self.place.steps, states_of(self.trained))
        if self.checkpoint is not None:
            own = {"place": vars(self.place), "history": self.history.columns, "measures": self.measures()}
            self.team.save({**self.objects, **own}, self.checkpoint)

    def give_up(self, symptom: str) -> None:
        step, states = self.sound
        restore("fit", self.trained, states)
        self.optimizer.zero_grad()
        raise FloatingPointError(
            f"fit: {symptom} at step {self.place.steps}, in epoch {self.history.epochs + 1}, so the model is back as "
            f"it was after step {step}. Check the data for NaN, lower the learning rate (now {self.optimizer.lr:g}), "
            "or pass clip_norm; under gk.debug.check_numerics() the operation is named"
        )

    def train(self, epochs: int, progress: bool) -> None:
        history, place = self.history, self.place
        per_epoch = -(-self.epoch_length // self.batch_size)
        done = min(history.epochs * per_epoch + place.position // self.batch_size, epochs * per_epoch)
        pause = 0.1 if sys.stderr.isatty() else 10  # A log keeps every redrawn bar.
        with tqdm(total=epochs * per_epoch, initial=done, unit="step", mininterval=pause, disable=not progress) as bar:
            while history.epochs < epochs and history.stopped is None:
                if self.watch.is_exhausted(history):
                    history.stopped = "patience"
                    break
                history.stopped = self.run_steps(bar)
                if place.position >= self.epoch_length:
                    history.stopped = self.end_epoch() or history.stopped
                    if progress:
                        bar.write(f"epoch {history.epochs}/{epochs}  {history.summary()}")
                        sys.stdout.flush()
                self.keep()
        history.best_epoch = self.watch.best_epoch(history)
        history.step_seconds = statistics.median(self.durations) if self.durations else None
        if progress and history.stopped:
            print(f"stopped by {history.stopped} after {place.steps} steps")
        if place.best_weights is not None and self.watch.patience is not None and history.stopped != "interrupt":
            self.model.load_state_dict(place.best_weights)
            if progress:
                print(f"restored the weights of epoch {history.best_epoch}")
        self.team.synchronize(self.model)  # Running statistics differ from rank to rank.

    def run_steps(self, bar: Any) -> str | None:
        """Go on to the end of the epoch, or until there is a reason to stop, which is returned."""
        place, team = self.place, self.team
        order = self.training.shuffled(place.seed, self.history.epochs) if self.shuffle else self.training.rows
        wish = None
        while place.position < self.epoch_length:
            rows = order[place.position : min(place.position + self.batch_size, self.epoch_length)]
            own = team.share(rows)
            batch = self.training.batch(own if len(own) else rows)  # With no share, a rank takes part at weight 0.
            started = time.perf_counter()
            *values, notice = self.step(float(len(own)), float(wish is not None), *batch).tolist()
            self.durations.append(time.perf_counter() - started)
            place.steps += 1
            if not math.isfinite(values[0]):
                self.give_up(f"the loss is {'NaN' if math.isnan(values[0]) else 'infinite'}")
            place.position += len(rows)
            totals = place.totals or [0.0] * len(values)
            place.totals = [total + value * len(rows) for total, value in zip(totals, values)]
            if self.scheduler is not None and self.schedule_every == "step":
                self.scheduler.step()
            if bar.update():
                bar.set_postfix_str(f"loss {place.totals[0] / place.position:.4g}", refresh=False)
            if _say_stop([hook(place.steps, dict(zip(self.names, values))) for hook in self.step_hooks]):
                wish = "callback"
            wish = "interrupt" if self.interrupt.is_set() else wish
            # Ranks must stop at the same step, so there a wish travels with the next step's gradients.
            if notice or (wish and team.size == 1):
                break
            if (
                self.checkpoint_every
                and place.steps % self.checkpoint_every == 0
                and place.position < self.epoch_length
            ):
                self.keep()
        return self.agreed(wish)

    def agreed(self, wish: str | None) -> str | None:
        return next(filter(None, self.team.gather(wish)), None)

    def end_epoch(self) -> str | None:
        history, place = self.history, self.place
        values = {name: total / place.position for name, total in zip(self.names, place.totals)}
        history.append({**values, **self.validate(), "lr": self.optimizer.lr})
        place.position, place.totals = 0, []
        history.best_epoch = self.watch.best_epoch(history)
        if self.watch.patience is not None and history.best_epoch == history.epochs:
            place.best_weights = self.model.state_dict()
        if isinstance(self.scheduler, ReduceLROnPlateau):
            self.scheduler.step(history[self.watch.monitor][-1])
        elif self.scheduler is not None and self.schedule_every == "epoch":
            self.scheduler.step()
        answers = [getattr(callback, "on_epoch", callback)(history) for callback in self.callbacks]
        return self.agreed("interrupt" if self.interrupt.is_set() else "callback" if _say_stop(answers) else None)

    def validate(self) -> dict[str, float]:
        if self.held_out is None:
            return {}
        self.team.synchronize(self.model)
        rows, totals = self.team.share(self.held_out.rows), np.zeros(len(self.names))
        with _in_mode(self.model, training=False):
            for start in range(0, len(rows), self.batch_size):
                own = rows[start : start + self.batch_size]
                totals += self.evaluate(*self.held_out.batch(own)).numpy() * len(own)
        means = np.sum(self.team.gather(totals), axis=0) / len(self.held_out)
        return {f"val_{name}": float(mean) for name, mean in zip(self.names, means)}
