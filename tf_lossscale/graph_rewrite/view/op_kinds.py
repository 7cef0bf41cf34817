"""What the pass knows about TensorFlow's ops. An op that is in no table is never scaled."""

import functools
import re

import tensorflow as tf


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


#: Multiplying all floating-point inputs by a positive number multiplies the outputs by it.
LINEAR = _names("""
    Abs Add AddN AddV2 AvgPool AvgPool3D BatchToSpace BatchToSpaceND BiasAdd BiasAddV1 BroadcastTo
    Cast CollectiveGatherV2 CollectiveReduce CollectiveReduceV2 Complex Concat ConcatV2 Conj
    ConjugateTranspose Cumsum DebugGradientIdentity DeepCopy DepthToSpace Diag DiagPart
    DynamicPartition DynamicStitch EnsureShape Enter Exit ExpandDims ExtractImagePatches FFT FFT2D
    FFT3D Fill Gather GatherNd GatherV2 IFFT IFFT2D IFFT3D IRFFT IRFFT2D Identity Imag LeakyRelu
    MatrixBandPart MatrixDiag MatrixDiagPart MatrixDiagPartV2 MatrixDiagPartV3 MatrixDiagV2
    MatrixDiagV3 MatrixSetDiag MatrixSetDiagV2 MatrixSetDiagV3 Max Maximum Mean Merge Min Minimum
    MirrorPad MirrorPadGrad NcclAllReduce Neg NextIteration OptionalFromValue OptionalGetValue Pack
    Pad PadV2 ParallelDynamicStitch PreventGradient RFFT RFFT2D RaggedGather RaggedTensorToTensor
    Real Relu Reshape ResizeBilinear ResizeNearestNeighbor Reverse ReverseSequence ReverseV2 Roll
    ScatterNd SegmentMean SegmentSum Select SelectV2 Slice Snapshot SpaceToBatch SpaceToBatchND
    SpaceToDepth SparseSegmentMean SparseSegmentSum SparseSegmentSumWithNumSegments SparseToDense
    Split SplitV Squeeze StopGradient StridedSlice Sub Sum Switch TensorArrayConcatV3
    TensorArrayGatherV3 TensorArrayReadV3 TensorListConcat TensorListConcatV2 TensorListFromTensor
    TensorListGather TensorListGetItem TensorListPopBack TensorListPushBack TensorListResize
    TensorListScatter TensorListScatterIntoExistingList TensorListScatterV2 TensorListSetItem
    TensorListSplit TensorListStack TensorScatterAdd TensorScatterSub TensorScatterUpdate
    TensorStridedSliceUpdate Tile Transpose Unpack UnsortedSegmentSum XlaDynamicSlice
    XlaDynamicUpdateSlice XlaSharding CheckNumerics CheckNumericsV2 SparseTensorDenseAdd
    SparseReorder SparseReduceSum SparseSegmentSqrtN
""")

#: Linear in each floating-point input while the others are held fixed.
PRODUCTS = _names("""
    BatchMatMul BatchMatMulV2 BatchMatMulV3 Conv Conv2D Conv2DBackpropFilter Conv2DBackpropInput
    Conv3D Conv3DBackpropFilterV2 Conv3DBackpropInputV2 Cross DepthwiseConv2dNative
    DepthwiseConv2dNativeBackpropFilter DepthwiseConv2dNativeBackpropInput Einsum MatMul Mul
    MulNoNan SparseMatMul SparseTensorDenseMatMul XlaDot XlaEinsum
""")

_LINEAR_IN = {
    **dict.fromkeys(_names("Div DivNoNan RealDiv Xdivy Xlog1py Xlogy"), (0,)),
    **dict.fromkeys(_names("MatrixSolve MatrixTriangularSolve"), (1,)),
}
_COTANGENT = re.compile(r"dy|grads?|gradients?|\w+_backprop|\w+_grads?|grad_values")

#: Writes to a TensorFlow 1 gradient array, whose `flow` scalar stands for what it holds.
ARRAY_WRITES = {"TensorArrayWriteV3": 2, "TensorArrayScatterV3": 2, "TensorArraySplitV3": 1}

#: The outputs do not depend on the input's values.
SHAPE_ONLY = _names("""
    OnesLike OptionalHasValue Rank Shape ShapeN Size TensorArrayGradV3 TensorArrayGradWithShape
    TensorArraySizeV3 TensorListElementShape TensorListLength VariableShape ZerosLike
    VarIsInitializedOp IsVariableInitialized DisableCopyOnRead
""")

#: The outputs are zero or empty, and so right at any scale.
ZEROS = _names("EmptyTensorList FakeParam OptionalNone TensorListReserve ZerosLike")

#: The output is the first input, which for a variable is the same variable.
ALIASES = _names("Enter Identity RefEnter RefIdentity RefSwitch StopGradient Switch")

#: These take a variable and leave it as it is.
READS = _names("OptionalFromValue ReadVariableOp ResourceGather ResourceGatherNd IdentityN")

REF_VARIABLES = _names("Variable VariableV2")

#: After these a value no longer stands for one particular gradient.
REDUCTIONS = _names("EuclideanNorm L2Loss Max Mean Sum")

#: These store values where the pass can neither hold them back nor restore them.
TABLE_WRITES = re.compile(r"LookupTable(Insert|Import)\w*|\w*(Hash)?Table(Insert|Accum)\w*")
VARIABLE_WRITES = re.compile(r"Assign\w*|Resource\w+")

COLLECTIVES = re.compile(r"collective|horovod|nccl|all_?reduce|alltoall|crossreplica|byteps", re.I)
STRATEGY_COLLECTIVES = re.compile(r"Collective|Nccl")

_linear_slots: dict[str, tuple[int, ...] | None] = dict(_LINEAR_IN)


def linear_slots(op: tf.Operation) -> tuple[int, ...] | None:
    """The inputs that an op is jointly linear in, for ops that are so in only some."""
    kind = op.type
    if kind not in _linear_slots:
        slots: tuple[int, ...] = ()
        # A gradient kernel is linear in what flows back, but only TensorFlow's own are trusted.
        if ("Grad" in kind or "Backprop" in kind) and "Apply" not in kind:
            arguments = op.op_def.input_arg if hasattr(tf.raw_ops, kind) else []
            slots = tuple(at for at, arg in enumerate(arguments) if _COTANGENT.fullmatch(arg.name))
        _linear_slots[kind] = slots or None
    return _linear_slots[kind]


@functools.cache
def is_collective(kind: str) -> bool:
    """Whether an op type exchanges values with other replicas or workers."""
    return COLLECTIVES.search(kind) is not None
