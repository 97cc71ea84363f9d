"""The command that stands in for nnet3-compute and its kin, and for nnet-forward."""

from contextlib import ExitStack
from typing import Annotated, Any, Literal

import typer

from nnkit._core.errors import InputError
from nnkit.cli.app import AllowCommands, app, naming, report
from nnkit.cli.kaldi_options import KaldiCommand

_BATCH_TUNING = "--minibatch-size", "--edge-minibatch-size", "--partial-minibatch-factor"


def _option(text: str, *names: str, **limits: Any) -> Any:
    return typer.Option(*names, help=text, **limits)


@app.command(cls=KaldiCommand)
def compute(
    model: Annotated[str, typer.Argument(help="An nnkit, nnet3 or nnet1 model.")],
    rspecifier: Annotated[str, typer.Argument(help="The features, such as scp:feats.scp.")],
    wspecifier: Annotated[str, typer.Argument(help="The outputs, such as ark:out.ark.")],
    config: Annotated[str, _option("A file of options, one a line.")] = "",
    output_node: Annotated[str, _option("Any node; by default the output.")] = "",
    feature_transform: Annotated[str, _option("An nnet1 model to run first.")] = "",
    cmvn: Annotated[
        str,
        _option(
            "For a model trained with CMVN: a data directory, a table of statistics, or 'applied'. "
            "By default, the directory of feats.scp."
        ),
    ] = "",
    ivectors: Annotated[str, _option("A table of vectors.")] = "",
    utt2spk: Annotated[str, _option("If --ivectors or --cmvn is by speaker.")] = "",
    online_ivectors: Annotated[str, _option("A table of matrices.")] = "",
    online_ivector_period: Annotated[int, _option("The frames for each row.")] = 0,
    frame_subsampling_factor: Annotated[int | None, _option("Give every Nth frame.", min=1)] = None,
    frames_per_chunk: Annotated[
        int | None, _option("50 if another option needs chunks; else whole utterances.", min=1)
    ] = None,
    extra_left_context: Annotated[int | None, _option("Frames before each chunk.", min=0)] = None,
    extra_right_context: Annotated[int | None, _option("Frames after it.", min=0)] = None,
    extra_left_context_initial: Annotated[int | None, _option("For the first, unless -1.")] = None,
    extra_right_context_final: Annotated[int | None, _option("For the last, unless -1.")] = None,
    batch: Annotated[bool, _option("Cut chunks as nnet3-compute-batch does.", "--batch")] = False,
    ensure_exact_final_context: Annotated[
        bool | None, _option("Do not pad a short utterance to a chunk. Implies --batch.")
    ] = None,
    batch_tuning: Annotated[float | None, _option("", *_BATCH_TUNING, hidden=True)] = None,
    no_softmax: Annotated[bool, _option("Leave out a final softmax.", "--no-softmax")] = False,
    apply_log: Annotated[bool, _option("Take logs, before the priors.", "--apply-log")] = False,
    use_priors: Annotated[
        bool, _option("Subtract the model's log priors.", "--use-priors")
    ] = False,
    class_frame_counts: Annotated[str, _option("Or those from these counts.")] = "",
    prior_scale: Annotated[float, _option("Multiplies the log priors.")] = 1.0,
    prior_floor: Annotated[float, _option("A rarer pdf is ruled out.")] = 1e-10,
    acoustic_scale: Annotated[float, _option("Multiplies the scores, after the priors.")] = 1.0,
    apply_exp: Annotated[bool, _option("Exponentiate, last of all.", "--apply-exp")] = False,
    xvector: Annotated[
        bool, _option("Give one vector for each utterance. The next three imply it.", "--xvector")
    ] = False,
    chunk_size: Annotated[int | None, _option("Average over chunks, unless -1.", min=-1)] = None,
    min_chunk_size: Annotated[int | None, _option("The least frames; by default 100.")] = None,
    pad_input: Annotated[
        bool | None, _option("Pad a shorter chunk, as by default, or leave it out.")
    ] = None,
    dtype: Annotated[
        Literal["float32", "bfloat16"] | None, _option("Of the products; by default the model's.")
    ] = None,
    use_gpu: Annotated[
        Literal["yes", "no", "optional", "wait"],
        _option("Unless no, JAX's default device is used."),
    ] = "optional",
    allow_commands: AllowCommands = False,
) -> None:
    """Run a model on a table of features.

    It takes the options of nnet3-compute, nnet3-compute-batch, nnet3-xvector-compute and
    nnet-forward, as Kaldi spells them.
    """
    xvector = xvector or _any_given(chunk_size, min_chunk_size, pad_input)
    batch = batch or _any_given(ensure_exact_final_context)
    extras = extra_left_context, extra_right_context
    edges = extra_left_context_initial, extra_right_context_final
    chunked = batch or online_ivectors or _any_given(frames_per_chunk, *extras, *edges)
    conflicts = {
        "--ivectors and --online-ivectors": ivectors and online_ivectors,
        "--use-priors and --class-frame-counts": use_priors and class_frame_counts,
        "--no-softmax and --apply-log": no_softmax and apply_log,
    }
    for names in (names for names, conflict in conflicts.items() if conflict):
        raise InputError(f"{names} cannot be used together.")
    if online_ivectors and online_ivector_period < 1:
        raise InputError("--online-ivectors needs --online-ivector-period, of 1 or more.")

    import jax

    from nnkit import inference, tables
    from nnkit.inference.chunks import KALDI_FRAMES_PER_CHUNK

    with ExitStack() as stack:
        if use_gpu == "no":
            stack.enter_context(jax.default_device(jax.devices("cpu")[0]))
        network = inference.load_model(
            model,
            feature_transform=feature_transform,
            no_softmax=no_softmax,
            output=output_node or None,
            allow_commands=allow_commands,
        )
        opened = inference.open_utterances(
            rspecifier,
            ivectors=ivectors or online_ivectors,
            ivector_period=online_ivector_period if online_ivectors else None,
            utt2spk=utt2spk,
            allow_commands=allow_commands,
        )
        utterances, priors = stack.enter_context(opened), None
        if class_frame_counts:
            priors = inference.log_priors_from_counts(
                class_frame_counts, prior_floor, allow_commands=allow_commands
            )
        with naming(model):
            options: dict[str, Any] = {
                "output": output_node or None,
                "dtype": dtype and jax.numpy.dtype(dtype),
                "cmvn": cmvn or None,
                "scores": inference.Scores(
                    apply_log=apply_log,
                    log_priors=inference.stored_log_priors(network) if use_priors else priors,
                    prior_scale=prior_scale,
                    # nnet3-xvector-compute takes it, and the options of chunks, but uses none.
                    acoustic_scale=1.0 if xvector else acoustic_scale,
                    apply_exp=apply_exp,
                ),
            }
            if xvector:
                options["chunk_size"] = max(chunk_size or 0, 0) or None
                options["pad_input"] = pad_input is not False
                if min_chunk_size is not None:
                    options["min_chunk_size"] = max(min_chunk_size, 0)
                outputs = inference.compute_xvectors(network, utterances, **options)
            else:
                options["subsampling"] = frame_subsampling_factor
                if chunked:
                    options["chunking"] = inference.Chunking(
                        frames_per_chunk=frames_per_chunk or KALDI_FRAMES_PER_CHUNK,
                        extra_left=extra_left_context or 0,
                        extra_right=extra_right_context or 0,
                        extra_left_initial=_unless_negative(extra_left_context_initial),
                        extra_right_final=_unless_negative(extra_right_context_final),
                        batch=batch or _any_given(batch_tuning),
                        exact_final_context=bool(ensure_exact_final_context),
                    )
                outputs = inference.compute_blocks(network, utterances, **options)

        kind, count = "vector" if xvector else "matrix", 0
        with tables.open_table(wspecifier, kind, allow_commands=allow_commands) as table:
            for key, output in outputs:
                table.write(key, output)
                count += 1
            if not count:
                enough = " of --min-chunk-size frames or more" if pad_input is False else ""
                raise InputError(f"{rspecifier}: has no utterances{enough}.")
    report(f"computed {count:,} utterances")


def _any_given(*values: object) -> bool:
    return any(value is not None for value in values)


def _unless_negative(frames: int | None) -> int | None:
    return None if frames is None or frames < 0 else frames
