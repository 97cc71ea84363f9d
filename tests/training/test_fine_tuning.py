"""A fine-tuned model means to its decoder what it meant before."""

import gzip

import numpy as np
import pytest
from flax import nnx
from scipy.special import log_softmax

import nnkit
from nnkit import InputError, formats, layers, tables, training
from nnkit.formats import nnet3
from nnkit.formats.nnet3.transition_ids import TransitionIds
from nnkit.optim import UpdateOptions
from nnkit.training import hybrid
from tests.conftest import ROOT
from tests.helpers import assert_close, noise, run
from tests.kaldi.helpers import archive, write_archive
from tests.training.helpers import (
    FEATURES,
    LABELS,
    change,
    configure,
    fit,
    rows,
    weights,
    write_data,
)

pytestmark = pytest.mark.usefixtures("folder")
PRIORS = [0.1, 0.2, 0.3, 0.1, 0.25, 0.05]
X = np.concatenate([*FEATURES.values()])


def network_of(softmax, priors=None, layer=layers.Affine):
    """Its last two pdfs are not in the labels. A second output has a layer of its own."""
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    options = {"out_features": 6, "natural_gradient": False}
    h = g.layer(layer, g.input("input", 3), name="logits", **options)
    g.layer(layers.LogSoftmax if softmax else layers.NoOp, h, name="output", tags="output")
    g.layer(
        layers.Affine, "input", update=UpdateOptions(l2=1), name="xent", tags="output", **options
    )
    kaldi = {"format": "nnet3"} | ({} if priors is None else {"priors": priors})
    return g.build(metadata={"kaldi": kaldi})


def likelihoods(network):
    """As a decoder takes them, to which a constant for each frame is nothing."""
    priors = network.metadata["kaldi"].get("priors") or np.ones(6)
    return log_softmax(network(X[None]).outputs["output"][0] - np.log(priors)[None], axis=1)


@pytest.mark.parametrize(
    "network",
    [
        lambda: network_of(False, []),
        lambda: network_of(False),
        lambda: network_of(True, PRIORS),
        lambda: network_of(True, PRIORS, layers.Linear),
    ],
    ids=["chain", "raw chain", "hybrid", "hybrid with no bias"],
)
def test_a_step_follows_bayes_rule_from_the_models_own_likelihoods(tmp_path, network):
    network, rate = network(), 0.002
    _, trained, _ = fit(tmp_path, network, learning_rate=rate)
    labels = np.concatenate([*LABELS.values()])
    counts = np.bincount(labels, minlength=6) + 0.5
    posteriors = np.exp(log_softmax(likelihoods(network) + np.log(counts)[None], axis=1))
    errors, has_bias = posteriors - np.eye(6)[labels], "logits.bias" in weights(network)
    step = -rate * (X @ X.T + has_bias) @ errors
    assert_close(likelihoods(trained), log_softmax(likelihoods(network) + step, axis=1))
    assert not change(network, trained)["xent.kernel"].any()

    priors = network.metadata["kaldi"].get("priors", [])
    expected = counts / counts.sum() if priors and has_bias else priors
    assert trained.metadata["kaldi"]["priors"] == pytest.approx(expected)
    hybrid.write_counts(trained, hybrid.prepare(read(tmp_path), tmp_path)[1], tmp_path / "counts")
    written = np.array(rows(tmp_path / "counts")[0][1:-1], float)
    assert written / written.sum() == pytest.approx(expected if priors else [1 / 6] * 6)


@pytest.mark.parametrize("name", ["ali_train_pdf.counts", "pdf.counts"])
def test_a_model_with_no_place_for_priors_keeps_those_beside_it(kaldi, tmp_path, name):
    (old := tmp_path / "old").mkdir()
    formats.save_kaldi(formats.read_definition(tmp_path / "net.proto"), old / "final.nnet")
    (old / name).write_text(" [ 10.5 200.5 30.5 4.5 500.5 ]\n")
    configure(tmp_path, training={"epochs": 1, "learning_rate": 1e-9})
    data, out = ("--data", tmp_path, "--init", old / "final.nnet"), tmp_path / "out"
    assert run("train", tmp_path / "c.yaml", *data, "--out", out) == 0
    assert run("convert", out / "model.safetensors", out / "final.nnet", "--to", "kaldi") == 0
    scores = []
    for counts in old / name, out / "pdf.counts":
        model, result = counts.with_name("final.nnet"), counts.with_name("scores")
        options = "--no-softmax=true", f"--class-frame-counts={counts}"
        kaldi("nnet-forward", *options, model, f"ark:{tmp_path}/feats.ark", f"ark:{result}")
        scores.append(log_softmax(archive(result)["a"], axis=1))
    assert_close(*scores, 1e-4)


def test_a_feature_transform_beside_a_model_is_not_overlooked(tmp_path):
    model, transform = tmp_path / "final.nnet", tmp_path / "final.feature_transform"
    formats.save_kaldi(formats.read_definition(tmp_path / "net.proto"), model)
    transform.write_text("<Nnet> <AddShift> 3 3 [ 1 2 3 ] </Nnet>")
    with pytest.raises(InputError, match=r"Name it as model\.feature_transform"):
        prepared(tmp_path, model)
    shifted, plain = (
        prepared(tmp_path, model, model={"feature_transform": name})[0]
        for name in (str(transform), "none")
    )
    assert_close(shifted(X[None]).outputs, plain(np.add(X, [1, 2, 3])[None]).outputs)


def read(folder):
    return training.read_config(folder / "c.yaml")


@pytest.fixture
def chain_data(tmp_path, shared):
    """Twenty utterances with transition ids at a third of the frame rate, as an aligner's jobs."""
    data, baseline = tmp_path / "chain", shared / "kaldi/chain/baseline"
    data.mkdir()
    with tables.open_table(f"ark,scp:{data}/feats.ark,{data}/feats.scp") as table:
        for key, frames in archive(baseline / "feats_20.ark").items():
            table.write(key, frames)
    lines = (baseline / "ali_20.txt").read_bytes().splitlines(keepends=True)
    for job in 1, 2:
        (data / f"ali.{job}.gz").write_bytes(gzip.compress(b"".join(lines[job - 1 :: 2])))
    return data


def prepared(directory, start, **sections):
    return hybrid.prepare(configure(directory, **sections), directory, initial=start)


def labels_of(corpus):
    return {each.key: each.labels.tolist() for each in corpus.examples}


@pytest.mark.parametrize("model", ["chain/trans.mdl", "fsdd_hybrid/gmm/final.mdl"])
def test_every_transition_id_has_kaldis_pdf(kaldi, shared, tmp_path, model):
    ids = TransitionIds(nnet3.read_transition_model(shared / "kaldi" / model))
    assert f"transition-ids {ids.count}\n" in kaldi("am-info", shared / "kaldi" / model)
    every = np.arange(1, ids.count + 1)
    table = write_archive(tmp_path / "ids", {"all": every}, "integers")
    kaldi("ali-to-pdf", shared / "kaldi" / model, table, f"ark:{tmp_path}/pdfs")
    assert ids.pdfs(every).tolist() == archive(tmp_path / "pdfs", "integers")["all"].tolist()


@pytest.mark.parametrize("reorder", ["true", "false"])
def test_an_aligners_ids_are_paths_and_their_pdfs_are_not(kaldi, shared, tmp_path, reorder):
    data, gmm = shared / "kaldi/chain", shared / "kaldi/fsdd_hybrid/gmm"
    kaldi("lattice-best-path", f"ark:{data}/data/lat.ark", "ark:/dev/null", f"ark:{tmp_path}/best")
    models = gmm / "final.mdl", gmm / "final.mdl", gmm / "tree"
    kaldi(
        "convert-ali",
        f"--reorder={reorder}",
        *models,
        *(f"ark:{tmp_path}/{n}" for n in ("best", "ids")),
    )
    own = TransitionIds(nnet3.read_transition_model(models[0]))
    for ids in archive(tmp_path / "ids", "integers").values():
        pdfs = own.pdfs(ids)
        assert [*map(own.is_path, (ids, ids[::-1], pdfs, pdfs + 1))] == [True, False, False, False]
        assert own.may_follow(np.column_stack([pdfs[:-1], pdfs[1:]])).all()


def test_transition_ids_are_converted_and_the_output_keeps_its_size(kaldi, shared, chain_data):
    model = shared / "kaldi/chain/baseline/final.mdl"
    kaldi("ali-to-pdf", model, f"ark:{model.with_name('ali_20.txt')}", f"ark:{chain_data}/pdfs")
    expected = {k: v.tolist() for k, v in archive(chain_data / "pdfs", "integers").items()}
    network, corpus, _ = prepared(chain_data, model)
    assert (labels_of(corpus), network.subsampling) == (expected, 3)
    (chain_data / "ali.ark").write_bytes(model.with_name("ali_20.txt").read_bytes())
    assert labels_of(prepared(chain_data, model)[1]) == expected

    lower = {key: np.minimum(pdfs, 85) for key, pdfs in expected.items()}
    write_archive(chain_data / "ali.ark", lower, "integers")
    network, *_ = prepared(chain_data, model, model={"replace_output": True})
    assert network.width("output") == 88
    assert network.metadata["kaldi"] == nnkit.load(model).metadata["kaldi"]


def test_ids_that_cannot_be_placed_are_refused(shared, chain_data):
    chain, hybrids = shared / "kaldi/chain", shared / "kaldi/fsdd_hybrid"
    new, raw = {"model": {"replace_output": True}}, hybrids / "nnet3/final.raw"
    with pytest.raises(InputError, match="no transition model to convert them"):
        prepared(chain_data, raw, **new)
    with pytest.raises(InputError, match=r"20 of its 20 alignments, .* no path"):
        prepared(chain_data, hybrids / "nnet3/final.mdl", **new)
    named = {"replace_output": True, "transition_model": str(chain / "trans.mdl")}
    network, *_ = prepared(chain_data, raw, model=named)
    assert network.width("output") == 88
    (chain_data / "ali.ark").write_bytes((chain / "baseline/ali_20.txt").read_bytes())
    with pytest.raises(InputError, match=r"expected 0 to 61.* may be transition ids"):
        prepared(chain_data, raw, **new)


@pytest.mark.parametrize("case", ["adapted", "new output", "named"])
def test_pdf_ids_of_a_smaller_tree_are_refused(shared, tmp_path, case):
    chain, data = shared / "kaldi/chain", shared / "kaldi/fsdd_hybrid/test"
    model = {"replace_output": case != "adapted"}
    model |= {"transition_model": str(chain / "trans.mdl")} if case == "named" else {}
    start = data, None, chain / "baseline/final.mdl"
    with pytest.raises(InputError, match="do not follow the HMMs"):
        hybrid.prepare(configure(tmp_path, model=model), *start)
    trusting = configure(tmp_path, model=model, data={"alignments": "pdfs"})
    assert hybrid.prepare(trusting, *start)[1].largest_id == 61


@pytest.mark.parametrize("step", [1, 3])
def test_the_models_own_pdf_ids_need_not_reach_its_last(shared, tmp_path, step):
    data = shared / "kaldi/fsdd_hybrid"
    aligned = archive(data / "test/ali.ark", "integers")
    labels = {key: pdfs[::step] for key, pdfs in aligned.items() if pdfs.max() < 61}
    write_data(tmp_path, archive(data / "test/feats.ark"), labels)
    _, corpus, _ = prepared(tmp_path, data / "nnet3/final.mdl", model={"subsampling": step})
    assert labels_of(corpus) == {key: pdfs.tolist() for key, pdfs in labels.items()}


def test_a_gmms_ids_are_converted_by_that_gmm_alone(kaldi, shared, tmp_path):
    chain, gmm = shared / "kaldi/chain", shared / "kaldi/fsdd_hybrid/gmm/final.mdl"
    (aligned := tmp_path / "aligned").mkdir()
    kaldi("lattice-best-path", f"ark:{chain}/data/lat.ark", "ark:/dev/null", f"ark:{aligned}/ids")
    # In the chain topology any state may follow any other, so these are paths there too.
    is_path = TransitionIds(nnet3.read_transition_model(chain / "trans.mdl")).is_path
    paths = {key: ids for key, ids in archive(aligned / "ids", "integers").items() if is_path(ids)}
    write_archive(aligned / "ids", paths, "integers")
    kaldi("ali-to-pdf", gmm, f"ark:{aligned}/ids", f"ark:{aligned}/pdfs")
    write_data(tmp_path, archive(chain / "data/feats.ark"))
    (tmp_path / "ali.ark").unlink()
    (aligned / "ali.1.gz").write_bytes(gzip.compress((aligned / "ids").read_bytes()))
    (tmp_path / "ali.1.gz").symlink_to(aligned / "ali.1.gz")
    with pytest.raises(InputError, match="are not subsampled"):
        prepared(tmp_path, chain / "baseline/final.mdl")
    (aligned / "final.mdl").symlink_to(gmm)
    with pytest.raises(InputError, match="which has another transition model"):
        prepared(tmp_path, chain / "baseline/final.mdl")
    network, corpus, _ = prepared(tmp_path, gmm.parent.parent / "nnet3/final.raw")
    expected = archive(aligned / "pdfs", "integers")
    assert labels_of(corpus) == {key: pdfs.tolist() for key, pdfs in expected.items()}
    assert network.metadata["kaldi"]["transition_model"] == nnet3.read_transition_model(gmm)


def test_ids_that_could_be_either_need_the_config(shared, tmp_path):
    model, silence = shared / "kaldi/chain/baseline/final.mdl", np.array([2, 1, 1, 1])
    write_data(tmp_path, {"a": noise(0, 4, 23)}, {"a": silence})
    with pytest.raises(InputError, match="could be of pdf ids or of transition ids"):
        prepared(tmp_path, model)
    pdfs = np.array(rows(shared / "kaldi/chain/tid_to_pdf.txt")[0][1:], int)[silence - 1]
    for kind, expected in ("pdfs", silence), ("transitions", pdfs):
        _, corpus, _ = prepared(tmp_path, model, data={"alignments": kind})
        assert labels_of(corpus) == {"a": expected.tolist()}


def test_cmvn_goes_with_the_model_to_kaldi_and_back(kaldi, tmp_path):
    script, out, exported = f"scp:{tmp_path}/feats.scp", tmp_path / "out", tmp_path / "kaldi"
    kaldi("compute-cmvn-stats", script, f"ark:{tmp_path}/cmvn.ark")
    nnkit.save(network_of(True), tmp_path / "start")
    cmvn = {"means": True, "variances": True, "per_speaker": True}
    configure(tmp_path, data={"cmvn": cmvn}, training={"epochs": 1})
    assert (
        run(
            "train",
            tmp_path / "c.yaml",
            "--init",
            tmp_path / "start",
            "--data",
            tmp_path,
            "--out",
            out,
        )
        == 0
    )
    assert (
        run("compute", "--output-node=output", out / "model.safetensors", script, f"ark:{out}/ours")
        == 0
    )
    exported.mkdir()
    convert = "convert", out / "model.safetensors", exported / "final.raw", "--to", "kaldi"
    assert run(*convert) == 0
    flags = (exported / "cmvn_opts").read_text().split()
    kaldi("apply-cmvn", *flags, f"ark:{tmp_path}/cmvn.ark", script, f"ark:{out}/normalised")
    kaldi("nnet3-compute", "--use-gpu=no", convert[2], f"ark:{out}/normalised", f"ark:{out}/theirs")
    assert_close(archive(out / "ours"), archive(out / "theirs"), 1e-4)

    for model in convert[1:3]:
        network, corpus, _ = prepared(tmp_path, model)
        assert network.metadata["cmvn"] == cmvn
        assert_close([*corpus.features], [*archive(out / "normalised").values()], 1e-4)
        network, corpus, _ = prepared(tmp_path, model, data={"cmvn": {"means": False}})
        assert "cmvn" not in network.metadata
        assert_close([*corpus.features], [*FEATURES.values()], 0)

    (exported / "cmvn_opts").write_text("--norm-vars=false\r\n")
    convert[2].unlink()
    assert run(*convert) == 1
    assert [path.name for path in exported.iterdir()] == ["cmvn_opts"]


def test_perturbed_twins_are_held_out_together(tmp_path):
    keys = [f"{speed}u{n}" for speed in ("sp0.9-", "sp1.1-", "") for n in range(8)]
    write_data(tmp_path, dict.fromkeys(keys, FEATURES["a"]), dict.fromkeys(keys, LABELS["a"]))
    (tmp_path / "utt2uniq").write_text("".join(f"{key} {key[-2:]}\n" for key in keys[:-1]))
    model = {"definition": "net.proto"}
    _, rest, held = prepared(tmp_path, None, model=model, data={"hold_out": 0.25})
    assert (len(rest.examples), len(held.examples)) == (18, 6)
    assert {key[-2:] for key in labels_of(rest)}.isdisjoint(key[-2:] for key in labels_of(held))


@pytest.mark.parametrize("settings", [{}, {"chunk_frames": 4, "average": 2}])
def test_saved_batch_statistics_are_those_of_the_data(tmp_path, settings):
    g = nnkit.Builder(rngs=nnx.Rngs(0))
    h = g.layer(layers.InvertedDropout, g.input("input", 3), rate=0.5)
    h = g.layer(layers.Affine, h, out_features=4, name="hidden")
    h = g.layer(layers.BatchNorm, h, time_constant=2.0, name="norm")
    h = g.layer(layers.BatchNorm, h, test_mode=True, name="fixed")
    g.layer(layers.Affine, h, out_features=4, name="output", tags="output")
    nnkit.save(network := g.build(), tmp_path / "start")
    settings = {"epochs": 2, "batch_size": 2, "learning_rate": 0.02} | settings
    configure(tmp_path, augment={"masks": 2, "mask_frames": 0.5}, training=settings)
    data = "--data", tmp_path, "--valid", tmp_path, "--init", tmp_path / "start"
    assert run("train", tmp_path / "c.yaml", *data, "--out", tmp_path / "out") == 0
    for name in "model", "best":
        trained = nnkit.load(tmp_path / f"out/{name}.safetensors")
        hidden = X @ weights(trained)["hidden.kernel"].T + weights(trained)["hidden.bias"][None]
        assert_close(trained.layer("norm").statistics, (len(X), hidden.mean(0), hidden.var(0)))
        assert_close(trained.layer("fixed").statistics, network.layer("fixed").statistics, 0)


def test_none_is_no_limit_on_a_step(tmp_path):
    (tmp_path / "c.yaml").write_text("task: hybrid\ntraining: {max_change: none}\n")
    assert read(tmp_path).training.max_change == 0


def word_errors(kaldi, model, graph, words, text, features, *options):
    result = model.with_name("words")
    tables = f"ark:{features}", "ark:/dev/null", f"ark,t:{result}"
    kaldi("nnet3-latgen-faster", "--beam=15", *options, model, graph, *tables)
    spelling, truth = {n: word for word, n in rows(words)}, {key: t for key, *t in rows(text)}
    pairs = [(truth[key], [spelling[n] for n in ids]) for key, *ids in rows(result)]
    assert len(pairs) == len(archive(features))
    return training.word_errors(*zip(*pairs, strict=True)).rate


@pytest.mark.slow
def test_kaldi_decodes_a_fine_tuned_chain_model(kaldi, shared, chain_data):
    data, out = shared / "kaldi/chain", chain_data / "out"
    model = "--init", data / "baseline/final.mdl"
    assert (
        run(
            "train",
            ROOT / "configs/hybrid/finetune.yaml",
            *model,
            "--data",
            chain_data,
            "--out",
            out,
        )
        == 0
    )
    assert run("convert", out / "model.safetensors", out / "final.mdl", "--to", "kaldi") == 0
    assert "prior-dimension: 0\n" in kaldi("nnet3-am-info", out / "final.mdl")
    factor = (out / "frame_subsampling_factor").read_text().strip()
    graph = data / "graph/HCLG.fst", data / "lang/words.txt"
    unseen = data / "data/text", data / "data/feats.ark"
    options = "--acoustic-scale=1.0", f"--frame-subsampling-factor={factor}"
    assert word_errors(kaldi, out / "final.mdl", *graph, *unseen, *options) <= 0.02


@pytest.mark.slow
def test_kaldi_decodes_digits_that_a_hybrid_model_was_not_fine_tuned_on(kaldi, shared, tmp_path):
    data, out = shared / "kaldi/fsdd_hybrid", tmp_path / "out"
    frames, labels = archive(data / "train/feats.ark"), archive(data / "train/ali.ark", "integers")
    write_data(tmp_path, {k: frames[k] for k in [*frames][::5] if k.split("_")[1] < "3"}, labels)
    model = "--init", data / "nnet3/final.mdl"
    assert (
        run("train", ROOT / "configs/hybrid/adapt.yaml", *model, "--data", tmp_path, "--out", out)
        == 0
    )
    assert run("convert", out / "model.safetensors", out / "final.mdl", "--to", "kaldi") == 0
    graph = data / "graph/HCLG.fst", data / "graph/words.txt"
    test = data / "test/text", data / "test/feats.ark"
    assert word_errors(kaldi, out / "final.mdl", *graph, *test, "--frames-per-chunk=150") <= 0.01
