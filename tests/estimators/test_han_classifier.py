from numpy.testing import assert_allclose

from pyg_textgnn.estimators.sentence_model import MAX_SENTENCE_LENGTH, SentenceCollator
from pyg_textgnn.text import Tokenizer
from tests.estimators.tasks import CLASSIFIER_FACTORIES, make_task, save_and_load


def test_sentence_limits_truncate_documents(tmp_path):
    model = save_and_load(
        CLASSIFIER_FACTORIES["han"](max_sentences=2, max_sentence_tokens=2).fit(*make_task()), tmp_path
    )
    kept = {"sentences": [["soup", "was"], ["the", "goal"]]}
    assert_allclose(*model.embed(["Soup was bread. The goal of it. Chip code.", kept]), atol=1e-6)


def test_long_sentence_is_split_without_dropping_tokens():
    corpus = Tokenizer().encode(["word " * (2 * MAX_SENTENCE_LENGTH + 1), "", "One. Two."])
    batches = SentenceCollator(corpus, CLASSIFIER_FACTORIES["han"]().fit(*make_task()).model_)
    assert batches.counts.tolist() == [3, 0, 2]
    assert batches.lengths.max() <= MAX_SENTENCE_LENGTH
    assert [0, *batches.lengths.cumsum()] == [*batches.starts, corpus.lengths.sum()]
