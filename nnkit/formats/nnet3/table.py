"""Each type of component: its fields in the order of a file, and the layer that it becomes."""

import numpy as np

from nnkit import layers as L
from nnkit.formats.nnet3 import conversions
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
    ComponentType,
    Field,
    config_only,
    legacy,
    optional,
    setting,
)

DIM = setting("<Dim>", SIZE, "features")
DIMS = setting("<InputDim>", SIZE, "in_features"), setting("<OutputDim>", SIZE, "out_features")
CONFIG_DIMS = tuple(field._replace(tokens=None) for field in DIMS)
BLOCK = setting("<BlockDim>", SIZE, "block_features")
CONFIG_BLOCK = BLOCK._replace(tokens=None)
OPTIONAL_BLOCK = optional("<BlockDim>", SIZE, "block_features", default=None)
STDDEV, MEAN = config_only("param-stddev", NUMBER), config_only("param-mean", NUMBER)
BIAS_START = config_only("bias-stddev", NUMBER), config_only("bias-mean", NUMBER)
WEIGHTS = Field("<LinearParams>", MATRIX, "kernel"), Field("<BiasParams>", VECTOR, "bias")
MATRIX_FILE = config_only("matrix", MATRIX)
PROPORTION = setting("<DropoutProportion>", NUMBER, "proportion")
TEST_MODE = setting("<TestMode>", BOOLEAN, default=False)
TEST_FLAG = optional("<TestMode>", FLAG, default=False)
CONTINUOUS = optional("<Continuous>", FLAG, default=False)
OLD_IS_GRADIENT = legacy("<IsGradient>", BOOLEAN, "metadata.is_gradient")
ORTHONORMAL = optional(
    "<OrthonormalConstraint>", NUMBER, "update.orthonormal_constraint", default=0
)
USE_GRADIENT = setting("<UseNaturalGradient>", BOOLEAN, "ng.on")
RANK = setting("<Rank>", SIZE, "ng.rank")
RANKS = (
    Field("<RankInOut>", SIZE, "ng.rank_in", "rank-in"),
    Field("", SIZE, "ng.rank_out", "rank-out"),
)
PERIOD = setting("<UpdatePeriod>", SIZE, "ng.update_period")
HISTORY = setting("<NumSamplesHistory>", NUMBER, "ng.num_samples_history")
ALPHA = setting("<Alpha>", NUMBER, "ng.alpha")
ALPHAS = (
    legacy("<Alpha>", NUMBER, "ng.alpha"),
    Field("<AlphaInOut>", NUMBER, "ng.alpha", "alpha-in", None),
    Field("", NUMBER, "ng.alpha_out", "alpha-out", None),
)
CELL = setting("<CellDim>", SIZE, "cell_features")
AVERAGES = Field("<ValueAvg>", VECTOR, "stats.values"), Field("<DerivAvg>", VECTOR, "stats.slopes")
FRAMES = Field("<Count>", DOUBLE, "stats.frames")
OLD_STATISTICS = (
    *(legacy(token, VECTOR) for token in ("<ValueAvg>", "<DerivAvg>")),
    legacy("<Count>", NUMBER),
    legacy("<OderivRms>", VECTOR),
    legacy("<OderivCount>", NUMBER),
    legacy("<NumDimsSelfRepaired>", NUMBER),
    legacy("<NumDimsProcessed>", NUMBER),
)


def _updatable(*unreadable: str) -> tuple[Field, ...]:
    """Kaldi writes some fields for some types that it then cannot read."""
    fields = (
        optional("<LearningRateFactor>", NUMBER, "update.learning_rate_factor", default=1),
        Field("<IsGradient>", BOOLEAN, "metadata.is_gradient", None, False, "unless default"),
        optional("<MaxChange>", NUMBER, "update.max_change", default=0),
        optional("<L2Regularize>", NUMBER, "update.l2", default=0),
        setting("<LearningRate>", NUMBER, "metadata.learning_rate", default=None),
    )
    return tuple(f._replace(written="never") if f.tokens in unreadable else f for f in fields)


UPDATABLE = _updatable()


def _activation(layer: type) -> ComponentType:
    # Kaldi reads these for every activation, and ignores them for some.
    ignored = [] if layer is L.RectifiedLinear else ["block_features"]
    if "softmax" in layer.kind:
        ignored += ["self_repair_scale", "lower_threshold", "upper_threshold"]
    fields = (
        *(DIM, OPTIONAL_BLOCK, *AVERAGES, FRAMES),
        Field("<OderivRms>", VECTOR, "stats.derivative_rms", default=None),
        Field("<OderivCount>", DOUBLE, "stats.derivative_frames", default=None),
        Field("<NumDimsSelfRepaired>", DOUBLE, "stats.repaired", default=None),
        Field("<NumDimsProcessed>", DOUBLE, "stats.considered", default=None),
        optional("<SelfRepairLowerThreshold>", NUMBER, "lower_threshold", default=None),
        optional("<SelfRepairUpperThreshold>", NUMBER, "upper_threshold", default=None),
        optional("<SelfRepairScale>", NUMBER, default=0.0),
    )
    return ComponentType(layer, fields, lambda _: dict.fromkeys(ignored))


def _fixed_vector(layer: type, token: str, name: str) -> ComponentType:
    fields = (
        Field(token, VECTOR, name, name),
        config_only("dim", SIZE, "features"),
        config_only("scale", NUMBER),
    )
    return ComponentType(layer, fields, conversions.fixed_vector(name))


def _scales(file_key: str, *more: Field) -> tuple[Field, ...]:
    scales = Field("<Params>", VECTOR, "scales", file_key)
    return *UPDATABLE, scales, *more, DIM._replace(tokens=None), MEAN, STDDEV


def _repeated(layer: type, token: str, name: str) -> ComponentType:
    count = Field(token, SIZE, name, f"num-{name}")
    fields = *UPDATABLE, count, *WEIGHTS, OLD_IS_GRADIENT, *CONFIG_DIMS, STDDEV, *BIAS_START
    return ComponentType(layer, fields, conversions.matrix_sizes)


def _constant(inputs: tuple[Field, ...], *unreadable: str) -> ComponentType:
    fields = (
        *(*_updatable(*unreadable), *inputs, Field("<Output>", VECTOR, "output")),
        *(setting("<IsUpdatable>", BOOLEAN, "updatable"), USE_GRADIENT),
        *(CONFIG_DIMS[1], config_only("output-mean", NUMBER), config_only("output-stddev", NUMBER)),
    )
    sizes, no_input = conversions.length_of("output", "out_features"), {"in_features": 1}
    convert = sizes if inputs else lambda values: sizes(values) | no_input
    return ComponentType(L.ConstantFunction, fields, convert)


def _gru(weights: Field, *sizes: Field) -> tuple[Field, ...]:
    return (
        *(*UPDATABLE, CELL, *sizes, weights, *AVERAGES),
        *(Field("<SelfRepairTotal>", DOUBLE, "stats.repaired"), FRAMES),
        setting("<SelfRepairThreshold>", NUMBER),
        setting("<SelfRepairScale>", NUMBER),
        *(ALPHA, STDDEV),
    )


_AFFINE_CONFIG = *CONFIG_DIMS, MATRIX_FILE, STDDEV, *BIAS_START
_CONVOLUTION_MODEL = (
    Field("<Model>", FLAG, ""),
    Field("<ConvolutionModel>", FLAG, ""),
    setting("<NumFiltersIn>", SIZE, "filters_in"),
    setting("<NumFiltersOut>", SIZE, "filters_out"),
    setting("<HeightIn>", SIZE),
    setting("<HeightOut>", SIZE),
    setting("<HeightSubsampleOut>", SIZE, "height_subsample"),
    setting("<Offsets>", PAIRS),
    setting("<RequiredTimeOffsets>", INTEGERS),
    Field("</ConvolutionModel>", FLAG, ""),
)

_TYPES = {
    **{
        layer.__name__: _activation(layer)
        for layer in (L.Sigmoid, L.Tanh, L.RectifiedLinear, L.Softmax, L.LogSoftmax)
    },
    "Pnorm": ComponentType(L.Pnorm, DIMS),
    "ElementwiseProduct": ComponentType(L.ElementwiseProduct, DIMS),
    "SumBlock": ComponentType(L.SumBlock, (*DIMS, setting("<Scale>", NUMBER))),
    "SumGroup": ComponentType(L.SumGroup, (setting("<Sizes>", INTEGERS), *CONFIG_DIMS)),
    "Permute": ComponentType(L.Permute, [setting("<ColumnMap>", COLUMNS)]),
    "NoOp": ComponentType(
        L.NoOp, (DIM, *OLD_STATISTICS, setting("<BackpropScale>", NUMBER, default=1.0))
    ),
    "Normalize": ComponentType(
        L.Normalize,
        (
            *(DIM._replace(tokens="<InputDim> <Dim>"), config_only("input-dim", SIZE, "features")),
            OPTIONAL_BLOCK,
            setting("<TargetRms>", NUMBER, default=1.0),
            setting("<AddLogStddev>", BOOLEAN, default=False),
            *OLD_STATISTICS,
        ),
        before_writing=conversions.write_normalize,
    ),
    "BatchNorm": ComponentType(
        L.BatchNorm,
        (
            *(DIM, BLOCK, setting("<Epsilon>", NUMBER)),
            *(setting("<TargetRms>", NUMBER), TEST_MODE, FRAMES),
            Field("<StatsMean>", VECTOR, "stats.mean"),
            Field("<StatsVar>", VECTOR, "stats.variance"),
        ),
    ),
    "ClipGradient": ComponentType(
        L.ClipGradient,
        (
            *(DIM, setting("<ClippingThreshold>", NUMBER, "threshold")),
            setting("<NormBasedClipping>", BOOLEAN, "by_norm"),
            setting(
                "<SelfRepairClippedProportionThreshold>", NUMBER, "repair_threshold", default=1.0
            ),
            setting("<SelfRepairTarget>", NUMBER, "repair_target", default=0.0),
            setting("<SelfRepairScale>", NUMBER, "repair_scale", default=0.0),
            Field("<NumElementsClipped>", COUNT, "stats.clipped"),
            Field("<NumElementsProcessed>", COUNT, "stats.frames"),
            Field("<NumSelfRepaired>", COUNT, "stats.repaired", default=0),
            Field("<NumBackpropped>", COUNT, "stats.steps", default=0),
        ),
    ),
    "BackpropTruncation": ComponentType(
        L.BackpropTruncation,
        (
            *(DIM, setting("<Scale>", NUMBER, default=1.0)),
            setting("<ClippingThreshold>", NUMBER),
            setting("<ZeroingThreshold>", NUMBER),
            setting("<ZeroingInterval>", SIZE),
            setting("<RecurrenceInterval>", SIZE),
            Field("<NumElementsClipped>", DOUBLE, "metadata.ElementsClipped", default=0),
            Field("<NumElementsZeroed>", DOUBLE, "metadata.ElementsZeroed", default=0),
            Field("<NumElementsProcessed>", DOUBLE, "metadata.ElementsProcessed", default=0),
            Field("<NumZeroingBoundaries>", DOUBLE, "metadata.ZeroingBoundaries", default=0),
        ),
    ),
    "Dropout": ComponentType(
        L.Dropout,
        (
            DIM,
            PROPORTION,
            setting("<DropoutPerFrame>", BOOLEAN, "per_frame", default=False),
            TEST_MODE,
        ),
    ),
    "DropoutMask": ComponentType(
        L.DropoutMask, (DIMS[1], PROPORTION, TEST_MODE, CONTINUOUS), lambda _: {"in_features": 1}
    ),
    "GeneralDropout": ComponentType(
        L.GeneralDropout,
        (
            *(DIM, BLOCK, setting("<TimePeriod>", SIZE), PROPORTION),
            optional(
                "<SpecAugmentMaxProportion>", NUMBER, default=0.0, key="specaugment-max-proportion"
            ),
            optional("<SpecAugmentMaxRegions>", SIZE, default=1, key="specaugment-max-regions"),
            *(TEST_FLAG, CONTINUOUS),
        ),
        before_writing=conversions.write_general_dropout,
    ),
    "SpecAugmentTimeMask": ComponentType(
        L.SpecAugmentTimeMask,
        (
            *(DIM, setting("<ZeroedProportion>", NUMBER)),
            *(setting("<TimeMaskMaxFrames>", SIZE, "max_frames"), TEST_FLAG),
        ),
    ),
    "Affine": ComponentType(
        L.Affine,
        (*UPDATABLE, *WEIGHTS, OLD_IS_GRADIENT, ORTHONORMAL, *_AFFINE_CONFIG),
        conversions.matrix_sizes,
    ),
    "NaturalGradientAffine": ComponentType(
        L.NaturalGradientAffine,
        (
            *(*UPDATABLE, *WEIGHTS, RANKS[0]._replace(tokens="<RankIn>")),
            *(RANKS[1]._replace(tokens="<RankOut>"), ORTHONORMAL, PERIOD, HISTORY, ALPHA),
            *(legacy("<MaxChangePerSample>", NUMBER), OLD_IS_GRADIENT),
            legacy("<UpdateCount>", NUMBER),
            legacy("<ActiveScalingCount>", NUMBER),
            legacy("<MaxChangeScaleStats>", NUMBER),
            *_AFFINE_CONFIG,
        ),
        conversions.matrix_sizes,
    ),
    "Linear": ComponentType(
        L.Linear,
        (
            *(*UPDATABLE, Field("<Params>", MATRIX, "kernel", "matrix"), ORTHONORMAL),
            *(USE_GRADIENT, *RANKS, ALPHA, HISTORY, PERIOD, *CONFIG_DIMS, STDDEV),
        ),
        conversions.matrix_sizes,
    ),
    "Tdnn": ComponentType(
        L.Tdnn,
        (
            *(*UPDATABLE, setting("<TimeOffsets>", INTEGERS)),
            *(*WEIGHTS, ORTHONORMAL._replace(written="always"), USE_GRADIENT, HISTORY, *ALPHAS),
            *(*RANKS, *CONFIG_DIMS, STDDEV, *BIAS_START, config_only("use-bias", BOOLEAN)),
        ),
        conversions.tdnn,
        conversions.write_tdnn,
    ),
    "FixedAffine": ComponentType(
        L.FixedAffine, (*WEIGHTS, MATRIX_FILE, *CONFIG_DIMS), conversions.fixed_affine
    ),
    "RepeatedAffine": _repeated(L.RepeatedAffine, "<NumRepeats>", "repeats"),
    "NaturalGradientRepeatedAffine": _repeated(
        L.NaturalGradientRepeatedAffine, "<NumRepeats>", "repeats"
    ),
    "BlockAffine": _repeated(L.BlockAffine, "<NumBlocks>", "blocks"),
    "FixedScale": _fixed_vector(L.FixedScale, "<Scales>", "scales"),
    "FixedBias": _fixed_vector(L.FixedBias, "<Bias>", "bias"),
    "PerElementScale": ComponentType(
        L.PerElementScale,
        _scales("vector", OLD_IS_GRADIENT),
        conversions.length_of("scales", "features"),
    ),
    "NaturalGradientPerElementScale": ComponentType(
        L.NaturalGradientPerElementScale,
        _scales(
            "scales",
            Field("<IsGradient>", BOOLEAN, "metadata.is_gradient"),
            *(RANK, PERIOD, HISTORY, ALPHA, legacy("<MaxChangePerMinibatch>", NUMBER)),
        ),
        conversions.length_of("scales", "features"),
    ),
    "PerElementOffset": ComponentType(
        L.PerElementOffset,
        (
            *(*UPDATABLE, Field("<Offsets>", VECTOR, "offsets", "vector"), OLD_IS_GRADIENT),
            *(DIM._replace(default=None), USE_GRADIENT._replace(default=True)),
            *(CONFIG_BLOCK, MEAN, STDDEV),
        ),
        conversions.per_element_offset,
    ),
    "ScaleAndOffset": ComponentType(
        L.ScaleAndOffset,
        (
            *(*UPDATABLE, DIM, Field("<Scales>", VECTOR, "scales")),
            *(Field("<Offsets>", VECTOR, "offsets"), USE_GRADIENT, RANK, CONFIG_BLOCK),
        ),
        conversions.scale_and_offset,
    ),
    "ConstantFunction": _constant(DIMS[:1], "<MaxChange>", "<L2Regularize>"),
    "Constant": _constant((), "<L2Regularize>"),
    "LstmNonlinearity": ComponentType(
        L.LstmNonlinearity,
        (
            *(*UPDATABLE, Field("<Params>", MATRIX, "peepholes")),
            *(field._replace(codec=MATRIX) for field in AVERAGES),
            Field("<SelfRepairConfig>", VECTOR, "repair"),
            Field("<SelfRepairProb>", VECTOR, "stats.repaired_proportions"),
            *(optional("<UseDropout>", BOOLEAN, default=False), FRAMES),
            *(CELL._replace(tokens=None), STDDEV, config_only("self-repair-scale", NUMBER)),
            config_only("sigmoid-self-repair-threshold", NUMBER, "sigmoid_threshold"),
            config_only("tanh-self-repair-threshold", NUMBER, "tanh_threshold"),
        ),
        conversions.lstm,
        conversions.write_lstm,
    ),
    "GruNonlinearity": ComponentType(
        L.GruNonlinearity,
        (
            *_gru(
                Field("<w_h>", MATRIX, "kernel"),
                setting("<RecurrentDim>", SIZE, "recurrent_features"),
            ),
            *(*RANKS, PERIOD),
        ),
        conversions.gru_sizes,
    ),
    "OutputGruNonlinearity": ComponentType(
        L.OutputGruNonlinearity,
        (*_gru(Field("<w_h>", VECTOR, "scales")), RANK, PERIOD, MEAN),
        conversions.length_of("scales", "cell_features"),
    ),
    "TimeHeightConvolution": ComponentType(
        L.TimeHeightConvolution,
        (
            *(*UPDATABLE, *_CONVOLUTION_MODEL, *WEIGHTS),
            setting("<MaxMemoryMb>", NUMBER, "metadata.max_memory", default=200.0),
            USE_GRADIENT,
            setting("<NumMinibatchesHistory>", NUMBER, "ng.num_minibatches_history"),
            *(*ALPHAS, *RANKS, STDDEV, BIAS_START[0], config_only("init-unit", BOOLEAN)),
            *(config_only("time-offsets", INTEGERS), config_only("height-offsets", INTEGERS)),
        ),
        conversions.convolution,
    ),
    "RestrictedAttention": ComponentType(
        L.RestrictedAttention,
        (
            setting("<NumHeads>", SIZE, "heads"),
            setting("<KeyDim>", SIZE, "key_features"),
            setting("<ValueDim>", SIZE, "value_features"),
            setting("<NumLeftInputs>", SIZE, "left"),
            setting("<NumRightInputs>", SIZE, "right"),
            setting("<TimeStride>", SIZE),
            setting("<NumLeftInputsRequired>", SIZE, "left_required"),
            setting("<NumRightInputsRequired>", SIZE, "right_required"),
            setting("<OutputContext>", BOOLEAN),
            setting("<KeyScale>", NUMBER),
            Field("<StatsCount>", DOUBLE, "", default=0),
            Field("<EntropyStats>", VECTOR, "", default=np.zeros(0)),
            Field("<PosteriorStats>", MATRIX, "", default=np.zeros((0, 0))),
        ),
        conversions.attention,
    ),
    "StatisticsExtraction": ComponentType(
        L.StatisticsExtraction,
        (
            setting("<InputDim>", SIZE, "features"),
            setting("<InputPeriod>", SIZE),
            setting("<OutputPeriod>", SIZE),
            Field("<IncludeVarinance>", BOOLEAN, "include_variance", "include-variance"),
        ),
    ),
    "StatisticsPooling": ComponentType(
        L.StatisticsPooling,
        (
            setting("<InputDim>", SIZE, "features"),
            setting("<InputPeriod>", SIZE),
            setting("<LeftContext>", SIZE),
            setting("<RightContext>", SIZE),
            setting("<NumLogCountFeatures>", SIZE, "log_count_features"),
            setting("<OutputStddevs>", BOOLEAN),
            setting("<VarianceFloor>", NUMBER),
        ),
    ),
    "Composite": ComponentType(
        L.Composite,
        (
            *_updatable("<MaxChange>", "<L2Regularize>"),
            setting("<MaxRowsProcess>", SIZE, "max_rows"),
            setting("<NumComponents>", SIZE, "components"),
        ),
        conversions.composite,
        conversions.write_composite,
    ),
}
TYPES = {f"{name}Component": each for name, each in _TYPES.items()}
INPUTLESS = "DropoutMaskComponent", "ConstantComponent"
"""Their nodes name themselves as their input."""
