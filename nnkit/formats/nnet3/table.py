"""Each type of component: its fields in the order of a file, and the layer that it becomes."""

import numpy as np

from nnkit import layers as L
from nnkit.formats.nnet3 import derived
from nnkit.formats.nnet3.fields import (
    BOOLEAN,
    COLUMNS,
    COUNT,
    DOUBLE,
    FLAG,
    INTEGERS,
    MATRIX,
    NUMBER,
    PAIRS,
    SIZE,
    VECTOR,
    Field,
    Kind,
    Values,
    legacy,
    optional,
    setting,
)
from nnkit.functional import FisherOptions

DIM = Field("<Dim>", SIZE, "features", "dim")
DIMS = (
    Field("<InputDim>", SIZE, "in_features", "input-dim"),
    Field("<OutputDim>", SIZE, "out_features", "output-dim"),
)
CONFIG_DIMS = tuple(field._replace(tokens=None) for field in DIMS)
BLOCK = Field("<BlockDim>", SIZE, "block_features", "block-dim")
OPTIONAL_BLOCK = optional("<BlockDim>", SIZE, "block_features", "block-dim", None)
STDDEV, MEAN = setting("param-stddev", NUMBER), setting("param-mean", NUMBER)
BIAS_START = setting("bias-stddev", NUMBER), setting("bias-mean", NUMBER)
WEIGHTS = Field("<LinearParams>", MATRIX, "kernel"), Field("<BiasParams>", VECTOR, "bias")
MATRIX_FILE = setting("matrix", MATRIX)
PROPORTION = Field("<DropoutProportion>", NUMBER, "proportion", "dropout-proportion")
TEST_MODE = Field("<TestMode>", BOOLEAN, "test_mode", "test-mode", False)
TEST_FLAG = optional("<TestMode>", FLAG, "test_mode", "test-mode", False)
CONTINUOUS = optional("<Continuous>", FLAG, "continuous", "continuous", False)
OLD_IS_GRADIENT = legacy("<IsGradient>", BOOLEAN, "kept.is_gradient")
ORTHONORMAL = optional(
    "<OrthonormalConstraint>", NUMBER, "update.orthonormal_constraint", "orthonormal-constraint", 0
)
USE_GRADIENT = Field("<UseNaturalGradient>", BOOLEAN, "ng.on", "use-natural-gradient")
RANK = Field("<Rank>", SIZE, "ng.rank", "rank")
RANKS = (
    Field("<RankInOut>", SIZE, "ng.rank_in", "rank-in"),
    Field("", SIZE, "ng.rank_out", "rank-out"),
)
PERIOD = Field("<UpdatePeriod>", SIZE, "ng.update_period", "update-period")
HISTORY = Field("<NumSamplesHistory>", NUMBER, "ng.num_samples_history", "num-samples-history")
ALPHA = Field("<Alpha>", NUMBER, "ng.alpha", "alpha")
ALPHAS = (
    legacy("<Alpha>", NUMBER, "ng.alpha"),
    Field("<AlphaInOut>", NUMBER, "ng.alpha", "alpha-in", None),
    Field("", NUMBER, "ng.alpha_out", "alpha-out", None),
)
CELL = Field("<CellDim>", SIZE, "cell_features", "cell-dim")
AVERAGES = Field("<ValueAvg>", VECTOR, "stats.values"), Field("<DerivAvg>", VECTOR, "stats.slopes")
FRAMES = Field("<Count>", DOUBLE, "stats.frames")
OLD_STATISTICS = (
    *(legacy(token, VECTOR) for token in ("<ValueAvg>", "<DerivAvg>")),
    legacy("<Count>", NUMBER),
    legacy("<OderivRms>", VECTOR),
    *(
        legacy(f"<{name}>", NUMBER)
        for name in ("OderivCount", "NumDimsSelfRepaired", "NumDimsProcessed")
    ),
)


def _updatable(*unreadable: str) -> tuple[Field, ...]:
    """Kaldi writes some fields for some types that it then cannot read."""
    fields = (
        optional(
            "<LearningRateFactor>", NUMBER, "update.learning_rate_factor", "learning-rate-factor", 1
        ),
        optional("<IsGradient>", BOOLEAN, "kept.is_gradient", None, False),
        optional("<MaxChange>", NUMBER, "update.max_change", "max-change", 0),
        optional("<L2Regularize>", NUMBER, "update.l2", "l2-regularize", 0),
        Field("<LearningRate>", NUMBER, "kept.learning_rate", "learning-rate", None),
    )
    return tuple(f._replace(written="never") if f.tokens in unreadable else f for f in fields)


UPDATABLE = _updatable()
COMPOSITE = (
    *_updatable("<MaxChange>", "<L2Regularize>"),
    Field("<MaxRowsProcess>", SIZE, "max_rows", "max-rows-process"),
    Field("<NumComponents>", SIZE, "children", "num-components"),
)


def _activation(layer: type) -> Kind:
    def derive(values: Values) -> Values:
        """Kaldi reads these for every activation, and ignores them for some."""
        ignored = [] if layer is L.RectifiedLinear else ["block_features"]
        if "softmax" in layer.kind:
            ignored += ["self_repair_scale", "lower_threshold", "upper_threshold"]
        return dict.fromkeys(ignored)

    fields = (
        *(DIM, OPTIONAL_BLOCK, *AVERAGES, FRAMES),
        Field("<OderivRms>", VECTOR, "stats.derivative_rms", default=None),
        Field("<OderivCount>", DOUBLE, "stats.derivative_frames", default=None),
        Field("<NumDimsSelfRepaired>", DOUBLE, "stats.repaired", default=None),
        Field("<NumDimsProcessed>", DOUBLE, "stats.considered", default=None),
        optional(
            "<SelfRepairLowerThreshold>",
            NUMBER,
            "lower_threshold",
            "self-repair-lower-threshold",
            None,
        ),
        optional(
            "<SelfRepairUpperThreshold>",
            NUMBER,
            "upper_threshold",
            "self-repair-upper-threshold",
            None,
        ),
        optional("<SelfRepairScale>", NUMBER, "self_repair_scale", "self-repair-scale", 0.0),
    )
    return Kind(layer, fields, derive=derive)


def _fixed_vector(layer: type, token: str, name: str) -> Kind:
    def derive(values: Values) -> Values:
        if (vector := values.get(name)) is None:
            size, value = values["features"], values.get("scale")
            vector = derived.random_values(values, size) if value is None else np.full(size, value)
        return {name: vector, "features": None, "scale": None}

    fields = (
        Field(token, VECTOR, name, name),
        setting("dim", SIZE, "features"),
        setting("scale", NUMBER),
    )
    return Kind(layer, fields, derive=derive)


def _scales(file_key: str, *more: Field) -> tuple[Field, ...]:
    scales = Field("<Params>", VECTOR, "scales", file_key)
    return *UPDATABLE, scales, *more, DIM._replace(tokens=None), MEAN, STDDEV


def _repeated(layer: type, token: str, name: str) -> Kind:
    count = Field(token, SIZE, name, f"num-{name}")
    fields = *UPDATABLE, count, *WEIGHTS, OLD_IS_GRADIENT, *CONFIG_DIMS, STDDEV, *BIAS_START
    return Kind(layer, fields, derive=derived.matrix_sizes)


def _constant(inputs: tuple[Field, ...], *unreadable: str) -> Kind:
    fields = (
        *(*_updatable(*unreadable), *inputs, Field("<Output>", VECTOR, "output")),
        *(Field("<IsUpdatable>", BOOLEAN, "updatable", "is-updatable"), USE_GRADIENT),
        *(CONFIG_DIMS[1], setting("output-mean", NUMBER), setting("output-stddev", NUMBER)),
    )

    def derive(values: Values) -> Values:
        return derived.length_of("output", "out_features")(values) | (
            {} if inputs else {"in_features": 1}
        )

    return Kind(L.ConstantFunction, fields, lambda _: FisherOptions(40, 1), derive)


def _gru(weights: Field, *sizes: Field) -> tuple[Field, ...]:
    return (
        *(*UPDATABLE, CELL, *sizes, weights, *AVERAGES),
        *(Field("<SelfRepairTotal>", DOUBLE, "stats.repaired"), FRAMES),
        Field("<SelfRepairThreshold>", NUMBER, "self_repair_threshold", "self-repair-threshold"),
        Field("<SelfRepairScale>", NUMBER, "self_repair_scale", "self-repair-scale"),
        *(ALPHA, STDDEV),
    )


_AFFINE_CONFIG = *CONFIG_DIMS, MATRIX_FILE, STDDEV, *BIAS_START
_CONVOLUTION_MODEL = (
    Field("<Model>", FLAG, ""),
    Field("<ConvolutionModel>", FLAG, ""),
    Field("<NumFiltersIn>", SIZE, "filters_in", "num-filters-in"),
    Field("<NumFiltersOut>", SIZE, "filters_out", "num-filters-out"),
    Field("<HeightIn>", SIZE, "height_in", "height-in"),
    Field("<HeightOut>", SIZE, "height_out", "height-out"),
    Field("<HeightSubsampleOut>", SIZE, "height_subsample", "height-subsample-out"),
    Field("<Offsets>", PAIRS, "offsets", "offsets"),
    Field("<RequiredTimeOffsets>", INTEGERS, "required_time_offsets", "required-time-offsets"),
    Field("</ConvolutionModel>", FLAG, ""),
)

_KINDS = {
    **{
        layer.__name__: _activation(layer)
        for layer in (L.Sigmoid, L.Tanh, L.RectifiedLinear, L.Softmax, L.LogSoftmax)
    },
    "Pnorm": Kind(L.Pnorm, DIMS),
    "ElementwiseProduct": Kind(L.ElementwiseProduct, DIMS),
    "SumBlock": Kind(L.SumBlock, (*DIMS, Field("<Scale>", NUMBER, "scale", "scale"))),
    "SumGroup": Kind(L.SumGroup, (Field("<Sizes>", INTEGERS, "sizes", "sizes"), *CONFIG_DIMS)),
    "Permute": Kind(L.Permute, [Field("<ColumnMap>", COLUMNS, "column_map", "column-map")]),
    "NoOp": Kind(
        L.NoOp,
        (
            DIM,
            *OLD_STATISTICS,
            Field("<BackpropScale>", NUMBER, "backprop_scale", "backprop-scale", 1.0),
        ),
    ),
    "Normalize": Kind(
        L.Normalize,
        (
            *(DIM._replace(tokens="<InputDim> <Dim>"), setting("input-dim", SIZE, "features")),
            OPTIONAL_BLOCK,
            Field("<TargetRms>", NUMBER, "target_rms", "target-rms", 1.0),
            Field("<AddLogStddev>", BOOLEAN, "add_log_stddev", "add-log-stddev", False),
            *OLD_STATISTICS,
        ),
        describe=lambda layer: (
            {"block_features": None} if layer.block_features == layer.in_features else {}
        ),
    ),
    "BatchNorm": Kind(
        L.BatchNorm,
        (
            *(DIM, BLOCK, Field("<Epsilon>", NUMBER, "epsilon", "epsilon")),
            *(Field("<TargetRms>", NUMBER, "target_rms", "target-rms"), TEST_MODE, FRAMES),
            *(
                Field("<StatsMean>", VECTOR, "stats.mean"),
                Field("<StatsVar>", VECTOR, "stats.variance"),
            ),
        ),
    ),
    "ClipGradient": Kind(
        L.ClipGradient,
        (
            *(DIM, Field("<ClippingThreshold>", NUMBER, "threshold", "clipping-threshold")),
            Field("<NormBasedClipping>", BOOLEAN, "by_norm", "norm-based-clipping"),
            Field(
                "<SelfRepairClippedProportionThreshold>",
                NUMBER,
                "repair_threshold",
                "self-repair-clipped-proportion-threshold",
                1.0,
            ),
            Field("<SelfRepairTarget>", NUMBER, "repair_target", "self-repair-target", 0.0),
            Field("<SelfRepairScale>", NUMBER, "repair_scale", "self-repair-scale", 0.0),
            Field("<NumElementsClipped>", COUNT, "stats.clipped"),
            Field("<NumElementsProcessed>", COUNT, "stats.frames"),
            Field("<NumSelfRepaired>", COUNT, "stats.repaired", default=0),
            Field("<NumBackpropped>", COUNT, "stats.steps", default=0),
        ),
    ),
    "BackpropTruncation": Kind(
        L.BackpropTruncation,
        (
            *(DIM, Field("<Scale>", NUMBER, "scale", "scale", 1.0)),
            Field("<ClippingThreshold>", NUMBER, "clipping_threshold", "clipping-threshold"),
            Field("<ZeroingThreshold>", NUMBER, "zeroing_threshold", "zeroing-threshold"),
            Field("<ZeroingInterval>", SIZE, "zeroing_interval", "zeroing-interval"),
            Field("<RecurrenceInterval>", SIZE, "recurrence_interval", "recurrence-interval"),
            *(
                Field(f"<Num{name}>", DOUBLE, f"kept.{name}", default=0)
                for name in (
                    "ElementsClipped",
                    "ElementsZeroed",
                    "ElementsProcessed",
                    "ZeroingBoundaries",
                )
            ),
        ),
    ),
    "Dropout": Kind(
        L.Dropout,
        (
            DIM,
            PROPORTION,
            Field("<DropoutPerFrame>", BOOLEAN, "per_frame", "dropout-per-frame", False),
            TEST_MODE,
        ),
    ),
    "DropoutMask": Kind(
        L.DropoutMask,
        (DIMS[1], PROPORTION, TEST_MODE, CONTINUOUS),
        derive=lambda _: {"in_features": 1},
    ),
    "GeneralDropout": Kind(
        L.GeneralDropout,
        (
            *(DIM, BLOCK, Field("<TimePeriod>", SIZE, "time_period", "time-period"), PROPORTION),
            optional(
                "<SpecAugmentMaxProportion>",
                NUMBER,
                "specaugment_max_proportion",
                "specaugment-max-proportion",
                0.0,
            ),
            optional(
                "<SpecAugmentMaxRegions>",
                SIZE,
                "specaugment_max_regions",
                "specaugment-max-regions",
                1,
            ),
            *(TEST_FLAG, CONTINUOUS),
        ),
        describe=lambda layer: (
            {} if layer.specaugment_max_proportion else {"specaugment_max_regions": 1}
        ),
    ),
    "SpecAugmentTimeMask": Kind(
        L.SpecAugmentTimeMask,
        (
            *(DIM, Field("<ZeroedProportion>", NUMBER, "zeroed_proportion", "zeroed-proportion")),
            *(Field("<TimeMaskMaxFrames>", SIZE, "max_frames", "time-mask-max-frames"), TEST_FLAG),
        ),
    ),
    "Affine": Kind(
        L.Affine,
        (*UPDATABLE, *WEIGHTS, OLD_IS_GRADIENT, ORTHONORMAL, *_AFFINE_CONFIG),
        derive=derived.matrix_sizes,
    ),
    "NaturalGradientAffine": Kind(
        L.NaturalGradientAffine,
        (
            *(*UPDATABLE, *WEIGHTS, RANKS[0]._replace(tokens="<RankIn>")),
            *(RANKS[1]._replace(tokens="<RankOut>"), ORTHONORMAL, PERIOD, HISTORY, ALPHA),
            *(legacy("<MaxChangePerSample>", NUMBER), OLD_IS_GRADIENT),
            *(
                legacy(f"<{name}>", NUMBER)
                for name in ("UpdateCount", "ActiveScalingCount", "MaxChangeScaleStats")
            ),
            *_AFFINE_CONFIG,
        ),
        derived.matrix_gradient,
        derived.matrix_sizes,
    ),
    "Linear": Kind(
        L.Linear,
        (
            *(*UPDATABLE, Field("<Params>", MATRIX, "kernel", "matrix"), ORTHONORMAL),
            *(USE_GRADIENT, *RANKS, ALPHA, HISTORY, PERIOD, *CONFIG_DIMS, STDDEV),
        ),
        derived.matrix_gradient,
        derived.matrix_sizes,
    ),
    "Tdnn": Kind(
        L.Tdnn,
        (
            *(*UPDATABLE, Field("<TimeOffsets>", INTEGERS, "time_offsets", "time-offsets")),
            *(*WEIGHTS, ORTHONORMAL._replace(written="always"), USE_GRADIENT, HISTORY, *ALPHAS),
            *(*RANKS, *CONFIG_DIMS, STDDEV, *BIAS_START, setting("use-bias", BOOLEAN)),
        ),
        derived.matrix_gradient,
        derived.tdnn,
        lambda layer: {} if layer.use_bias else {"bias": np.zeros(0)},
    ),
    "FixedAffine": Kind(
        L.FixedAffine, (*WEIGHTS, MATRIX_FILE, *CONFIG_DIMS), derive=derived.fixed_affine
    ),
    "RepeatedAffine": _repeated(L.RepeatedAffine, "<NumRepeats>", "repeats"),
    "NaturalGradientRepeatedAffine": _repeated(
        L.NaturalGradientRepeatedAffine, "<NumRepeats>", "repeats"
    ),
    "BlockAffine": _repeated(L.BlockAffine, "<NumBlocks>", "blocks"),
    "FixedScale": _fixed_vector(L.FixedScale, "<Scales>", "scales"),
    "FixedBias": _fixed_vector(L.FixedBias, "<Bias>", "bias"),
    "PerElementScale": Kind(
        L.PerElementScale,
        _scales("vector", OLD_IS_GRADIENT),
        derive=derived.length_of("scales", "features"),
    ),
    "NaturalGradientPerElementScale": Kind(
        L.NaturalGradientPerElementScale,
        _scales(
            "scales",
            Field("<IsGradient>", BOOLEAN, "kept.is_gradient"),
            *(RANK, PERIOD, HISTORY, ALPHA, legacy("<MaxChangePerMinibatch>", NUMBER)),
        ),
        lambda _: FisherOptions(8, 10),
        derived.length_of("scales", "features"),
    ),
    "PerElementOffset": Kind(
        L.PerElementOffset,
        (
            *(*UPDATABLE, Field("<Offsets>", VECTOR, "offsets", "vector"), OLD_IS_GRADIENT),
            *(DIM._replace(default=None), USE_GRADIENT._replace(default=True)),
            *(BLOCK._replace(tokens=None), MEAN, STDDEV),
        ),
        lambda _: FisherOptions(20),
        lambda values: (
            {} if "features" in values else derived.length_of("offsets", "features")(values)
        ),
    ),
    "ScaleAndOffset": Kind(
        L.ScaleAndOffset,
        (
            *(*UPDATABLE, DIM, Field("<Scales>", VECTOR, "scales")),
            *(
                Field("<Offsets>", VECTOR, "offsets"),
                USE_GRADIENT,
                RANK,
                BLOCK._replace(tokens=None),
            ),
        ),
        # Kaldi's update period is 4 after a config, but a file does not keep it.
        lambda values: FisherOptions(20, 1 if "scales" in values else 4),
        derived.length_of("scales", "block_features"),
    ),
    "ConstantFunction": _constant(DIMS[:1], "<MaxChange>", "<L2Regularize>"),
    "Constant": _constant((), "<L2Regularize>"),
    "LstmNonlinearity": Kind(
        L.LstmNonlinearity,
        (
            *(*UPDATABLE, Field("<Params>", MATRIX, "peepholes")),
            *(field._replace(codec=MATRIX) for field in AVERAGES),
            Field("<SelfRepairConfig>", VECTOR, "repair"),
            Field("<SelfRepairProb>", VECTOR, "stats.repaired_proportions"),
            *(optional("<UseDropout>", BOOLEAN, "use_dropout", "use-dropout", False), FRAMES),
            *(CELL._replace(tokens=None), STDDEV, setting("self-repair-scale", NUMBER)),
            setting("sigmoid-self-repair-threshold", NUMBER, "sigmoid_threshold"),
            setting("tanh-self-repair-threshold", NUMBER, "tanh_threshold"),
        ),
        lambda _: FisherOptions(20, 2, 1000.0),
        derived.lstm,
        derived.describe_lstm,
    ),
    "GruNonlinearity": Kind(
        L.GruNonlinearity,
        (
            *_gru(
                Field("<w_h>", MATRIX, "kernel"),
                Field("<RecurrentDim>", SIZE, "recurrent_features", "recurrent-dim"),
            ),
            *(*RANKS, PERIOD),
        ),
        lambda _: L.NaturalGradient(rank_in=20, rank_out=80),
        derived.gru_sizes,
    ),
    "OutputGruNonlinearity": Kind(
        L.OutputGruNonlinearity,
        (*_gru(Field("<w_h>", VECTOR, "scales")), RANK, PERIOD, MEAN),
        lambda _: FisherOptions(8, 10),
        derived.length_of("scales", "cell_features"),
    ),
    "TimeHeightConvolution": Kind(
        L.TimeHeightConvolution,
        (
            *(*UPDATABLE, *_CONVOLUTION_MODEL, *WEIGHTS),
            *(
                Field("<MaxMemoryMb>", NUMBER, "kept.max_memory", "max-memory-mb", 200.0),
                USE_GRADIENT,
            ),
            Field(
                "<NumMinibatchesHistory>",
                NUMBER,
                "ng.num_minibatches_history",
                "num-minibatches-history",
            ),
            *(*ALPHAS, *RANKS, STDDEV, BIAS_START[0], setting("init-unit", BOOLEAN)),
            *(setting("time-offsets", INTEGERS), setting("height-offsets", INTEGERS)),
        ),
        derived.convolution_gradient,
        derived.convolution,
    ),
    "RestrictedAttention": Kind(
        L.RestrictedAttention,
        (
            Field("<NumHeads>", SIZE, "heads", "num-heads"),
            Field("<KeyDim>", SIZE, "key_features", "key-dim"),
            Field("<ValueDim>", SIZE, "value_features", "value-dim"),
            Field("<NumLeftInputs>", SIZE, "left", "num-left-inputs"),
            Field("<NumRightInputs>", SIZE, "right", "num-right-inputs"),
            Field("<TimeStride>", SIZE, "time_stride", "time-stride"),
            Field("<NumLeftInputsRequired>", SIZE, "left_required", "num-left-inputs-required"),
            Field("<NumRightInputsRequired>", SIZE, "right_required", "num-right-inputs-required"),
            Field("<OutputContext>", BOOLEAN, "output_context", "output-context"),
            Field("<KeyScale>", NUMBER, "key_scale", "key-scale"),
            Field("<StatsCount>", DOUBLE, "", default=0),
            Field("<EntropyStats>", VECTOR, "", default=np.zeros(0)),
            Field("<PosteriorStats>", MATRIX, "", default=np.zeros((0, 0))),
        ),
        derive=derived.attention,
    ),
    "StatisticsExtraction": Kind(
        L.StatisticsExtraction,
        (
            Field("<InputDim>", SIZE, "features", "input-dim"),
            Field("<InputPeriod>", SIZE, "input_period", "input-period"),
            Field("<OutputPeriod>", SIZE, "output_period", "output-period"),
            Field("<IncludeVarinance>", BOOLEAN, "include_variance", "include-variance"),
        ),
    ),
    "StatisticsPooling": Kind(
        L.StatisticsPooling,
        (
            Field("<InputDim>", SIZE, "features", "input-dim"),
            Field("<InputPeriod>", SIZE, "input_period", "input-period"),
            Field("<LeftContext>", SIZE, "left_context", "left-context"),
            Field("<RightContext>", SIZE, "right_context", "right-context"),
            Field("<NumLogCountFeatures>", SIZE, "log_count_features", "num-log-count-features"),
            Field("<OutputStddevs>", BOOLEAN, "output_stddevs", "output-stddevs"),
            Field("<VarianceFloor>", NUMBER, "variance_floor", "variance-floor"),
        ),
    ),
    "Composite": Kind(L.Composite, COMPOSITE),
}
KINDS = {f"{name}Component": kind for name, kind in _KINDS.items()}
INPUTLESS = "DropoutMaskComponent", "ConstantComponent"
"""Their nodes name themselves as their input."""
