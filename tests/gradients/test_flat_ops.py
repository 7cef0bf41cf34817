"""The fused ops and their twin agree with NumPy, and so with each other, to the bit."""

import concurrent.futures
import functools
import itertools

import numpy as np
import tensorflow as tf
from absl.testing import parameterized
from gradient_cases import (
    HALF_TYPES,
    OTHER_SCALES,
    POWERS_OF_TWO,
    TYPES,
    assert_same,
    bits,
    numpy_measure,
    numpy_unscale,
    random_finite,
)

from tf_lossscale.gradients import compiled, fused, library, stock
from tf_lossscale.gradients.peaks import LONGEST_ROW

# Not skipped when the library is missing: that has to fail.
INSTRUCTION_SETS = library.load().instruction_sets()
WAYS = [*INSTRUCTION_SETS, "stock", "stock_graph", "xla", "gpu_eager"]


@functools.cache
def graph(function):
    return tf.function(function, autograph=False)


def tensors(arrays):
    return [tf.constant(array) for array in arrays]


def awkward_values():
    """Every half value, and wider ones from every exponent, subnormals included."""
    every_half = [np.arange(1 << 16, dtype=np.uint16).view(dtype) for dtype in HALF_TYPES]
    subnormals = [np.arange(1, 100, dtype=f"u{n}").view(f"f{n}") for n in (4, 8)]
    subnormals += [np.arange(1, 100, dtype=np.uint16).view(dtype) for dtype in HALF_TYPES]
    beyond_float32 = [np.array([-1e300]), np.array([1e-42]), np.array([1e-300])]
    spread = [random_finite(dtype, 50_001) for dtype in TYPES]
    return [*every_half, *subnormals, *beyond_float32, *spread]


class FlatOpsTest(parameterized.TestCase):
    def ops(self, way):
        """The pair `measure`, `unscale` for one way of running."""
        if way == "stock_graph":
            return graph(stock.measure), graph(stock.unscale)
        if way == "xla":
            return graph(compiled.measure), graph(compiled.unscale)
        if way in INSTRUCTION_SETS:
            self.addCleanup(library.load().use_instruction_set, library.load().instruction_set())
            library.load().use_instruction_set(way)
            self.assertEqual(library.load().instruction_set(), way)
        module = {"stock": stock, "gpu_eager": compiled}.get(way, fused)
        return module.measure, module.unscale

    def assert_matches_numpy(self, way, arrays, scales=(8.0,)):
        measure, unscale = self.ops(way)
        inputs = tensors(arrays)
        assert_same(measure(inputs), numpy_measure(arrays))
        for scale in scales:
            assert_same(unscale(inputs, tf.constant(scale)), numpy_unscale(arrays, scale))

    @parameterized.parameters(WAYS)
    def test_powers_of_two_are_exact(self, way):
        self.assert_matches_numpy(way, awkward_values(), POWERS_OF_TWO)

    @parameterized.parameters(WAYS)
    def test_other_scales_are_within_one_ulp_and_the_same_everywhere(self, way):
        arrays = awkward_values()
        inputs, unscale = tensors(arrays), self.ops(way)[1]
        for scale in OTHER_SCALES:
            unscaled, amaxes = unscale(inputs, tf.constant(scale))
            assert_same((unscaled, amaxes), stock.unscale(inputs, tf.constant(scale)))
            assert_same(amaxes, numpy_measure([tensor.numpy() for tensor in unscaled]))
            for found, exact in zip(unscaled, numpy_unscale(arrays, scale)[0], strict=True):
                a, b = bits(found), bits(exact)
                self.assertLessEqual((np.maximum(a, b) - np.minimum(a, b)).max(), 1)

    @parameterized.parameters([*INSTRUCTION_SETS, "stock"])
    def test_every_tail_length(self, way):
        self.assert_matches_numpy(way, [random_finite(t, n) for n in range(162) for t in TYPES])

    def test_tail_lengths_under_xla(self):
        # Each length is compiled apart, so one type stands for the three that share float32.
        sizes = [0, 1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65]
        self.assert_matches_numpy("xla", [random_finite(np.float16, n) for n in sizes])

    @parameterized.parameters(WAYS)
    def test_a_bad_value_is_found_at_any_position(self, way):
        measure, unscale = self.ops(way)
        # The kernel's widest loop takes 128 values at a time, then 32, then one.
        size = 163 if way in INSTRUCTION_SETS else 67
        for position in range(size):
            arrays = [np.ones(size, dtype) for dtype in TYPES for _ in range(4)]
            for array, bad in zip(arrays, 4 * [np.nan, -np.nan, np.inf, -np.inf], strict=True):
                array[position] = bad
            expected = np.float32(4 * [np.nan, np.nan, np.inf, np.inf])
            assert_same(measure(tensors(arrays)), expected)
            assert_same(unscale(tensors(arrays), tf.constant(4.0))[1], expected)

    def test_peaks_that_xla_reduces_together_stay_apart(self):
        measure, _ = self.ops("xla")
        # Short of a row, a whole one, and longer ones that leave 1, 2 and 4,096 partial peaks.
        sizes = [0, 5, LONGEST_ROW, LONGEST_ROW + 1, LONGEST_ROW + 2, 3 * LONGEST_ROW]
        clean = [random_finite(dtype, size) for dtype in TYPES for size in sizes]
        assert_same(measure(tensors(clean)), numpy_measure(clean))
        for at, position, bad in itertools.product(range(len(clean)), (0, -1), (np.nan, -np.inf)):
            arrays = [array.copy() for array in clean]
            arrays[at][position:][:1] = bad
            assert_same(measure(tensors(arrays)), numpy_measure(arrays))

    @parameterized.parameters(WAYS)
    def test_nan_outranks_inf_across_threads(self, way):
        for position in (0, 600_000, -1):
            array = np.full(1_200_003, np.inf, np.float32)
            array[position] = np.nan
            self.assert_matches_numpy(way, [array])

    @parameterized.parameters(WAYS)
    def test_helper_threads_treat_subnormals_like_the_caller(self, way):
        self.assert_matches_numpy(way, [random_finite(np.float32, 3_000_001)], [2.0**100, 0.25])

    @parameterized.parameters(WAYS)
    def test_large_values_raise_no_false_alarm(self, way):
        measure, _ = self.ops(way)
        assert_same(measure([tf.fill([1_000_000], np.float16(60_000))]), np.float32([60_000]))

    @parameterized.parameters(WAYS)
    def test_shapes_are_kept(self, way):
        shapes = [(), (0,), (3, 0, 2), (2, 3, 4), (1,) * 9]
        self.assert_matches_numpy(way, [np.full(shape, -3, np.float32) for shape in shapes])

    @parameterized.parameters(WAYS)
    def test_a_bad_scale_makes_everything_nan(self, way):
        _, unscale = self.ops(way)
        for scale in (0.0, -2.0, 1e-40, np.inf, np.nan):
            result = unscale(tensors([np.ones(40, t) for t in TYPES]), tf.constant(scale))
            self.assertTrue(all(np.isnan(array).all() for array in tf.nest.flatten(result)), scale)

    @parameterized.product(scale=[1.0, 2.0**127, 3.0], jit_compile=[False, True])
    def test_optimizers_cannot_spoil_a_constant_scale(self, scale, jit_compile):
        inputs = tensors([random_finite(np.float32, 5000), random_finite(np.float64, 5000)])
        twin = tf.function(lambda x: stock.unscale(x, tf.constant(scale)), jit_compile=jit_compile)
        assert_same(twin(inputs), fused.unscale(inputs, tf.constant(scale)))

    def test_grappler_does_not_regroup_the_twin_with_its_neighbours(self):
        def step(module, x, factor, scale):
            return module.unscale([x * factor], scale)[0][0] * factor

        inputs = tensors([random_finite(np.float32, 5000), np.float32(0.3), np.float32(7)])
        assert_same(tf.function(functools.partial(step, stock))(*inputs), step(fused, *inputs))

    def test_compiled_twin_keeps_order_when_some_shapes_vary(self):
        arrays = [random_finite(dtype, 9) for dtype in TYPES]
        specs = [tf.TensorSpec([None if i % 2 == 0 else 9], t) for i, t in enumerate(TYPES)]

        @tf.function(input_signature=specs)
        def both(*inputs):
            return compiled.measure(inputs), compiled.unscale(inputs, tf.constant(2.0))

        assert_same(both(*arrays), (numpy_measure(arrays), numpy_unscale(arrays, 2.0)))


class FusedOpTest(parameterized.TestCase):
    def test_shapes_are_inferred(self):
        shapes = [[2, None], None, []]

        @tf.function
        def both(*inputs):
            return fused.unscale(inputs, tf.constant(2.0)), fused.measure(inputs)

        traced = both.get_concrete_function(*[tf.TensorSpec(s, tf.float16) for s in shapes])
        expected = [tf.TensorShape(shape) for shape in [*shapes, [3], [3]]]
        self.assertEqual([output.shape for output in traced.outputs], expected)

    def test_a_buffer_that_others_hold_is_not_overwritten(self):
        variable, argument = tf.Variable(tf.fill([999], 8.0)), tf.fill([999], 8.0)

        @tf.function
        def step(x):
            shared, twice = x + variable, x * variable
            unscaled, _ = fused.unscale([x, variable.value(), shared, twice, twice], 2.0)
            with tf.control_dependencies(unscaled):
                return unscaled, shared + x

        for _ in range(2):
            unscaled, later = step(argument)
            self.assertEqual([set(t.numpy()) for t in unscaled], [{4}, {4}, {8}, {32}, {32}])
            self.assertEqual(set(later.numpy()), {24})
        fused.unscale([argument], 2.0)
        self.assertEqual(set(argument.numpy()) | set(variable.numpy()), {8})

    def test_a_free_buffer_is_reused(self):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            x = tf.compat.v1.placeholder(tf.float32, [None])
            (unscaled,), _ = fused.unscale([tf.negative(x, name="producer")], 2.0)
            metadata = tf.compat.v1.RunMetadata()
            options = tf.compat.v1.RunOptions(trace_level=tf.compat.v1.RunOptions.FULL_TRACE)
            result = session.run(unscaled, {x: np.ones(2_000_000)}, options, metadata)
        self.assertEqual(set(result), {-0.5})
        nodes = {n.node_name: n for d in metadata.step_stats.dev_stats for n in d.node_stats}
        before, after = (
            nodes[name].output[0].tensor_description.allocation_description.ptr
            for name in ("producer", unscaled.op.name)
        )
        self.assertNotEqual(before, 0)
        self.assertEqual(after, before)

    @parameterized.parameters((np.float16, 3), (np.float32, 1))
    def test_many_half_values_are_freed_in_several_ops_and_keep_their_order(self, dtype, ops):
        arrays = [random_finite(dtype, size) for size in (5, 1_100_000, 0, 600_000, 600_001, 9)]
        arrays.insert(2, np.float64([-3]))
        both = tf.function(lambda inputs: (fused.measure(inputs), fused.unscale(inputs, 4.0)))
        inputs = tensors(arrays)
        assert_same(both(inputs), (numpy_measure(arrays), numpy_unscale(arrays, 4.0)))
        types = [op.type for op in both.get_concrete_function(inputs).graph.get_operations()]
        self.assertEqual((types.count("TflsMeasure"), types.count("TflsUnscale")), (ops, ops))

    def test_constant_folding_can_run_the_kernel(self):
        # Large enough to ask for threads, which it does outside any step.
        constant = np.linspace(-7, 5, 700_000, dtype=np.float32)
        folded = tf.function(lambda: fused.measure([tf.constant(constant)]) + 1)
        assert_same(folded(), np.float32([8]))

    def test_concurrent_calls_do_not_mix(self):
        def run(seed):
            arrays = [random_finite(np.float32, 700_000, seed), random_finite(np.float16, 9, seed)]
            expected = numpy_unscale(arrays, 2.0**seed)
            for _ in range(3):
                assert_same(fused.unscale(tensors(arrays), 2.0**seed), expected)

        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            list(pool.map(run, range(8)))

    @parameterized.parameters(
        ([tf.float32], [1.0, 2.0], "scale must be a scalar"),
        ([tf.float32], [], "scale must be a scalar"),
        ([tf.float64], 1.0, r"Tout\[0\] does not fit"),
        ([tf.float32, tf.float32], 1.0, "Tout has 2 types for 1 gradients"),
    )
    def test_bad_arguments_are_errors(self, types, scale, message):
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, message):
            library.load().unscale([tf.ones([3])], scale, Tout=types)

    def test_too_few_output_types_are_an_error_in_a_graph(self):
        short = tf.function(lambda x: library.load().unscale([x, x, x], 1.0, Tout=[tf.float32]))
        with self.assertRaises((ValueError, tf.errors.InvalidArgumentError)):
            short(tf.ones([3]))
