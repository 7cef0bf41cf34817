"""Small computations whose graphs, with their gradients, hold every op of the table."""

import tensorflow as tf

raw, v1 = tf.raw_ops, tf.compat.v1
ROWS, SEGMENTS = [2, 0, 3], [0, 0, 1]
CELLS = [[0, 0], [1, 2], [1, 3], [3, 1]]
WINDOW = {"ksize": [1, 2, 2, 1], "strides": [1, 1, 1, 1], "padding": "VALID"}
WINDOW_3D = {"ksize": [1, 1, 2, 2, 1], "strides": [1] * 5, "padding": "VALID"}
SHEAR = [[1.0, 0.3, 0.2, 0.1, 1.0, 0.4, 0.0, 0.0]]


def image(a):
    return tf.reshape(a, [1, 4, 4, 1])


def volume(a):
    return tf.reshape(a, [1, 1, 4, 4, 1])


def sparse(a):
    return tf.SparseTensor(CELLS, a[0], [4, 4])


def complex_(a):
    return tf.complex(a, tf.transpose(a))


def dominant(a):
    return a + 9 * tf.eye(4)


def tridiagonal(a):
    return a[:3] + tf.constant([[0.0], [9.0], [0.0]])


def list_of(a):
    return raw.TensorListFromTensor(tensor=a, element_shape=[4])


def rows(handle):
    return raw.TensorListStack(input_handle=handle, element_shape=[4], element_dtype=tf.float32)


def twice(fn):
    """The gradient of `fn`, so that its second derivative is taken."""
    return lambda a: tf.gradients(tf.square(fn(a)), a)[0]


def batch_norm(op):
    return lambda a: op(
        x=tf.reshape(a, [1, 2, 2, 4]), scale=a[0], offset=a[1], mean=[], variance=[]
    )[0]


def block_lstm(op):
    def run(a):
        state, vector = a[:1, :1], a[0, :1]
        cell = {"cs_prev": state, "h_prev": state, "wci": vector, "wcf": vector, "wco": vector}
        x = tf.reshape(a[0, :2], [2, 1, 1])
        return op(seq_len_max=tf.constant(2, tf.int64), x=x, w=a[:2], b=a[3], **cell).h

    return run


def block_lstm_gradient(a):
    outputs = block_lstm(raw.BlockLSTMV2)(a).op
    names = [one.name for one in (*outputs.op_def.input_arg, *outputs.op_def.output_arg)]
    forward = dict(zip(names, [*outputs.inputs, *outputs.outputs], strict=True))
    grad = tf.reshape(a[1, :2], [2, 1, 1])
    return raw.BlockLSTMGradV2(**forward, cs_grad=grad, h_grad=grad, use_peephole=False)


def segment_gradient(op, size):
    return lambda a: op(grad=a[:2], indices=ROWS, segment_ids=SEGMENTS, **{size: 4})


def with_list(op, **arguments):
    shape = {"element_shape": [4], "element_dtype": tf.float32}
    return lambda a: op(input_handle=list_of(a), **shape, **arguments)


#: Each takes a 4 x 4 float32 matrix.
SAMPLES = {
    "arithmetic": lambda a: [
        raw.Add(x=a, y=a),
        tf.add_n([a, -a * a, a]),
        a - a[0],
        a / dominant(a),
    ],
    "quotients": lambda a: [
        op(x=a, y=a * a + 1)
        for op in (raw.Div, raw.DivNoNan, raw.Xdivy, raw.Xlogy, raw.Xlog1py, raw.MulNoNan)
    ],
    "activations": lambda a: [
        fn(a) for fn in (tf.nn.elu, tf.nn.selu, tf.nn.relu, tf.nn.relu6, tf.nn.leaky_relu, tf.tanh)
    ],
    "smooth": lambda a: [
        fn(x=a * a + 1) for fn in (raw.Sigmoid, raw.Sqrt, raw.Rsqrt, raw.Reciprocal, raw.Inv)
    ],
    "soft": lambda a: [tf.nn.softplus(a), tf.nn.softsign(a), raw.InvGrad(y=a, dy=a[::-1])],
    "copies": lambda a: [
        tf.identity(a),
        tf.stop_gradient(a),
        tf.cast(a, tf.float64),
        tf.ensure_shape(a, [4, 4]),
        raw.CheckNumerics(tensor=a, message=""),
        raw.CheckNumericsV2(tensor=a, message=""),
    ],
    "shapes": lambda a: [
        tf.squeeze(tf.expand_dims(a, 0)),
        tf.transpose(a),
        tf.broadcast_to(a[0], [3, 4]),
        tf.fill([2], a[0, 0]),
        tf.tile(a, [1, 2]),
        tf.roll(a, 1, 0),
        tf.reverse(a, [0]),
        tf.reverse_sequence(a, [1, 2, 3, 4], 1, 0),
        raw.Reverse(tensor=a, dims=[True, False]),
    ],
    "pieces": lambda a: [
        tf.stack(tf.unstack(a)[:2]),
        tf.concat(tf.split(a, 2)[::-1], 1),
        raw.Concat(concat_dim=0, values=tf.split(a, [1, 3])),
        tf.slice(a, [1, 1], [2, 2]),
        tf.pad(a, [[1, 0], [0, 1]]),
        tf.pad(a, [[1, 0], [0, 1]], constant_values=a[0, 0]),
        tf.pad(a, [[1, 0], [0, 1]], "REFLECT"),
        tf.where(a > 0, a, a[::-1]),
        v1.where(a > 0, a, a[::-1]),
    ],
    "reductions": lambda a: [
        tf.reduce_sum(a, 0),
        tf.reduce_mean(a),
        tf.reduce_max(a),
        tf.cumsum(a),
    ],
    "indices": lambda a: [
        tf.gather(a, ROWS, axis=1),
        raw.Gather(params=a, indices=ROWS),
        tf.gather_nd(a, CELLS),
        *(
            op(tensor=a, indices=CELLS, updates=a[1])
            for op in (raw.TensorScatterAdd, raw.TensorScatterSub, raw.TensorScatterUpdate)
        ),
        raw.TensorStridedSliceUpdate(input=a, begin=[1], end=[2], strides=[1], value=a[:1]),
        *tf.dynamic_partition(a, [0, 1, 1, 0], 2),
        raw.ParallelDynamicStitch(indices=[[1], [0]], data=[a[:1], a[2:3]]),
    ],
    "segments": lambda a: [
        tf.math.segment_sum(a[:3], SEGMENTS),
        tf.math.segment_mean(a[:3], SEGMENTS),
        tf.math.unsorted_segment_sum(a[:3], ROWS, 4),
        tf.sparse.segment_sum(a, ROWS, SEGMENTS),
        tf.sparse.segment_sum(a, ROWS, SEGMENTS, 3),
        tf.sparse.segment_mean(a, ROWS, SEGMENTS),
        tf.sparse.segment_sqrt_n(a, ROWS, SEGMENTS),
    ],
    "diagonals": lambda a: [
        raw.Diag(diagonal=a[0]),
        raw.DiagPart(input=a),
        raw.MatrixDiag(diagonal=a),
        raw.MatrixDiagPart(input=a),
        raw.MatrixSetDiag(input=a, diagonal=a[0]),
        tf.linalg.band_part(a, 1, 0),
        *(
            op(diagonal=a, k=0, num_rows=-1, num_cols=-1, padding_value=a[0, 0])
            for op in (raw.MatrixDiagV2, raw.MatrixDiagV3)
        ),
        *(
            op(input=a, k=0, padding_value=a[0, 0])
            for op in (raw.MatrixDiagPartV2, raw.MatrixDiagPartV3)
        ),
        *(op(input=a, diagonal=a[0], k=0) for op in (raw.MatrixSetDiagV2, raw.MatrixSetDiagV3)),
    ],
    "products": lambda a: [
        a @ a,
        raw.SparseMatMul(a=a, b=a),
        raw.BatchMatMul(x=a[None], y=a[None]),
        raw.BatchMatMulV2(x=a[None], y=a),
        raw.BatchMatMulV3(x=a[None], y=a, Tout=tf.float32),
        tf.einsum("ij,kj->ik", a, a),
        tf.linalg.cross(a[:, :3], a[:, 1:]),
        tf.nn.bias_add(a, a[0]),
    ],
    "solves": lambda a: [
        tf.linalg.solve(dominant(a), a),
        tf.linalg.triangular_solve(dominant(a), a),
        tf.linalg.banded_triangular_solve(a[:2] + 9, a),
        tf.linalg.tridiagonal_solve(tridiagonal(a), a),
        tf.linalg.tridiagonal_matmul(tridiagonal(a), a),
    ],
    "complex": lambda a: [
        tf.math.imag(tf.math.conj(complex_(a))),
        tf.math.real(raw.ConjugateTranspose(x=complex_(a), perm=[1, 0])),
        tf.abs(tf.signal.fft(complex_(a))),
        tf.abs(tf.signal.fft2d(complex_(a))),
        tf.abs(tf.signal.fft3d(complex_(a)[None])),
        tf.signal.irfft(tf.signal.rfft(a)),
        tf.signal.irfft2d(tf.signal.rfft2d(a)),
    ],
    "convolutions": lambda a: [
        tf.nn.conv2d(image(a), a[:2, :2, None, None], 1, "SAME"),
        tf.nn.depthwise_conv2d(image(a), a[:2, :2, None, None], [1] * 4, "SAME"),
        tf.nn.conv3d(volume(a), a[None, :2, :2, None, None], [1] * 5, "SAME"),
        tf.nn.dilation2d(image(a), a[:2, :2, None], [1] * 4, "SAME", "NHWC", [1] * 4),
        tf.nn.lrn(tf.reshape(a, [1, 2, 2, 4])),
    ],
    "pools": lambda a: [
        raw.AvgPool(value=image(a), **WINDOW),
        raw.AvgPool3D(input=volume(a), **WINDOW_3D),
        raw.MaxPoolWithArgmax(input=image(a), **WINDOW)[0],
        tf.nn.fractional_avg_pool(image(a), [1, 1.4, 1.4, 1], seed=1)[0],
        tf.nn.fractional_max_pool(image(a), [1, 1.4, 1.4, 1], seed=1)[0],
        twice(lambda a: raw.MaxPool(input=image(a), **WINDOW))(a),
        twice(lambda a: raw.MaxPoolV2(input=image(a), **WINDOW))(a),
        twice(lambda a: raw.MaxPool3D(input=volume(a), **WINDOW_3D))(a),
    ],
    "normalisation": lambda a: [
        batch_norm(op)(a) for op in (raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3)
    ],
    "blocks": lambda a: [
        tf.nn.space_to_depth(image(a), 2),
        raw.SpaceToBatch(input=image(a), paddings=[[0, 0]] * 2, block_size=2),
        tf.space_to_batch_nd(image(a), [2, 2], [[0, 0]] * 2),
        tf.image.extract_patches(image(a), [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME"),
    ],
    "images": lambda a: [
        raw.ResizeBilinear(images=image(a), size=[3, 5]),
        raw.ResizeBicubic(images=image(a), size=[3, 5]),
        raw.ResizeNearestNeighbor(images=image(a), size=[3, 5]),
        tf.image.resize(image(a), [3, 3], "lanczos3"),
        tf.image.crop_and_resize(image(a), tf.sigmoid(a[:1]), [0], [2, 2]),
        raw.ImageProjectiveTransformV2(
            images=image(a), transforms=SHEAR, output_shape=[4, 4], interpolation="BILINEAR"
        ),
        raw.ImageProjectiveTransformV3(
            images=image(a),
            transforms=SHEAR,
            output_shape=[4, 4],
            fill_value=a[0, 0],
            interpolation="BILINEAR",
        ),
    ],
    "quantisation": lambda a: [
        tf.quantization.fake_quant_with_min_max_args(a, -1, 1),
        tf.quantization.fake_quant_with_min_max_vars(a, -abs(a[0, 0]), abs(a[0, 1])),
        tf.quantization.fake_quant_with_min_max_vars_per_channel(a, -abs(a[0]), abs(a[1])),
        tf.quantization.quantize_and_dequantize_v2(a, -1.0, 1.0, range_given=True),
    ],
    "sparse": lambda a: [
        tf.sparse.to_dense(tf.sparse.reorder(sparse(a)), a[0, 0]),
        tf.sparse.softmax(sparse(a)).values,
        tf.sparse.add(sparse(a), sparse(a * a)).values,
        tf.sparse.add(sparse(a), a),
        tf.sparse.slice(sparse(a), [0, 0], [2, 4]).values,
        tf.sparse.fill_empty_rows(sparse(a), a[0, 0])[0].values,
        tf.sparse.sparse_dense_matmul(sparse(a), a),
        tf.sparse.reduce_sum(sparse(a), 1),
        (sparse(a) / dominant(a)).values,
        (sparse(a) * a).values,
    ],
    "ragged": lambda a: [
        tf.gather(tf.RaggedTensor.from_row_lengths(a[0], [1, 3]), [1, 0, 1]).values,
        tf.RaggedTensor.from_row_lengths(a[0], [1, 3]).to_tensor(a[1, 1]),
    ],
    "lstm": lambda a: [block_lstm(op)(a) for op in (raw.BlockLSTM, raw.BlockLSTMV2)],
    "lists": lambda a: [
        with_list(raw.TensorListGetItem, index=1)(a),
        with_list(raw.TensorListGather, indices=ROWS)(a),
        with_list(raw.TensorListPopBack)(a)[1],
        rows(raw.TensorListPushBack(input_handle=list_of(a), tensor=a[0])),
        rows(raw.TensorListSetItem(input_handle=list_of(a), index=1, item=a[0])),
        rows(raw.TensorListResize(input_handle=list_of(a), size=3)),
        rows(
            raw.TensorListScatterV2(tensor=a[:3], indices=ROWS, element_shape=[4], num_elements=4)
        ),
    ],
}

#: These have no gradient of their own that would serve here.
FORWARD_ONLY = {
    "barriers": lambda a: [raw.PreventGradient(input=a), raw.Snapshot(input=a), raw.DeepCopy(x=a)],
    "gradients_of_some_versions": lambda a: [
        raw.EluGrad(gradients=a, outputs=a[::-1]),
        raw.SeluGrad(gradients=a, outputs=a[::-1]),
        raw.SoftplusGrad(gradients=a, features=a[::-1]),
        raw.DynamicStitch(indices=[[1], [0]], data=[a[:1], a[2:3]]),
        raw.BatchToSpace(input=tf.reshape(a, [4, 2, 2, 1]), crops=[[0, 0]] * 2, block_size=2),
        block_lstm_gradient(a),
    ],
    "optionals": lambda a: raw.OptionalGetValue(
        optional=raw.OptionalFromValue(components=[a]),
        output_types=[tf.float32],
        output_shapes=[[4, 4]],
    ),
    "more_lists": lambda a: [
        with_list(raw.TensorListConcatV2, leading_dims=tf.zeros([0], tf.int64))(a)[0],
        raw.TensorListSplit(tensor=tf.reshape(a, [16]), element_shape=[4], lengths=[4] * 4),
        raw.TensorListScatterIntoExistingList(input_handle=list_of(a), tensor=a[:3], indices=ROWS),
    ],
    "segment_gradients": lambda a: [
        segment_gradient(getattr(raw, f"SparseSegment{kind}Grad{version}"), size)(a)
        for kind in ("Sum", "Mean", "SqrtN")
        for version, size in (("", "output_dim0"), ("V2", "dense_output_dim0"))
    ],
}


def in_a_v1_loop(a):
    return tf.while_loop(lambda i, _: i < 2, lambda i, h: (i + 1, h + a), (0, a))[1]


def through_v1_arrays(a):
    def array(size):
        return tf.TensorArray(tf.float32, size)

    written = array(1).write(0, a[0]).read(0)
    return written + array(4).unstack(a).gather([0, 1, 2, 3]) + array(2).split(a, [2, 2]).concat()


def across_a_group_of_one(a):
    group = {"group_size": 1, "group_key": 7001, "ordering_token": []}
    summed = raw.CollectiveReduceV2(input=a, instance_key=1, merge_op="Add", final_op="Id", **group)
    return raw.CollectiveGatherV2(input=summed, instance_key=2, **group)
