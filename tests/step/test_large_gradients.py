"""Large gradients take a path of their own to the optimizer, beside small and sparse ones."""

import graphlib

import numpy as np
import pytest
import tensorflow as tf

import tf_lossscale as tfls
from tf_lossscale._tf.functions import function_names, traced_function_graph
from tf_lossscale.step.graphs import ancestors

# Not in order of size. No two of the large ones may be in flight together.
SHAPES = [[640, 512], [512, 384], [384], [768, 512], [512, 512]]
LARGE = sorted(shape[0] * shape[1] for shape in SHAPES if len(shape) > 1)
ENTRIES = ["scaler", "rewrite"]


class Descent:
    """Plain descent, after an all-reduce that joins the gradients as Keras's does."""

    built = True

    def __init__(self, exchange=tf.identity):
        self.exchange, self.variables = exchange, []

    def build(self, weights):
        pass

    def apply_gradients(self, pairs):
        grads, weights = zip(*pairs, strict=True)
        grads = tf.distribute.get_replica_context().all_reduce("SUM", list(grads))
        for gradient, weight in zip(grads, weights, strict=True):
            weight.assign_sub(self.exchange(gradient))


class Counting(Descent):
    """Each update reads a variable that the one before it wrote from its own gradient."""

    def __init__(self):
        self.variables = [tf.Variable(0.0)]

    def apply_gradients(self, pairs):
        (total,) = self.variables
        for gradient, weight in pairs:
            total.assign_add(tf.reduce_max(gradient))
            weight.assign_sub(gradient * total)


def adam(**options):
    return lambda: tf.keras.optimizers.Adam(2.0**-6, **options)


class Run:
    """A step whose float16 gradients are exact at any scale that it reaches."""

    def __init__(self, entry, make=None, *, sparse=False, replicas=1, xla=False, change=None):
        devices = [f"CPU:{at}" for at in range(replicas)]
        mirrored = tf.distribute.MirroredStrategy(devices) if replicas > 1 else None
        strategy = mirrored or tf.distribute.get_strategy()
        with strategy.scope():
            dense = [tf.Variable(tf.ones(shape)) for shape in SHAPES]
            table = tf.Variable(tf.ones([4, 8]))
            self.weights = weights = [*dense, table] if sparse else dense
            self.optimizer = optimizer = (make or adam())()
            self.scaler = scaler = tfls.LossScaler(tfls.Backoff(initial_scale=2.0**10))
            optimizer.build(weights)
        generator = np.random.default_rng(0)
        slopes = [tf.Variable(np.float16(generator.integers(-64, 64, s) / 64)) for s in SHAPES]

        def loss(factor):
            halves = [tf.cast(w, tf.float16) * s for w, s in zip(dense, slopes, strict=True)]
            terms = [tf.reduce_sum(tf.cast(half, tf.float32)) for half in halves]
            return tf.add_n([*terms, tf.reduce_sum(tf.gather(table, [1, 2]))]) * factor

        def replica(factor):
            with tf.GradientTape() as tape:
                value = loss(factor)
            if entry == "scaler":
                grads, stats = scaler.gradient(tape, value, weights)
                scaler.apply(optimizer, change(grads) if change else grads, weights, stats)
            else:
                grads = tape.gradient(value, weights)
                grads = change(grads) if change else grads
                optimizer.apply_gradients(zip(grads, weights, strict=True))

        step = tf.function(lambda x: strategy.run(replica, (x,)), autograph=False, jit_compile=xla)
        self.step = tfls.rewrite(step, scaler) if entry == "rewrite" else step

    def after(self, *factors):
        """The bits of the weights and slots, after a step for each factor."""
        for factor in factors:
            self.step(tf.constant(factor))
        variables = self.optimizer.variables
        state = [*self.weights, *(variables() if callable(variables) else variables)]
        return [np.asarray(variable.numpy()).tobytes() for variable in state]

    def live_ops(self):
        """The ops that run, in the step's graph and in its branches."""
        root = self.step.get_concrete_function(tf.constant(1.0)).graph
        graphs = [root, *(traced_function_graph(root, name) for name in function_names(root))]
        ends = [op for g in graphs for op in [*g.control_outputs, *(t.op for t in g.outputs)]]
        live = ancestors(ends)
        graphlib.TopologicalSorter(
            {op: [*(tensor.op for tensor in op.inputs), *op.control_inputs] for op in live}
        ).prepare()
        return live


def size(tensor):
    return tensor.shape.num_elements() or 0


def waits(run, kind):
    """The sizes of the large gradients that ops of a kind make, and of the writes before each."""
    starts = [op for op in run.live_ops() if op.type == kind and size(op.outputs[0]) in LARGE]
    return {
        size(start.outputs[0]): sorted(
            size(op.inputs[1]) for op in ancestors([start]) if op.type == "AssignSubVariableOp"
        )
        for start in starts
    }


def clipped(grads):
    return [tf.clip_by_value(grad, -0.5, 0.5) for grad in grads]


CASES = {
    "dense": {},
    "sparse": {"sparse": True},
    "mirrored": {"replicas": 2},
    # Exact arithmetic, as XLA may round Adam's multiply-adds differently in two programs.
    "xla": {"xla": True, "sparse": True, "make": Descent},
    "global norm": {"make": adam(global_clipnorm=1.0)},
    "clipped by hand": {"change": clipped},
    "updates that depend on each other": {"make": Counting},
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("entry", ENTRIES)
def test_training_is_as_without_scaling(entry, case):
    run = Run(entry, **CASES[case])
    run.live_ops()  # Raises for a cycle, which would hang.
    # At a factor of 256 only the float16 gradients overflow.
    found = run.after(1.0, np.inf, 256.0, 0.5)
    assert found == Run("plain", **CASES[case]).after(1.0, 0.5)
    assert (int(run.scaler.skipped_steps), float(run.scaler.loss_scale)) == (2, 2.0**9)


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_step_that_was_traced_for_the_kernel_can_be_compiled(entry):
    run = Run(entry, Descent)
    uncompiled = run.step
    step = uncompiled.get_concrete_function(tf.constant(1.0))
    run.step = tf.function(lambda factor: step(factor), jit_compile=True, autograph=False)
    assert run.after(1.0, 256.0, 0.5) == Run("plain", Descent).after(1.0, 0.5)


def test_a_write_that_is_passed_over_holds_up_no_other():
    """The smaller weight needs two backward passes to be finite, and the larger only one."""
    small, large = (tf.Variable(tf.ones([count])) for count in LARGE[:2])

    def gradients(factor, weights):
        with tf.GradientTape() as tape:
            wide = [tf.cast(tf.cast(weight, tf.float16), tf.float32) for weight in weights]
            loss = factor * tf.add_n([tf.reduce_sum(one) for one in wide])
        return tape.gradient(loss, weights)

    @tfls.rewrite
    @tf.function(autograph=False)
    def step(first, second):
        of_small, of_large = gradients(first, [small, large])
        (more,) = gradients(second, [small])
        small.assign_sub(of_small + more)
        large.assign_sub(of_large)

    step(tf.constant(0.25), tf.constant(256.0))
    assert (set(small.numpy()), set(large.numpy())) == ({1.0}, {0.75})


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setenv("TF_LOSSSCALE_BACKEND", "fused")


@pytest.mark.parametrize("entry", ENTRIES)
def test_each_stays_in_float16_until_the_smaller_weights_are_written(entry, kernel):
    run = Run(entry, Descent)
    assert waits(run, "TflsUnscale") == {count: LARGE[:at] for at, count in enumerate(LARGE)}
    kernels = [op for op in run.live_ops() if op.type.startswith("Tfls")]
    reads = [(op.type, t.dtype) for op in kernels for t in op.inputs if size(t) in LARGE]
    each = [("TflsMeasure", tf.float16), ("TflsUnscale", tf.float16)]
    assert sorted(reads, key=str) == sorted(each * len(LARGE), key=str)


def test_gradients_that_the_program_reads_are_read_once_and_still_take_turns(kernel):
    run = Run("scaler", Descent, change=clipped)
    assert waits(run, "Snapshot") == {count: LARGE[:at] for at, count in enumerate(LARGE)}
    readers = [
        op.type
        for op in run.live_ops()
        if op.type.startswith("Tfls")
        for t in op.inputs
        if t.dtype == tf.float16
    ]
    assert readers == ["TflsUnscale"] * len(SHAPES)


@pytest.mark.parametrize(
    "exchange",
    [
        lambda g: tf.raw_ops.CollectiveReduceV2(
            input=g,
            group_size=1,
            group_key=1,
            instance_key=size(g),
            ordering_token=[],
            merge_op="Add",
            final_op="Id",
        ),
        tf.function(lambda g: g + 1),
    ],
    ids=["collective", "call"],
)
@pytest.mark.filterwarnings("ignore:The optimizer sums gradients")
def test_nothing_waits_for_what_may_wait_for_another_worker(exchange, kernel):
    assert waits(Run("scaler", lambda: Descent(exchange)), "TflsUnscale") == {n: [] for n in LARGE}


def test_a_gradient_that_is_read_after_its_update_is_true_size():
    weight, scaler = tf.Variable(tf.ones(SHAPES[0])), tfls.LossScaler()

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.cast(tf.cast(weight, tf.float16), tf.float32)) / 4
        grads, stats = scaler.gradient(tape, loss, [weight])
        scaler.apply(Descent(), grads, [weight], stats)
        return grads[0], stats.amax

    gradient, amax = step()
    assert (set(np.ravel(gradient)), float(amax), set(np.ravel(weight))) == ({0.25}, 0.25, {0.75})


def test_under_xla_the_branch_is_handed_large_gradients_in_float16():
    ops = Run("scaler", xla=True).live_ops()
    handed = [t for op in ops if op.type == "If" for t in op.inputs if t.dtype.is_floating]
    assert sorted(size(t) for t in handed if t.dtype == tf.float16) == LARGE
    assert not [t for t in handed if t.dtype == tf.float32 and size(t) in LARGE]
    # Measured as they are stored, and in one reduction for each, with one more for all.
    reduced = [op.inputs[0] for op in ops if op.type == "Max" and size(op.inputs[0]) > len(SHAPES)]
    assert sorted(size(t) for t in reduced if t.dtype == tf.uint16) == LARGE
    assert len(reduced) == len(LARGE) + 1
