"""The neuron graph: the strongest entries of decoder · encoder, their degrees and communities.

Entry (i, j) is how much neuron i's g drives neuron j's x in the next layer. With several weight
sets, each set has its own neurons and drives those of the next set.
"""

from typing import Any

import networkx as nx
import numpy as np
import torch
from torch import Tensor

from dragon_exp.inference.activations import Advance
from dragon_exp.models.dragon.model import Dragon

EDGES_PER_NEURON = 8
MOST_EDGES = 2**17  # networkx takes about a kilobyte, and up to a millisecond, for each
_BLOCK_VALUES = 2**24
_CELLS = 128  # along each side of the picture


def node_count(model: Dragon) -> int:
    return model.options.n_neurons * model.options.weight_sets


@torch.no_grad()
def strongest_edges(model: Dragon, count: int, advance: Advance) -> tuple[Tensor, Tensor]:
    """Up to `count` edges [E, 2] from one neuron to another, and their positive weights [E]."""
    sets, size = model.options.weight_sets, model.options.n_neurons
    edges, weights = torch.zeros(0, 2, dtype=torch.int64), torch.zeros(0)
    rows = max(1, _BLOCK_VALUES // size)
    for index in range(sets):
        following, decoder = (index + 1) % sets, model.matrices(index)[2]
        encoder = model.matrices(following)[0].transpose(0, 1).flatten(1)
        for start in range(0, size, rows):
            block = decoder[start : start + rows] @ encoder
            if sets == 1:
                block.diagonal(start).zero_()
            block = block.flatten()
            least = float(weights.min()) if len(weights) == count else 0.0
            places = (block > least).nonzero()[:, 0]
            ends = index * size + start + places // size, following * size + places % size
            weights = torch.cat([weights, block[places].cpu()])
            weights, kept = weights.topk(min(count, len(weights)), sorted=False)
            edges = torch.cat([edges, torch.stack(ends, 1).cpu()])[kept]
            advance(len(block) // size)
    order = (edges[:, 0] * sets * size + edges[:, 1]).argsort()
    return edges[order], weights[order]


def describe_graph(model: Dragon, advance: Advance) -> dict[str, Any]:
    nodes = node_count(model)
    count = min(EDGES_PER_NEURON * nodes, max(1, nodes**2 // 16), MOST_EDGES)
    edges, weights = strongest_edges(model, count, advance)
    graph = nx.Graph(edges.tolist())  # Newman's modularity takes no account of direction
    found = nx.community.louvain_communities(graph, seed=0, threshold=1e-4) if len(edges) else []
    communities = [sorted(each, key=lambda node: (-graph.degree[node], node)) for each in found]
    communities.sort(key=lambda members: (-len(members), members[0]))
    degrees = np.bincount(edges.flatten().numpy(), minlength=nodes)
    return {
        "neurons": nodes,
        "edges": len(edges),
        "threshold": float(weights.min()) if len(edges) else 0.0,
        "largest_degree": int(degrees.max()),
        "degrees": np.stack(np.unique(degrees, return_counts=True), 1).tolist(),
        "modularity": nx.community.modularity(graph, found) if found else 0.0,
        "communities": communities,
        "picture": _picture(edges, [node for members in communities for node in members], nodes),
    }


def _picture(edges: Tensor, order: list[int], nodes: int) -> list[list[int]]:
    """Counts of edges on a square grid, whose rows and columns have the neurons in `order`."""
    size = max(1, len(order))
    rank = np.zeros(nodes)
    rank[order] = np.arange(len(order))
    sources, targets = rank[edges.numpy()].T
    counts, *_ = np.histogram2d(sources, targets, min(_CELLS, size), [[0, size]] * 2)
    return list(counts.astype(int).tolist())
