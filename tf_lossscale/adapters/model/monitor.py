"""The callbacks of both Keras versions, which each put their own base class under them."""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_lossscale._types import Logs
from tf_lossscale.adapters.model.witness import FitWitness
from tf_lossscale.diagnosis.program import MODEL_SCALER
from tf_lossscale.monitoring.summaries import write_summaries
from tf_lossscale.monitoring.watcher import Watching
from tf_lossscale.scaler import LossScaler

LOG_KEYS = ("loss_scale", "skipped_steps")


class ScaleLogs:
    """Adds `loss_scale` and `skipped_steps` to the logs of a rewritten model."""

    # Keras 3 may then go on training while it draws the bar.
    async_safe = True
    model: Any

    def __init__(self, scaler: LossScaler) -> None:
        super().__init__()
        self._scaler = scaler

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Sees to it that a stall's batch will be at hand."""
        self._witness = FitWitness.attend(self.model, self._scaler)

    def on_train_end(self, logs: Logs | None = None) -> None:
        """Undoes `on_train_begin`."""
        self._witness.leave()

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Adds the two values."""
        if logs is not None:
            values = float(self._scaler.loss_scale), int(self._scaler.skipped_steps)
            logs.update(zip(LOG_KEYS, values, strict=True))

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Adds them to the epoch's logs, unless training has stalled."""
        self._scaler._alarm.check()
        self.on_train_batch_end(0, logs)


class KerasMonitor(Watching):
    """Adds `loss_scale` and `skipped_steps` to the logs, and stops training on a stall.

    List it before the callbacks that should see those two, such as `TensorBoard`. It takes
    `scaler`, `on_stall`, `trace`, `log_dir`, `every_n_steps`, `per_variable` and `evidence_dir`:
    see `Watching`.

    >>> model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    >>> model.compile(LossScaleOptimizer(keras.optimizers.SGD(), 64), "mse", run_eagerly=True)
    >>> x = tf.ones([2, 1])
    >>> model.fit(x, x, callbacks=[LossScaleMonitor()], verbose=0).history["loss_scale"]
    [64.0]
    """

    model: Any
    _writer: Any = None

    def on_train_begin(self, logs: Logs | None = None) -> None:
        """Finds the scaler."""
        optimizer = self.model.optimizer
        own = vars(self.model).get(MODEL_SCALER, optimizer)
        source = own if self._source is None else self._source
        scaler = getattr(source, "scaler", source)
        if not isinstance(scaler, LossScaler):
            raise ValueError(
                f"LossScaleMonitor found no scaler: the optimizer is a {type(optimizer).__name__} "
                "that is not tf_lossscale's wrapper. Call rewrite_model(model), compile with the "
                "wrapper, or pass the scaler, as in LossScaleMonitor(scaler)."
            )
        self._watcher = self._watch(scaler)
        self._witness = FitWitness.attend(self.model, scaler)
        self._witness.evidence_dir = self._evidence_dir or self._witness.evidence_dir
        if self._log_dir is not None:
            self._writer = tf.summary.create_file_writer(self._log_dir)

    def on_train_batch_end(self, batch: int, logs: Logs | None = None) -> None:
        """Records the step, and acts on a stall."""
        self._watcher.after_step()
        self._add_to(logs)
        self._summarize()
        self._watcher.act_on_stall(self._witness)

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        """Adds the two values to the epoch's logs."""
        self._add_to(logs)

    def on_train_end(self, logs: Logs | None = None) -> None:
        """Writes the last summaries."""
        self._witness.leave()
        self._summarize(at_end=True)
        if self._writer is not None:
            self._writer.close()
            self._writer = None

    def _add_to(self, logs: Logs | None) -> None:
        if logs is not None:
            report = self._watcher.latest
            logs.update(zip(LOG_KEYS, (report.scale, report.skipped_steps), strict=True))

    def _summarize(self, *, at_end: bool = False) -> None:
        if self._writer is not None and self._watcher.summaries_are_due(at_end=at_end):
            with self._writer.as_default(), tf.summary.record_if(True):
                watcher = self._watcher
                write_summaries(
                    watcher.scaler, watcher.latest.steps, per_variable=self._per_variable
                )
            self._writer.flush()
