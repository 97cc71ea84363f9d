"""Full-size models of three architectures that Kaldi's recipes use, with random weights."""

import functools
from pathlib import Path

import nnkit
from benchmarks.processes import new_folder

FEATURES, PDFS = 40, 2000
NAMES = "BLSTM", "TDNN-LSTM", "TDNN-F"


@functools.cache
def model_file(name: str, seed: int) -> Path:
    folder, formats = new_folder(), nnkit.formats
    definition = {"BLSTM": _blstm, "TDNN-LSTM": _tdnn_lstm, "TDNN-F": _tdnnf}[name]()
    (folder / "definition").write_text(definition)
    formats.save_kaldi(formats.read_definition(folder / "definition", seed), folder / "model")
    return folder / "model"


class _Config:
    """An nnet3 config in which each node reads the one before, unless it says otherwise."""

    def __init__(self) -> None:
        self.lines, self.last, self.width = (
            [f"input-node name=input dim={FEATURES}"],
            "input",
            FEATURES,
        )

    def add(self, kind: str, settings: str, source: str = "", name: str = "") -> str:
        name = name or f"n{len(self.lines)}"
        self.lines += [
            f"component name={name} type={kind}Component {settings}",
            f"component-node name={name} component={name} input={source or self.last}",
        ]
        self.last = name
        return name

    def matrix(self, kind: str, width: int, settings: str = "", offsets: tuple = (0,)) -> None:
        parts = ", ".join(f"Offset({self.last}, {offset})" for offset in offsets)
        sizes = f"input-dim={self.width * len(offsets)} output-dim={width} max-change=0.75"
        self.add(kind, f"{sizes} {settings}", f"Append({parts})" if len(offsets) > 1 else "")
        self.width = width

    def activate(self, normalisation: str) -> str:
        self.add("RectifiedLinear", f"dim={self.width} self-repair-scale=1e-5")
        return self.add(normalisation, f"dim={self.width}")

    def part(self, name: str, source: str, start: int, size: int) -> None:
        self.lines.append(
            f"dim-range-node name={name} input-node={source} dim-offset={start} dim={size}"
        )

    def finished(self) -> str:
        self.matrix("NaturalGradientAffine", PDFS, "bias-stddev=0")
        self.add("LogSoftmax", f"dim={PDFS}")
        return "\n".join([*self.lines, f"output-node name=output input={self.last}", ""])


def _tdnnf(width: int = 1536, bottleneck: int = 160) -> str:
    config, orthonormal = _Config(), "orthonormal-constraint=-1"
    config.matrix("NaturalGradientAffine", width, offsets=(-1, 0, 1))
    config.activate("BatchNorm")
    for stride in [1, 1, 1, 0, *[3] * 12]:
        bypass = config.last
        before, after = (f"{-stride},0", f"0,{stride}") if stride else "00"
        config.matrix("Tdnn", bottleneck, f"time-offsets={before} use-bias=false {orthonormal}")
        config.matrix("Tdnn", width, f"time-offsets={after}")
        total = f"Sum(Scale(0.66, {bypass}), {config.activate('BatchNorm')})"
        config.add("NoOp", f"dim={width}", total)
    config.matrix("Linear", 256, orthonormal)
    config.matrix("NaturalGradientAffine", width)
    config.activate("BatchNorm")
    config.matrix("Linear", 256, orthonormal)
    config.add("BatchNorm", "dim=256")
    return config.finished()


def _tdnn_lstm(cell: int = 1024, projection: int = 256) -> str:
    config = _Config()

    def tdnn(*offsets: int) -> None:
        config.matrix("NaturalGradientAffine", cell, offsets=offsets)
        config.activate("Normalize")

    tdnn(-2, -1, 0, 1, 2)
    tdnn(-1, 0, 1)
    for n in range(3):
        tdnn(-3, 0, 3)
        sizes = f"input-dim={cell + projection} output-dim={4 * cell} max-change=1.5"
        past = "Append({}, IfDefined(Offset({}, -3)))".format
        gates = config.add("NaturalGradientAffine", sizes, past(config.last, f"r_kept{n}"))
        both = config.add("LstmNonlinearity", f"cell-dim={cell}", past(gates, f"c_kept{n}"))
        config.part(f"c{n}", both, 0, cell)
        config.part(f"m{n}", both, cell, cell)
        sizes = f"input-dim={cell} output-dim={2 * projection} max-change=1.5"
        output = config.add("NaturalGradientAffine", sizes, f"m{n}")
        config.part(f"r{n}", output, 0, projection)
        limits = "clipping-threshold=30 zeroing-threshold=15 zeroing-interval=20 scale=0.85"
        settings = f"dim={cell + projection} recurrence-interval=3 {limits}"
        kept = config.add("BackpropTruncation", settings, f"Append(c{n}, r{n})")
        config.part(f"c_kept{n}", kept, 0, cell)
        config.part(f"r_kept{n}", kept, cell, projection)
        config.last, config.width = output, 2 * projection
    return config.finished()


def _blstm(width: int = 512) -> str:
    recurrent = f"<OutputDim> {width} <CellDim> {width} <ParamRange> 0.05"
    lines = [f"<BlstmProjected> <InputDim> {each} {recurrent}" for each in (FEATURES, width)]
    lines.append(f"<AffineTransform> <InputDim> {width} <OutputDim> {PDFS} <ParamStddev> 0.05")
    lines.append(f"<Softmax> <InputDim> {PDFS} <OutputDim> {PDFS}")
    return "\n".join(["<NnetProto>", *lines, "</NnetProto>", ""])
