"""An Estimator on a chief, two workers and a parameter server, each in its own process."""

import pytest
import tensorflow as tf
from frameworks import needs_estimator
from local_cluster import Cluster


@needs_estimator
@pytest.mark.parametrize("entry", ["wrapper", "rewrite"])
def test_cluster_trains_past_one_workers_bad_batches_and_anothers_death(entry, tmp_path):
    with Cluster(tmp_path, chief=1, ps=1, worker=2) as cluster:

        def start(name, job, index, *batches):
            cluster.start(name, "cluster_estimator.py", entry, *batches, job=job, index=index)

        cluster.start("ps", "cluster_member.py", job="ps")
        start("chief", "chief", 0, *["1"] * 5)
        # A worker that finds the model not ready sleeps for half a minute.
        cluster.wait_for("chief", "step 1")
        start("victim", "worker", 0, "1", "forever")
        start("unlucky", "worker", 1, *["3e38", "1"] * 10)
        cluster.wait_for("victim", "step 5")
        cluster.wait_for("unlucky", "step 5")
        cluster.kill("victim")
        start("restarted", "worker", 0, *["1"] * 10)
        for name in ("unlucky", "restarted"):
            cluster.wait_for(name, "done")
        (tmp_path / "finish").touch()
        cluster.wait_for("chief", "done")
    saved = tf.train.load_checkpoint(str(tmp_path / "model")).get_tensor
    assert (saved("loss_scaler/skipped_steps"), saved("loss_scaler/scale")) == (10, 2**5)
    # The step in which the worker died may have reached the server in whole or in part.
    known = 5 + 20 + 10 + cluster.told("victim")["steps"]
    counts = [saved("loss_scaler/steps"), saved("global_step"), *(10 - saved("w"))]
    assert set(counts) <= {known, known + 1}


@needs_estimator
@pytest.mark.parametrize("entry", ["synchronous wrapper", "synchronous rewrite"])
def test_synchronous_cluster_goes_on_after_every_worker_overflows(entry, tmp_path):
    (tmp_path / "finish").touch()
    with Cluster(tmp_path, chief=1, ps=1, worker=2) as cluster:
        cluster.start("ps", "cluster_member.py", job="ps")
        script = ("cluster_estimator.py", entry, "3e38", "3e38")
        cluster.start("chief", *script, *["3"] * 8, job="chief")
        cluster.wait_for("chief", "ready")
        for index in range(2):
            cluster.start(f"worker {index}", *script, "3", "forever", job="worker", index=index)
        # TensorFlow then waits two minutes for the round that nobody finishes.
        cluster.wait_for("chief", "saved")
    saved = tf.train.load_checkpoint(str(tmp_path / "model")).get_tensor
    assert saved("loss_scaler/skipped_steps") == 6
    # Six of the gradients were zeros, and each of the others moved the weights by 3 / 3.
    assert saved("global_step") >= 10
    assert saved("w").tolist() == [6 - 3 * saved("global_step")] * 2
