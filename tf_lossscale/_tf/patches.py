"""Every patch of TensorFlow or Keras, and every read of their frames.

A test fails for a patch or a read that goes round this list, for a target that the installed
library lacks, and for an entry that nothing uses. None is here only to improve a message.
"""

from tf_lossscale._tf.patching import FrameRead, Patch, StackRead

_CHECKPOINT = "tensorflow.python.checkpoint"
_EAGER = "tensorflow.python.eager"
_FUNCTIONS = "tensorflow.python.eager.polymorphic_function"
_H5_FORMAT_3 = "keras3.src.legacy.saving.legacy_h5_format"
_OLDER_FORMATS = "keras2.src.saving.legacy"
_WRAPPERS_2 = "keras2.src.mixed_precision.loss_scale_optimizer"

# For the whole process, from the import on. They leave alone whatever has no scaler.

CHECKPOINTS = Patch(
    (
        f"{_CHECKPOINT}.save_util:serialize_graph_view",
        f"{_CHECKPOINT}.async_checkpoint_helper:AsyncCheckpointHelper.save",
        f"{_CHECKPOINT}.async_checkpoint_helper:AsyncCheckpointHelper._write",
        f"{_CHECKPOINT}.restore:_queue_children_for_restoration",
    ),
    when="From the import on",
    why="A checkpoint of an optimizer holds the scaler of the step that it trains in.",
)
KERAS_FILES = Patch(
    ("keras.src.saving.saving_lib:_save_state", "keras.src.saving.saving_lib:_load_state"),
    when="From the import on",
    why="`.keras` and `.weights.h5` files hold scalers, which are no objects of Keras's.",
)
STATE_TREES = Patch(
    (
        "keras3.src.models.model:Model.get_state_tree",
        "keras3.src.models.model:Model.set_state_tree",
    ),
    when="From the import on",
    why="A model's state tree, which Orbax saves, holds its scalers.",
)
OLDER_FORMATS = Patch(
    (
        f"{_OLDER_FORMATS}.saving_utils:model_metadata",
        f"{_OLDER_FORMATS}.saved_model.save:save",
        f"{_OLDER_FORMATS}.saved_model.load:load",
        f"{_OLDER_FORMATS}.hdf5_format:save_optimizer_weights_to_hdf5_group",
        f"{_OLDER_FORMATS}.hdf5_format:load_optimizer_weights_from_hdf5_group",
        f"{_WRAPPERS_2}:LossScaleOptimizerV3.set_weights",
    ),
    when="From the import on",
    why="Keras 2's `.h5` files and SavedModels hold the scaler, and give the slots back.",
)
H5_WEIGHTS_2 = Patch(
    (
        f"{_OLDER_FORMATS}.hdf5_format:save_weights_to_hdf5_group",
        f"{_OLDER_FORMATS}.hdf5_format:load_weights_from_hdf5_group",
        f"{_OLDER_FORMATS}.hdf5_format:load_weights_from_hdf5_group_by_name",
    ),
    when="From the import on",
    why="Keras 2's `.h5` files hold the scalers in a model's own attributes.",
)
H5_WEIGHTS_3 = Patch(
    (
        f"{_H5_FORMAT_3}:save_weights_to_hdf5_group",
        f"{_H5_FORMAT_3}:load_weights_from_hdf5_group",
        f"{_H5_FORMAT_3}:load_weights_from_hdf5_group_by_name",
    ),
    when="From the import on",
    why="Keras 3's `.h5` files hold the scalers in a model's and its layers' attributes.",
)

# For the whole process, once a feature is used.

GRAPH_PASSES = Patch(
    (f"{_FUNCTIONS}.transform:FUNC_GRAPH_TRANSFORMS",),
    when="From the first rewrite, autocast or fused op in a graph on",
    why="Edits a function's graph once it is traced, and swaps fused ops for stock ones.",
)
TRACED_FUNCTIONS = Patch(
    (f"{_FUNCTIONS}.transform:CONCRETE_FUNCTION_CALLBACKS",),
    when="From the first traced step of a scaler on",
    why="Finds the functions that hold such a step, for `FUNCTION_CALLS`.",
)
TAPE_TARGETS = Patch(
    (f"{_EAGER}.imperative_grad:imperative_grad",),
    when="From the first rewrite or `diagnose` on",
    why="Notes which tensor a tape differentiates, so that they can check that loss.",
)
NEW_TAPES = Patch(
    (f"{_EAGER}.tape:push_new_tape",),
    when="From the first use of `protect` or of a wrapper on",
    why="An eager step's protected variables are read before its forward pass writes them.",
)
EAGER_GRADIENTS = Patch(
    ("tensorflow.python.pywrap_tfe:TFE_Py_RegisterGradientFunction",),
    when="While `enable_graph_rewrite` is in force",
    why="An eager step has no graph to rewrite, and would train unscaled with no warning.",
)
COMPILED_MODELS = Patch(
    (
        "keras:Model.make_train_function",
        "keras2:Model._reset_compile_cache",
        "keras3:Model.jit_compile",
    ),
    when="From the first Keras wrapper on",
    why="Finds the models that train with a wrapper, for `MODEL_STEPS`.",
)
DIAGNOSED_TRACES = Patch(
    (
        "tensorflow:Graph._add_op",
        "tensorflow:name_scope.__enter__",
        f"{_FUNCTIONS}.tracing_compilation:_maybe_define_function",
    ),
    when="While `diagnose` traces a step",
    why="Hears of each constant and each layer's call, for `CONSTANTS` and `LAYER_INPUTS`.",
)

# On single objects.

FUNCTION_CALLS = Patch(
    (f"{_FUNCTIONS}.concrete_function:ConcreteFunction._call_flat",),
    when="On a traced function that holds a scaler's step",
    why="Counts calls, to notice a stall, and joins a step that is split over functions.",
)
END_OF_TRACE = Patch(
    ("tensorflow.python.framework.func_graph:FuncGraph.control_outputs",),
    when="On a graph that holds a scaler's step, while it is traced",
    why="Guards the model's state once all the graph's ops are made, also in a branch.",
)
SESSION_FETCHES = Patch(
    ("tensorflow:Graph.is_fetchable",),
    when="On a Session's graph that holds a scaler's step",
    why="Counts runs of the train op, to notice a stall.",
)
SERIALIZED_GRAPHS = Patch(
    ("tensorflow:Graph._as_graph_def",),
    when="On a Session's graph that holds a fused op",
    why="An exported graph has stock ops, and so loads without this library.",
)
NEW_SAVERS = Patch(
    ("tensorflow:Graph._collections",),
    when="On a Session's graph that the v1 wrapper or the rewrite has scaled",
    why="Finds the `Saver` that an Estimator or a `Scaffold` makes later, for `SAVERS`.",
)
SAVERS = Patch(
    ("tensorflow.compat.v1:train.Saver.restore",),
    when="On that `Saver`, and on one that is given to `v1.allow_fresh_scaler`",
    why="Restores a checkpoint from before scaling was added.",
)
OWN_GRAPHS = Patch(
    (
        "tensorflow:Graph.get_operations",
        "tensorflow:Operation._gradient_function",
        f"{_FUNCTIONS}.polymorphic_function:Function.__class__",
    ),
    when="On graphs, ops and functions that this library has made",
    why="Leaves unused ops out, gives an op its gradient, and keeps a scaled step from running "
    "eagerly.",
)
REWRITTEN_METHODS = Patch(
    ("tensorflow:Module._lookup_dependency",),
    when="On a class that has a method under `@rewrite`",
    why="A checkpoint restores that method's scaler before the method is first called.",
)
REWRITTEN_MODELS = Patch(
    (
        "keras:Model.compile",
        "keras:Model.fit",
        "keras:Model.make_train_function",
        "keras:Model.train_function",
        "keras:Model.get_compile_config",
        "keras2:Model._jit_compile",
    ),
    when="On a model that went through `rewrite_model`",
    why="Keeps the step scaled after another `compile`, adds the logs, and saves a config that "
    "loads without this library.",
)
MODEL_STEPS = Patch(
    (
        "keras:Model.train_step",
        "keras:Model.train_on_batch",
        "keras2:Model._validate_and_get_metrics_result",
        "keras3:Model._get_metrics_result_or_logs",
    ),
    when="On a model that went through `rewrite_model`, or has a wrapper",
    why="Rewrites the step, and keeps a bad batch out of the model's metrics and state.",
)
WITNESSED_FITS = Patch(
    ("keras:Model.train_function",),
    when="During `fit`, under `rewrite_model` or `LossScaleMonitor`",
    why="Gets hold of the batch at which training stalls.",
)
LOADED_MODELS = Patch(
    ("keras:Model.make_train_function",),
    when="On a loaded model that was rewritten, and that Keras's wrapper does not suit",
    why="It would train unscaled with no warning.",
)
BARE_OPTIMIZERS = Patch(
    (
        "keras3:optimizers.Optimizer.scale_loss",
        "keras3:optimizers.Optimizer._lookup_dependency",
        "keras2:optimizers.Optimizer.minimize",
        f"{_WRAPPERS_2}:LossScaleOptimizerV3.get_scaled_loss",
        f"{_WRAPPERS_2}:LossScaleOptimizerV3.get_unscaled_gradients",
    ),
    when="On the optimizers of a model that went through `rewrite_model`",
    why="Steps and checkpoints that were made for Keras's wrapper go on working, and a step that "
    "nothing scales is refused.",
)
UNBUILT_OPTIMIZERS = Patch(
    ("keras:optimizers.Optimizer.build", "keras2:optimizers.legacy.Optimizer._create_all_weights"),
    when="On an optimizer that was loaded before it was built, until it is",
    why="Gives it the slots from the file, which Keras would drop.",
)
OPTIMIZER_VALUES = Patch(
    (
        "keras:optimizers.Optimizer.save_own_variables",
        "keras:optimizers.Optimizer.load_own_variables",
    ),
    when="On an optimizer, while Keras writes or reads its part of a file",
    why="Writes those slots out again, and reads values that a wrapper wrote.",
)
ESTIMATOR_WRAPPERS = Patch(
    (f"{_WRAPPERS_2}:LossScaleOptimizer.get_updates",),
    when="On the wrapper that Keras 2 makes inside `v1.rewrite_model_fn`",
    why="It leaves scaling to the rewrite.",
)

# Reads of frames.

OP_STACKS = StackRead(
    ("tensorflow:Operation.traceback",),
    when="In the rewrite, autocast and `diagnose`",
    why="Tells which ops a tape, an optimizer or a metric made, and at which line of the user's.",
)
CONSTANTS = FrameRead(
    ("tensorflow.python.framework.ops:_create_graph_constant",),
    when="While `diagnose` traces a step",
    why="Gives a float16 constant as it was written, before it was rounded.",
    variables=("value",),
)
LAYER_INPUTS = FrameRead(
    ("keras:layers.Layer.__call__",),
    when="While `diagnose` traces a step",
    why="Tells which layer's input a cast is for.",
    variables=("inputs", "args", "kwargs"),
)
RUNNING_SESSION = FrameRead(
    ("tensorflow.python.client.session:BaseSession.run",),
    when="When a Session fetches a train op",
    why="Gives the Session through which a stall can be seen.",
    variables=("self",),
)
MODEL_AT_WORK = FrameRead(
    (
        "keras:Model.train_step",
        "keras:Model.get_compile_config",
        "keras:Model.compile_from_config",
        f"{_OLDER_FORMATS}.saving_utils:model_metadata",
        f"{_OLDER_FORMATS}.hdf5_format:load_model_from_hdf5",
    ),
    when="At a Keras wrapper's first step, and when an optimizer is saved or loaded",
    why="Gives the optimizer's model, among whose variables a config finds those of `protect`.",
    variables=("self", "model"),
)
BYPASSING_STEP = FrameRead(
    ("keras:Model.train_step",),
    when="When a rewritten model's optimizer is asked to scale a loss",
    why="Tells a step that is rewritten from one that nothing scales.",
    variables=("self",),
)
NEW_WRAPPER = FrameRead(
    (f"{_WRAPPERS_2}:LossScaleOptimizer.__init__",),
    when="While `v1.rewrite_model_fn` builds a training graph",
    why="Gives the wrapper that Keras 2 is making, for `ESTIMATOR_WRAPPERS`.",
    variables=("self",),
)
OUTER_WRAPPER = FrameRead(
    ("tensorflow.compat.v1:mixed_precision.MixedPrecisionLossScaleOptimizer.compute_gradients",),
    when="In the v1 wrapper's `compute_gradients`",
    why="Refuses TensorFlow's own wrapper around it, which would scale the loss twice.",
    variables=("self",),
)
PROGRESS_BAR = FrameRead(
    ("keras2.src.callbacks:CallbackList.on_train_begin",),
    when="As Keras 2's `fit` begins, under `rewrite_model` or `LossScaleMonitor`",
    why="The bar would show a mean over the epoch as the scale, and as the count of skips.",
    variables=("self",),
)
