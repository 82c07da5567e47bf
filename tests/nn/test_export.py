import importlib.util

import pytest
import torch
from torch.export import Dim
from torch_geometric.data import Batch

from pyg_textgnn import TextGNNClassifier
from pyg_textgnn.nn import TextGNN
from tests.nn.graphs import (
    NODE_FEATURES,
    NUM_WORDS,
    add_node_features,
    get_tensors,
    make_batch,
    make_graph,
    merge_windows,
)

DEFAULT_OPTIONS = {
    "embedding": torch.nn.Embedding.from_pretrained(torch.randn(NUM_WORDS, 6).half()),
    "word_statistics": torch.randn(1, NUM_WORDS - 5, 4).half(),
    "positions": True,
    "readout": "attention",
    "num_steps": 1,
    "sweep": [0],
}


def make_windowed_batch(lengths):
    documents = [merge_windows([make_graph(length), make_graph(3)]) for length in lengths]
    return add_node_features(Batch.from_data_list(documents))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "batch_factory"),
    [
        ({}, make_batch),
        (DEFAULT_OPTIONS, make_batch),
        ({"readout": "max", "num_steps": 1, **NODE_FEATURES}, make_windowed_batch),
    ],
)
def test_exported_network_accepts_dynamic_batch_sizes(options, batch_factory, tmp_path):
    torch.manual_seed(0)
    model = TextGNN(NUM_WORDS, 3, in_channels=6, hidden_channels=8, **options).eval()
    example = get_tensors(batch_factory([4, 7]))
    shapes = torch.export.ShapesCollection()
    for name, tensor in example.items():
        shapes[tensor] = {1 if name == "edge_index" else 0: Dim.DYNAMIC}
    torch.export.save(torch.export.export(model, (), example, dynamic_shapes=shapes), tmp_path / "model.pt2")
    exported = torch.export.load(tmp_path / "model.pt2").module()
    for lengths in ([300, 0, 1, 25], [2], [0]):
        batch = batch_factory(lengths)
        torch.testing.assert_close(exported(**get_tensors(batch)), model(batch))


@pytest.mark.slow
@pytest.mark.parametrize("preset", ["passage", "default"])
def test_fitted_network_exports_to_onnx_with_dynamic_shapes(preset):
    pytest.importorskip("onnxscript")
    texts = ["cold soup again", "warm soup and bread", "a late goal", "one goal in the match"]
    classifier = TextGNNClassifier(preset=preset, epochs=1, device="cpu").fit(texts, [0, 0, 1, 1])
    network = classifier.network_
    inputs = network.get_forward_inputs(Batch.from_data_list([classifier.to_graph_(text) for text in texts]))
    shapes = {name: {int(name == "edge_index"): Dim.DYNAMIC} for name in inputs}
    model = torch.onnx.export(network, kwargs=inputs, dynamic_shapes=shapes, verbose=False).model_proto
    if importlib.util.find_spec("onnxruntime"):
        session = importlib.import_module("onnxruntime").InferenceSession(model.SerializeToString())
    else:  # onnxruntime has no build for the latest Python.
        session = importlib.import_module("onnx.reference").ReferenceEvaluator(model)
    batch = Batch.from_data_list(
        [classifier.to_graph_(text) for text in ["soup and a late goal " * 9, "", "bread"]]
    )
    arrays = {name: tensor.numpy() for name, tensor in network.get_forward_inputs(batch).items()}
    torch.testing.assert_close(
        torch.from_numpy(session.run(None, arrays)[0]), network(batch), rtol=0, atol=1e-4
    )
