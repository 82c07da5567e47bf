import json
import pickle

import numpy as np
import pytest
import safetensors.numpy
from scipy.sparse import csr_array
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.preprocessing import normalize

from pyg_textgnn.lexical import LexicalModel, svm
from pyg_textgnn.lexical.ngrams import NGramBatch, compute_tfidf, hash_bigrams, hash_char_ngrams, hash_words
from pyg_textgnn.text import Tokenizer
from pyg_textgnn.utils.errors import InputError

TOPICS = ["football goal referee", "election senate ballot", "cardiology artery pulse"]
FILLER = ["the", "a", "report", "today", "said", "of", "new"]


def encode_texts(*texts):
    return Tokenizer().encode(list(texts))


@pytest.fixture(scope="module")
def dataset():
    rng = np.random.default_rng(0)
    y = np.arange(60) % 3
    words = [[*rng.choice(TOPICS[label].split(), 2), *rng.choice(FILLER, 5)] for label in y]
    return encode_texts(*(" ".join(rng.permutation(document)) for document in words)), y


def encode_one_hot(y, num_classes):
    return csr_array(np.eye(num_classes, dtype=bool)[y])


def fit_model(corpus, y, num_classes, sample_weight=None):
    return LexicalModel().fit(corpus, encode_one_hot(y, num_classes), True, sample_weight)


@pytest.fixture(params=["dense", "sparse"])
def solver(request, monkeypatch):
    if request.param == "sparse":
        monkeypatch.setattr("pyg_textgnn.lexical.model.MAX_DENSE_CLASSES", 0)
        monkeypatch.setattr("pyg_textgnn.lexical.model.MAX_DENSE_SMALL_CLASSES", 0)


@pytest.fixture
def model(dataset, solver):
    return fit_model(*dataset, 3)


def test_generalizes_to_unseen_word_forms(model):
    scores = model.predict_scores(
        encode_texts("pulse of the artery", "the senate", "footballers", "cardiologist")
    )
    assert scores.dtype == np.float32
    assert scores.argmax(axis=1).tolist() == [2, 1, 0, 2]


def test_bigrams_encode_word_order():
    model = fit_model(
        encode_texts(*(f"{end} {text}" for end in "abcde" for text in ["dog bites man", "man bites dog"])),
        np.arange(10) % 2,
        2,
    )
    scores = model.predict_scores(encode_texts("so the dog bites", "so the man bites"))
    assert scores.argmax(axis=1).tolist() == [0, 1]
    assert np.array_equal(scores[:, 0], -scores[:, 1])


def test_chinese_words_generalize_through_character_unigrams():
    model = fit_model(encode_texts("足球", "篮球", "股票", "股市"), np.array([0, 0, 1, 1]), 2)
    assert model.predict_scores(encode_texts("排球", "股东")).argmax(axis=1).tolist() == [0, 1]


def test_scores_are_independent_of_batching_and_chunking(model, monkeypatch):
    texts = ["goal", "", "the senate said " * 9, "ballot report", "🙂"]
    unbatched = np.concatenate([model.predict_scores(encode_texts(text)) for text in texts])
    assert np.array_equal(model.predict_scores(encode_texts(*texts)), unbatched)
    monkeypatch.setattr("pyg_textgnn.lexical.model.CHUNK_TOKENS", 4)
    np.testing.assert_allclose(model.predict_scores(encode_texts(*texts)), unbatched, atol=1e-6)


def test_documents_without_known_features_score_the_bias(model):
    assert np.array_equal(model.predict_scores(encode_texts("", "%")), [model.bias, model.bias])
    assert model.predict_scores(encode_texts("goal").select([])).shape == (0, 3)


@pytest.mark.parametrize("text", ["", "zzz", "goal", "zzz 12 The REFEREE said the senate report today zzz"])
def test_token_scores_sum_to_the_scores(model, text):
    document = encode_texts("a neighbour", text).select([1])
    token_scores = model.compute_token_scores(document)
    assert token_scores.shape == (len(text.split()), 3)
    np.testing.assert_allclose(
        token_scores.sum(axis=0) + model.bias, model.predict_scores(document)[0], atol=1e-5
    )


def test_token_scores_are_highest_for_keywords(model):
    token_scores = model.compute_token_scores(encode_texts("the referee said senate %"))
    assert token_scores.argmax(axis=0)[:2].tolist() == [1, 3]
    assert not token_scores[4].any()


def test_fold_scores_match_model_fitted_without_fold(dataset, model):
    corpus, y = dataset
    folds = [np.array([7, 2, 30]), np.array([1, 5])]
    fitted = LexicalModel().fit(corpus, encode_one_hot(y, 3), True, folds=folds)
    fold_scores = fitted.fold_scores
    assert np.array_equal(fitted.predict_scores(corpus), model.predict_scores(corpus))
    train_rows = np.setdiff1d(np.arange(60), folds[0])
    expected = fit_model(corpus.select(train_rows), y[train_rows], 3).predict_scores(corpus.select(folds[0]))
    np.testing.assert_allclose(fold_scores[0], expected, atol=0.07)
    assert np.concatenate(fold_scores).argmax(axis=1).tolist() == [1, 2, 0, 1, 2]


def test_fold_labels_do_not_leak(solver):
    rng = np.random.default_rng(0)
    y = rng.integers(2, size=200)
    corpus = encode_texts(*map("".join, rng.choice(list("abcdefghijklmnop"), (200, 9))))
    model = LexicalModel().fit(corpus, encode_one_hot(y, 2), True, folds=np.split(np.arange(200), 4))
    fold_scores = model.fold_scores
    assert (model.predict_scores(corpus).argmax(axis=1) == y).all()
    assert (np.concatenate(fold_scores).argmax(axis=1) == y).mean() < 0.6


def generate_digits(rng, count):
    return "".join(map(str, rng.integers(10, size=count)))


@pytest.mark.parametrize(
    "format_text",
    [
        lambda text, label, _: text.upper() if label else text.capitalize(),
        lambda text, label, _: text.title() if label else text.capitalize(),
        lambda text, label, rng: f"{text} {generate_digits(rng, 16 if label else 4)} today",
        lambda text, label, rng: (
            f"{text} {generate_digits(rng, 3)}{'-' if label else ' '}{generate_digits(rng, 4)} -"
        ),
        lambda text, label, rng: f"{text} {'x' * label}{generate_digits(rng, 6 - label)}",
    ],
    ids=["upper case", "title case", "digits", "phone", "code"],
)
def test_shape_features_encode_case_and_number_format(format_text):
    rng = np.random.default_rng(0)
    y = np.arange(200) % 2
    corpus = encode_texts(*(format_text(" ".join(rng.choice(FILLER, 8)), label, rng) for label in y))
    scores = fit_model(corpus.select(slice(100)), y[:100], 2).predict_scores(corpus.select(slice(100, None)))
    assert (scores.argmax(axis=1) == y[100:]).mean() >= 0.95


def test_bigrams_and_numbers_of_a_single_document_are_dropped(solver):
    secret = "account 73915026 again 73915026 for jane roe in room 101"
    corpus = encode_texts(secret, secret.upper(), "see room 101", "roe 73915026 jane roe", "other")
    saved_keys = set(
        fit_model(corpus, [0, 0, 1, 1, 1], 2, [1, 1, 1, 0, 1]).get_state()[1]["keys"].view(np.uint64).tolist()
    )
    words = hash_words(secret.split())
    assert [key in saved_keys for key in hash_bigrams(words[:-1], words[1:]).tolist()] == [False] * 8 + [True]
    assert not saved_keys & {*hash_words(["73915026"]).tolist(), *hash_char_ngrams(["73915026"])[0].tolist()}
    assert saved_keys >= set(hash_words(["jane", "101"]).tolist())


@pytest.mark.parametrize("chunk_tokens", [4, 1000])
def test_near_duplicates_count_as_one_document(solver, chunk_tokens, monkeypatch):
    monkeypatch.setattr("pyg_textgnn.lexical.model.CHUNK_TOKENS", chunk_tokens)
    message = "Hello, my card 4111222233334444 was blocked yesterday at gate 27 and nobody can tell me why"
    corpus = encode_texts(message, f"Fwd: {message}", f"{message} urgent", "meet at gate 27", "other")
    saved_keys = set(fit_model(corpus, [0, 0, 0, 1, 1], 2).key_index.keys.tolist())
    card, number, gate, gate_number = hash_words(["card", "4111222233334444", "gate", "27"])[:, None]
    assert not saved_keys & {*number, *hash_char_ngrams(["4111222233334444"])[0], *hash_bigrams(card, number)}
    assert saved_keys >= {*gate_number, *hash_bigrams(gate, gate_number), *hash_words(["fwd", "urgent"])}


def test_many_small_classes_all_get_weights_and_match_a_nearest_centroid(monkeypatch):
    monkeypatch.setattr("pyg_textgnn.lexical.model.MAX_ENTRIES", 1)
    monkeypatch.setattr("pyg_textgnn.lexical.model.CHUNK_TOKENS", 100)
    rng = np.random.default_rng(0)
    words = np.array(list(map("".join, rng.choice(list("abcdefghijklmnop"), (3000, 6)))))
    topics = rng.choice(words, (450, 6))
    texts = [" ".join([*rng.choice(topic, 4), *rng.choice(words, 8)]) for topic in topics.repeat(3, axis=0)]
    y = np.arange(450).repeat(3)
    train = np.arange(1350) % 3 > 0
    corpus = encode_texts(*texts)
    assert np.diff(fit_model(corpus.select(train), y[train], 450).weights.tocsc().indptr).all()

    monkeypatch.undo()
    scores = fit_model(corpus.select(train), y[train], 450).predict_scores(corpus.select(~train))
    vectors = TfidfVectorizer(sublinear_tf=True).fit_transform(texts)
    similarities = vectors[~train] @ normalize(encode_one_hot(y[train], 450).T @ vectors[train]).T
    baseline_accuracy = (similarities.toarray().argmax(axis=1) == y[~train]).mean()
    assert (scores.argmax(axis=1) == y[~train]).mean() >= baseline_accuracy - 0.02 > 0.5


def test_classes_with_no_or_one_example(solver):
    corpus = encode_texts("goal", "goal referee", "referee", "senate ballot")
    scores = fit_model(corpus, np.array([0, 0, 0, 2]), 4).predict_scores(corpus)
    assert scores.argmax(axis=1).tolist() == [0, 0, 0, 2]
    assert (scores[:, [1, 3]] < -1).all()


def test_subsampling_keeps_rare_class_and_is_logged(monkeypatch, caplog):
    monkeypatch.setattr("pyg_textgnn.lexical.model.CHUNK_TOKENS", 4)
    monkeypatch.setattr("pyg_textgnn.lexical.model.MAX_ENTRIES", 300)
    monkeypatch.setattr("pyg_textgnn.lexical.model.MAX_CANDIDATES", 100)
    corpus = encode_texts(*["goal referee", "senate ballot"] * 50, "artery pulse", "artery pulse")
    y = np.array([0, 1] * 50 + [2, 2])
    with caplog.at_level("INFO", "pyg_textgnn"):
        assert np.array_equal(fit_model(corpus, y, 3).predict_scores(corpus) > 0, np.eye(3)[y])
    assert "is fitted on a sample of" in caplog.text


def test_max_features_keeps_most_frequent(monkeypatch):
    monkeypatch.setattr("pyg_textgnn.lexical.model.MAX_FEATURES", 2)
    model = fit_model(encode_texts("a", "a b", "c a", "d"), [0, 1, 0, 1], 2)
    assert len(model.key_index) == 2
    assert hash_words(["a"])[0] in model.key_index.keys


def test_multilabel_with_constant_labels(dataset, solver):
    corpus, y = dataset
    labels = np.stack([y == 0, y != 1, y < 0, y >= 0], axis=1).astype(int)
    assert np.array_equal(
        LexicalModel().fit(corpus, csr_array(labels), False).predict_scores(corpus) > 0, labels
    )


def test_a_corpus_of_empty_documents_learns_the_majority(solver):
    model = fit_model(encode_texts("", "", ""), np.array([1, 0, 1]), 2)
    assert model.predict_scores(encode_texts("anything")).argmax() == 1


@pytest.mark.parametrize(("weights", "expected"), [([5, 1], 0), ([1, 5], 1), ([0, 1], 1)])
def test_sample_weights_resolve_conflicting_labels(weights, expected, solver):
    model = fit_model(encode_texts("same text", "same text"), np.array([0, 1]), 2, np.array(weights))
    assert model.predict_scores(encode_texts("same text")).argmax() == expected


def test_zero_weight_equals_removal_and_weights_are_scale_invariant(dataset, solver):
    corpus, y = dataset
    weight = np.arange(60) % 4
    subset_model = fit_model(corpus.select(weight > 0), y[weight > 0], 3, weight[weight > 0] / 1024)
    for name, array in fit_model(corpus, y, 3, weight).get_state()[1].items():
        assert np.array_equal(array, subset_model.get_state()[1][name])


def test_state_round_trips_through_json_and_safetensors(dataset, model):
    settings, arrays = model.get_state()
    arrays = safetensors.numpy.load(safetensors.numpy.save(arrays))
    loaded = LexicalModel.from_state(json.loads(json.dumps(settings)), arrays)
    assert np.array_equal(loaded.predict_scores(dataset[0]), model.predict_scores(dataset[0]))
    with pytest.raises(InputError, match="do not match"):
        LexicalModel.from_state(settings, arrays | {"idf": arrays["idf"][1:]})


def test_fit_is_deterministic_and_preserves_global_random_state(dataset, model):
    before = pickle.dumps(np.random.get_state())
    assert np.array_equal(fit_model(*dataset, 3).predict_scores(dataset[0]), model.predict_scores(dataset[0]))
    assert pickle.dumps(np.random.get_state()) == before


def test_invalid_input_raises_input_error(dataset, model):
    with pytest.raises(InputError, match="each of the 60 documents"):
        fit_model(dataset[0], dataset[1][1:], 3)
    with pytest.raises(InputError, match="one document"):
        model.compute_token_scores(dataset[0])


@pytest.fixture(scope="module")
def regression_dataset():
    """Texts with two targets: a word count, and a price far outside fp16's range that depends on length."""
    rng = np.random.default_rng(0)
    documents = [rng.choice([*FILLER, "good"], rng.integers(1, 30)) for _ in range(300)]
    y = np.array([[(words == "good").sum(), 1e9 + 1e7 * np.log1p(len(words))] for words in documents])
    return encode_texts(*map(" ".join, documents)), y + rng.normal(size=y.shape) * [0.1, 1e5]


@pytest.mark.parametrize("num_targets", [1, 2])
@pytest.mark.parametrize(("tolerance", "max_error"), [(1e-4, 0.005), (svm.TOLERANCE, 0.1)])
def test_regression_matches_sklearn_ridge(regression_dataset, num_targets, tolerance, max_error, monkeypatch):
    monkeypatch.setattr(svm, "TOLERANCE", tolerance)
    corpus, y = regression_dataset[0], regression_dataset[1][:, :num_targets]
    weight = np.arange(300) % 3
    model = LexicalModel().fit(corpus, y, sample_weight=weight)
    tfidf = compute_tfidf(NGramBatch(corpus).count_ngrams(model.key_index), model.key_index, model.idf)
    log_lengths = np.log1p(corpus.lengths)
    centered_lengths = log_lengths - np.average(log_lengths, weights=weight)
    features = np.column_stack([tfidf.toarray(), centered_lengths, np.ones(300)])
    mean = np.average(y, axis=0, weights=weight)
    ridge = Ridge(svm.RIDGE_ALPHA, fit_intercept=False).fit(features, y - mean, weight / 1.5)
    expected = ridge.predict(features).reshape(y.shape) + mean
    assert np.abs((model.predict_scores(corpus) - expected) / y.std(axis=0)).max() < max_error


def test_regression_fold_scores_are_accurate_and_ignore_fold_targets(regression_dataset):
    corpus, y = regression_dataset
    fold = np.arange(60)
    (scores,) = LexicalModel().fit(corpus, y, folds=[fold]).fold_scores
    assert r2_score(y[fold], scores, multioutput="raw_values").min() > 0.7
    corrupted = np.concatenate([-y[:60], y[60:]])
    assert np.array_equal(LexicalModel().fit(corpus, corrupted, folds=[fold]).fold_scores[0], scores)


@pytest.mark.parametrize("text", ["", "good report zzz good"])
def test_regression_state_round_trips_and_token_scores_sum_to_prediction(regression_dataset, text):
    model = LexicalModel().fit(*regression_dataset)
    settings, arrays = model.get_state()
    loaded = LexicalModel.from_state(settings, safetensors.numpy.load(safetensors.numpy.save(arrays)))
    document = encode_texts(text)
    expected = model.predict_scores(document)
    assert np.array_equal(loaded.predict_scores(document), expected)
    np.testing.assert_allclose(
        loaded.compute_token_scores(document).sum(axis=0) + loaded.bias, expected[0], rtol=1e-5
    )


def test_regression_predicts_a_constant_target(dataset):
    model = LexicalModel().fit(dataset[0], np.full((60, 1), 3.3))
    np.testing.assert_allclose(model.predict_scores(encode_texts("goal", "")), 3.3)
