"""Estimates the training memory of one long document, so that one that cannot fit is rejected early."""

from pyg_textgnn import ops
from pyg_textgnn.nn.text_gnn import TextGNN
from pyg_textgnn.nn.typed_ggnn_conv import TypedGGNNConv

EDGE_BYTES = 70  # Per edge, for the COO tensors and the derived indices.


def estimate_training_bytes(network: TextGNN, num_nodes: int, num_edges: int) -> int:
    """Estimate the peak bytes of both passes over such a graph, on the network's device.

    It excludes weights, optimizer state and encoder activations. For the fast path on a CPU it is
    within 25% of measurements from half a million nodes up. Elsewhere it is a rough count.
    """
    # These count arrays of fp32 states, one for each node or for each edge.
    # Beside the steps there are the initial states and the gradients. A network that reads only PASSAGE
    # needs fewer of them, and its last step updates no word.
    node_copies = 3.5 if network.reads_words else 1.0
    edge_copies = 0.0
    for conv in map(network.get_conv, range(network.num_steps)):
        if not isinstance(conv, TypedGGNNConv):
            node_copies += 4
            edge_copies += 5
        elif not conv.has_fast_path():
            # The reference scan saves every pointer-doubling round.
            node_copies += 10 + 2 * conv.num_edge_types + 3 * len(conv.sweep) * num_nodes.bit_length()
            edge_copies += 4 if conv.edge_channels else 1
        else:
            sizes = conv.num_edge_types, len(conv.sweep), num_nodes
            node_copies += ops.count_saved_states(network.virtual, network.backend, *sizes)
    total = 4 * network.virtual.size(1) * (node_copies * num_nodes + edge_copies * num_edges)
    if network.embedding is None:
        # Each word node has input features, their fp32 copy, and its dropout output.
        total += 10 * network.project.in_features * num_nodes
    pair_channels = 0 if network.pair_statistics is None else network.pair_statistics.size(2)
    return int(total) + EDGE_BYTES * num_edges + 4 * (network.node_channels + pair_channels) * num_nodes
