"""The command that stands in for nnet3-compute and nnet-forward, with their flags."""

from collections.abc import Iterator
from contextlib import ExitStack
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand

from nnkit.cli.app import AllowCommands, app, naming, report
from nnkit.errors import InputError

if TYPE_CHECKING:
    import numpy as np

_TRUTH = {"true": True, "t": True, "1": True, "": True, "false": False, "f": False, "0": False}


class _KaldiSpelling(TyperCommand):
    """Also takes `--flag=true`, `--a_b`, and an empty value for an option that is not wanted."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {
            name for each in self.params if getattr(each, "is_flag", False) for name in each.opts
        }
        spelt = []
        for argument in args:
            name, equals, value = argument.partition("=")
            name = name.replace("_", "-").lower()
            if not name.startswith("--"):
                spelt.append(argument)
            elif name in flags and value.lower() in _TRUTH:
                spelt += [name] * _TRUTH[value.lower()]
            elif value or not equals:
                spelt.append(name + equals + value)
        return super().parse_args(ctx, spelt)


class UseGpu(StrEnum):
    YES, NO, OPTIONAL, WAIT = "yes", "no", "optional", "wait"


class Precision(StrEnum):
    FLOAT32, BFLOAT16 = "float32", "bfloat16"


def _option(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, **limits)


@app.command(cls=_KaldiSpelling)
def compute(
    model: Annotated[str, typer.Argument(help="An nnkit, nnet3 or nnet1 model.")],
    rspecifier: Annotated[str, typer.Argument(help="The features, such as scp:feats.scp.")],
    wspecifier: Annotated[str, typer.Argument(help="The outputs, such as ark:out.ark.")],
    output_node: Annotated[str | None, _option("Any node; by default the output.")] = None,
    feature_transform: Annotated[str | None, _option("An nnet1 model to run first.")] = None,
    ivectors: Annotated[str | None, _option("A table of vectors.")] = None,
    utt2spk: Annotated[str | None, _option("A table, if the i-vectors are by speaker.")] = None,
    online_ivectors: Annotated[str | None, _option("A table of matrices.")] = None,
    online_ivector_period: Annotated[int, _option("The frames for each row.", min=0)] = 0,
    frame_subsampling_factor: Annotated[int | None, _option("Give every Nth frame.", min=1)] = None,
    frames_per_chunk: Annotated[int | None, _option("By default, whole utterances.", min=1)] = None,
    extra_left_context: Annotated[int, _option("Frames before each chunk.", min=0)] = 0,
    extra_right_context: Annotated[int, _option("Frames after it.", min=0)] = 0,
    extra_left_context_initial: Annotated[int, _option("For the first, unless -1.", min=-1)] = -1,
    extra_right_context_final: Annotated[int, _option("For the last, unless -1.", min=-1)] = -1,
    use_priors: Annotated[
        bool, _option("Subtract the model's log priors.", "--use-priors")
    ] = False,
    class_frame_counts: Annotated[Path | None, _option("Or those from these counts.")] = None,
    prior_scale: Annotated[float, _option("Multiplies the log priors.")] = 1.0,
    prior_floor: Annotated[float, _option("A rarer pdf is ruled out.")] = 1e-10,
    no_softmax: Annotated[bool, _option("Leave out a final softmax.", "--no-softmax")] = False,
    apply_log: Annotated[bool, _option("Take logs, before the priors.", "--apply-log")] = False,
    apply_exp: Annotated[bool, _option("Exponentiate, after the priors.", "--apply-exp")] = False,
    xvector: Annotated[bool, _option("Give one vector for each utterance.", "--xvector")] = False,
    chunk_size: Annotated[int, _option("Average x-vectors over chunks, unless -1.", min=-1)] = -1,
    min_chunk_size: Annotated[int, _option("Pad a shorter one to this.", min=1, max=10**6)] = 100,
    dtype: Annotated[Precision | None, _option("Of the products; by default the model's.")] = None,
    use_gpu: Annotated[
        UseGpu, _option("Unless no, JAX's default device is used.")
    ] = UseGpu.OPTIONAL,
    acoustic_scale: Annotated[float, _option("Has no effect, as in nnet3-compute.")] = 1.0,
    verbose: Annotated[int, _option("Has no effect.", hidden=True)] = 0,
    print_args: Annotated[bool, _option("Has no effect.", "--print-args", hidden=True)] = False,
    allow_commands: AllowCommands = False,
) -> None:
    """Run a model on a table of features."""
    conflicts = {
        "--ivectors and --online-ivectors": ivectors and online_ivectors,
        "--use-priors and --class-frame-counts": use_priors and class_frame_counts,
        "--no-softmax and --apply-log": no_softmax and apply_log,
        "--xvector and --frames-per-chunk": xvector and frames_per_chunk,
    }
    for names in (names for names, conflict in conflicts.items() if conflict):
        raise InputError(f"{names} cannot be used together.")
    if bool(online_ivectors) != bool(online_ivector_period) or (utt2spk and not ivectors):
        raise InputError(
            "--online-ivectors needs --online-ivector-period, and --utt2spk --ivectors."
        )

    import jax

    from nnkit import inference, tables
    from nnkit.formats import nnet1
    from nnkit.formats.models import read_model

    with ExitStack() as stack:
        if use_gpu == UseGpu.NO:
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        network = read_model(model, {}, allow_commands=allow_commands)
        if feature_transform is not None:
            transform = read_model(feature_transform, {}, allow_commands=allow_commands)
            network = nnet1.with_transform(network, transform)
        if no_softmax:
            network = nnet1.without_softmax(network)

        def lookup(specifier: str | None, kind: tables.Kind) -> Any:
            if specifier is None:
                return None
            return stack.enter_context(
                tables.open_lookup(specifier, kind, allow_commands=allow_commands)
            )

        vectors = lookup(ivectors, "vector") or lookup(online_ivectors, "matrix")
        speakers = lookup(utt2spk, "token")

        def utterances() -> Iterator[inference.Utterance]:
            for key, frames in tables.read_table(rspecifier, allow_commands=allow_commands):
                found = vectors and vectors[speakers[key] if speakers else key]
                yield inference.Utterance(key, frames, found, online_ivector_period or 1)

        with naming(model):
            priors = inference.stored_log_priors(network) if use_priors else None
        if class_frame_counts is not None:
            priors = inference.log_priors_from_counts(class_frame_counts, prior_floor)
        common = {"output": output_node, "dtype": dtype and jax.numpy.dtype(dtype.value)}
        with naming(model):
            if xvector:
                sizes = {"chunk_size": max(chunk_size, 0) or None, "min_chunk_size": min_chunk_size}
                outputs = inference.compute_xvectors(network, utterances(), **common, **sizes)
            else:
                chunking = inference.Chunking(
                    frames_per_chunk=frames_per_chunk,
                    extra_left=extra_left_context,
                    extra_right=extra_right_context,
                    extra_left_initial=_unless_negative(extra_left_context_initial),
                    extra_right_final=_unless_negative(extra_right_context_final),
                )
                options = {"subsampling": frame_subsampling_factor, "chunking": chunking}
                outputs = inference.compute(network, utterances(), **common, **options)

        kind, count = "vector" if xvector else "matrix", 0
        with tables.open_table(wspecifier, kind, allow_commands=allow_commands) as table:
            for key, output in outputs:
                table.write(key, _scores(output, apply_log, priors, prior_scale, apply_exp))
                count += 1
            if not count:
                raise InputError(f"{rspecifier}: has no utterances.")
    report(f"computed {count:,} utterances")


def _unless_negative(frames: int) -> int | None:
    return None if frames < 0 else frames


def _scores(
    output: "np.ndarray",
    apply_log: bool,
    priors: "np.ndarray | None",
    scale: float,
    apply_exp: bool,
) -> "np.ndarray":
    import numpy as np

    if apply_log:
        if (output < 0).any():
            raise InputError("--apply-log needs probabilities, but the output has negative values.")
        output = np.log(output + np.float32(1e-20))
    if priors is not None:
        if len(priors) != output.shape[-1]:
            raise InputError(f"There are {len(priors)} priors, but {output.shape[-1]} outputs.")
        output -= np.float32(scale) * priors
    return np.exp(output) if apply_exp else output
