"""A stall's own explanation: the batch at hand, its diagnosis, and files that keep both."""

from __future__ import annotations

import abc
import io
import itertools
import os
import textwrap
import zipfile
from collections.abc import Callable, Iterable
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from tf_lossscale._tf.strategies import strategy_of
from tf_lossscale.report import Report, StalledError, beside_its_diagnosis
from tf_lossscale.scaler import LossScaler
from tf_lossscale.step.servers import server_of

_LONGEST_REASON = 300
_OTHER_WORKERS = (
    "That is only this worker's share of the batch. The fault may lie in another worker's share: "
    "see what the others report."
)


class Scene(NamedTuple):
    """What there is to see at a stall.

    Attributes:
        batch: As the user's step takes it.
        leaves: Its parts, by name.
        diagnose: Gives its `Diagnosis`.
        save: Writes a checkpoint, given the start of its files' names.
        was_skipped: Whether it is the batch of the skipped step, and not the one after that.
    """

    batch: Any
    leaves: Iterable[tuple[str, Any]]
    diagnose: Callable[[], Any]
    save: Callable[[str], Any]
    was_skipped: bool = True


class _Explanation(NamedTuple):
    text: str = ""
    batch: Any = None
    diagnosis: Any = None


def check_evidence_dir(evidence_dir: object) -> str | None:
    """The directory's name. It is made only when there is something to write."""
    if evidence_dir is None:
        return None
    if not isinstance(evidence_dir, str | os.PathLike) or not os.fspath(evidence_dir):
        raise TypeError(f"evidence_dir must be the name of a directory, but is {evidence_dir!r}.")
    return os.fspath(evidence_dir)


def has_other_workers(scaler: LossScaler) -> bool:
    """Whether batches that this process never sees can make the scaler skip."""
    scale = scaler.state.scale
    strategy = strategy_of(scale)
    if scaler.sum_across_workers is not None or server_of(scale) is not None:
        return True
    return bool(strategy and strategy.num_replicas_in_sync > len(strategy.extended.worker_devices))


class Witness(abc.ABC):
    """Knows one way in which steps are run, and so can find the batch when they stall."""

    def __init__(self, evidence_dir: str | None) -> None:
        self.evidence_dir = evidence_dir
        self._explained: dict[int, _Explanation] = {}

    @abc.abstractmethod
    def scene(self, *, may_draw: bool) -> Scene | None:
        """The latest step's. `may_draw` says that training ends, so the next batch is to spare."""

    def error(self, scaler: LossScaler, report: Report, *, ends_run: bool) -> StalledError:
        """The error for a stall. Whatever goes wrong in explaining it becomes part of its text."""
        # Only an applied step ends a stall, so their count tells one stall from the next.
        stall = report.steps - report.skipped_steps
        if stall not in self._explained:
            self._explained = {stall: self._explain(scaler, report, ends_run)}
        explanation = self._explained[stall]
        if explanation.diagnosis:
            report = beside_its_diagnosis(report)
        return StalledError(report, *explanation)

    def _explain(self, scaler: LossScaler, report: Report, ends_run: bool) -> _Explanation:
        lines: list[str] = []

        def attempt(failure: str, action: Callable[[], Any]) -> Any:
            try:
                return action()
            except Exception as error:
                reason = textwrap.shorten(str(error).split("\n\n")[0], _LONGEST_REASON)
                lines.append(f"{failure}: {type(error).__name__}: {reason}")
                return None

        scene = attempt("No batch could be had", lambda: self.scene(may_draw=ends_run))
        stem, folder = None, self.evidence_dir
        if folder is not None:
            stem = attempt("No evidence was written", lambda: _begin(folder, report))
        # These come first, in case the diagnosis takes more memory than there is.
        if scene and stem:
            attempt("The batch was not written", lambda: _write(f"{stem}.npz", _npz(scene.leaves)))
            attempt("No checkpoint was written", lambda: scene.save(f"{stem}.ckpt"))
        diagnosis = scene and attempt("The batch could not be diagnosed", scene.diagnose)
        if stem and diagnosis:
            attempt("No picture was written", lambda: _write(f"{stem}.png", _png(diagnosis)))
        which = "The last skipped batch" if scene and scene.was_skipped else "The next batch"
        is_elsewhere = diagnosis and not diagnosis.findings and has_other_workers(scaler)
        caveats = [_OTHER_WORKERS] if is_elsewhere else []
        if stem:
            parts = [str(beside_its_diagnosis(report) if diagnosis else report), *lines]
            parts += [f"{which}: {diagnosis}", *caveats] if diagnosis else []
            text = "\n\n".join(parts) + "\n"
            attempt("No text was written", lambda: _write(f"{stem}.txt", text.encode()))
            lines.append(f"The evidence is in {stem}.*")
        if diagnosis:
            lines[:0] = [f"{which}: {diagnosis._first_finding()}", *caveats]
        return _Explanation("\n".join(lines), scene and scene.batch, diagnosis)


class CallWitness(Witness):
    """Keeps the arguments of a step's latest call."""

    #: `diagnosis`, which lies above this layer, sets it.
    scene_of: ClassVar[Callable[[Any, tuple[Any, ...], dict[str, Any]], Scene]]
    call: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None

    def scene(self, *, may_draw: bool) -> Scene | None:
        return None if self.call is None else CallWitness.scene_of(*self.call)


def _begin(folder: str, report: Report) -> str:
    """Writes the report, under a name that no earlier stall has. Gives that, less its suffix."""
    tf.io.gfile.makedirs(folder)
    suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
    stems = (os.path.join(folder, f"stall-{report.steps}{suffix}") for suffix in suffixes)
    stem = next(stem for stem in stems if not tf.io.gfile.exists(f"{stem}.txt"))
    _write(f"{stem}.txt", f"{report}\n".encode())
    return stem


def _write(path: str, content: bytes) -> None:
    with tf.io.gfile.GFile(path, "wb") as file:
        file.write(content)


def _png(diagnosis: Any) -> bytes:
    buffer = io.BytesIO()
    diagnosis.plot(buffer)
    return buffer.getvalue()


def _npz(leaves: Iterable[tuple[str, Any]]) -> bytes:
    """With nothing in it that needs a pickle. `np.savez` would refuse an argument named `file`."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, leaf in leaves:
            parts = tf.nest.flatten(leaf, expand_composites=True)
            for at, array in enumerate(map(_array, parts)):
                if array is not None:
                    key = f"{name}.{at}" if len(parts) > 1 else name
                    with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                        np.save(file, array, allow_pickle=False)
    return buffer.getvalue()


def _array(part: object) -> np.ndarray | None:
    if isinstance(part, tf.Tensor) and part.dtype in (tf.resource, tf.variant):
        return None
    if not isinstance(part, tf.Tensor | np.ndarray | np.generic | int | float | str | bytes):
        return None
    array = np.asarray(part)
    if array.dtype == tf.bfloat16.as_numpy_dtype:
        return array.astype(np.float32)
    return array.astype(bytes) if array.dtype == object else array
