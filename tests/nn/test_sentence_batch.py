import pytest

from pyg_textgnn.nn.sentence_batch import SentenceBatch
from pyg_textgnn.utils.errors import InputError


def test_build_computes_packing_indices():
    batch = SentenceBatch.build([7, 3, 7, 9, 3], [2, 3], [0, 2, 0])
    assert len(batch) == 3
    assert batch.distinct[batch.inverse].tolist() == [7, 3, 7, 9, 3]
    assert batch.words.step_sizes == [2, 2, 1]
    assert batch.words.items.T.tolist() == [[2, 0, 3, 1, 4], [4, 1, 3, 0, 2]]
    assert batch.words.previous.tolist() == [0, 1, 2]
    assert batch.sentences.sequence.tolist() == [1, 1]


def test_to_moves_nested_tensors():
    batch = SentenceBatch.build([1, 2], [2], [1]).to("meta")
    assert batch.x.is_meta and batch.words.slots.is_meta and batch.sentences.lengths.is_meta


@pytest.mark.parametrize(("lengths", "counts"), [([1], [1]), ([2], [2])])
def test_inconsistent_lengths_raise(lengths, counts):
    with pytest.raises(InputError, match="must add up"):
        SentenceBatch.build([1, 2], lengths, counts)
