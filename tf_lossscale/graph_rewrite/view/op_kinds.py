"""What ops do with variables, shapes and indices. For how they scale, see `op_table`."""

import functools
import re

#: The outputs do not depend on the input's values.
SHAPE_ONLY = frozenset(
    {
        "DisableCopyOnRead",
        "IsVariableInitialized",
        "OnesLike",
        "OptionalHasValue",
        "Rank",
        "Shape",
        "ShapeN",
        "Size",
        "TensorArrayGradV3",
        "TensorArrayGradWithShape",
        "TensorArraySizeV3",
        "TensorListElementShape",
        "TensorListLength",
        "VarIsInitializedOp",
        "VariableShape",
        "ZerosLike",
    }
)

#: What optimizers and clipping are made of. None of these fails on inf or NaN, or has an effect.
ARITHMETIC = frozenset(
    {
        "Abs",
        "Add",
        "AddN",
        "AddV2",
        "Cast",
        "DivNoNan",
        "Greater",
        "Identity",
        "IdentityN",
        "IsFinite",
        "L2Loss",
        "Max",
        "Maximum",
        "Mean",
        "Minimum",
        "Mul",
        "Neg",
        "Pack",
        "Pow",
        "RealDiv",
        "Reshape",
        "Rsqrt",
        "SelectV2",
        "Sign",
        "Sqrt",
        "Square",
        "Sub",
        "Sum",
    }
)

#: The outputs are zero or empty, and so right at any scale.
ZEROS = frozenset(
    {
        "EmptyTensorList",
        "FakeParam",
        "OptionalNone",
        "TensorListReserve",
        "ZerosLike",
    }
)

#: The output is the first input, which for a variable is the same variable.
ALIASES = frozenset(
    {
        "Enter",
        "Identity",
        "RefEnter",
        "RefIdentity",
        "RefSwitch",
        "StopGradient",
        "Switch",
    }
)

#: These take a variable and leave it as it is.
READS = frozenset(
    {
        "IdentityN",
        "OptionalFromValue",
        "ReadVariableOp",
        "ResourceGather",
        "ResourceGatherNd",
    }
)

#: After these a value no longer stands for one particular gradient.
REDUCTIONS = frozenset(
    {
        "EuclideanNorm",
        "L2Loss",
        "Max",
        "Mean",
        "Sum",
    }
)

#: These pick from their first input by the others, even where the result holds integers.
PICKS = frozenset(
    {
        "Gather",
        "GatherNd",
        "GatherV2",
        "ResourceGather",
        "ResourceGatherNd",
        "Slice",
        "StridedSlice",
    }
)

#: The integer inputs of these are, or lead to, the seed of a random draw.
DRAWS = frozenset(
    {
        "RngReadAndSkip",
        "RngSkip",
        "StatelessMultinomial",
        "StatelessRandomGetKeyCounter",
        "StatelessRandomGetKeyCounterAlg",
        "StatelessRandomNormal",
        "StatelessRandomNormalV2",
        "StatelessRandomUniform",
        "StatelessRandomUniformFullInt",
        "StatelessRandomUniformFullIntV2",
        "StatelessRandomUniformInt",
        "StatelessRandomUniformIntV2",
        "StatelessRandomUniformV2",
        "StatelessTruncatedNormal",
        "StatelessTruncatedNormalV2",
    }
)

UNSEEDED_DRAWS = frozenset(
    {
        "RandomStandardNormal",
        "RandomUniform",
        "RandomUniformInt",
        "TruncatedNormal",
    }
)

DATASET_LOOPS = frozenset({"ReduceDataset", "ScanDataset"})
PYTHON = frozenset({"EagerPyFunc", "PyFunc", "PyFuncStateless"})
REF_VARIABLES = frozenset({"Variable", "VariableV2"})
NUMERIC_CHECKS = frozenset({"CheckNumerics", "CheckNumericsV2"})
#: The ops with which a tape adds up one tensor's gradients, outside its name scope.
TAPE_SUMS = frozenset({"AddN", "ConcatV2", "UnsortedSegmentSum"})

#: A TensorFlow 1 array's `flow` scalar stands for what it holds, from a write until a read.
ARRAY_WRITES = frozenset({"TensorArrayScatterV3", "TensorArraySplitV3", "TensorArrayWriteV3"})
ARRAY_READS = frozenset({"TensorArrayConcatV3", "TensorArrayGatherV3", "TensorArrayReadV3"})

# The patterns below cover third parties' ops too. A match never lets an op run scaled.
TABLE_WRITES = re.compile(r"LookupTable(Insert|Import)\w*|\w*(Hash)?Table(Insert|Accum)\w*")
VARIABLE_WRITES = re.compile(r"Assign\w*|Resource((Sparse)?Apply|Scatter|StridedSlice)\w*")
COLLECTIVES = re.compile(r"collective|horovod|nccl|all_?reduce|alltoall|crossreplica|byteps", re.I)
STRATEGY_COLLECTIVES = re.compile(r"Collective|Nccl")


@functools.cache
def is_collective(kind: str) -> bool:
    """Whether an op type exchanges values with other replicas or workers."""
    return COLLECTIVES.search(kind) is not None
