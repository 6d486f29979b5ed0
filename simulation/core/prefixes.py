"""Which requests begin with the same tokens, as paths through a tree of prompt chunks."""

import numpy as np
from numpy.typing import NDArray

from simulation.core.structs import Ints, Struct
from simulation.core.workload import NO_PREFIX, Workload


class Prefixes(Struct):
    """A node stands for a chunk of prompt together with everything before it.

    A chain of hashes has a node for each hash; a `prefix_id` is one node of any length. Only
    the nodes that two requests have in common are kept.
    """

    nodes: Ints  # each request's path, end to end
    starts: Ints  # by request: where its path starts in `nodes`
    depths: Ints  # by request: its shared nodes
    shared_tokens: Ints  # by request: the tokens in those nodes
    chunk_tokens: int
    num_nodes: int

    def __init__(self, workload: Workload) -> None:
        counts, has_id = workload.hash_counts, workload.prefix_id != NO_PREFIX
        _, chain_nodes, uses = np.unique(
            chain_digests(workload.hash_ids, counts), return_inverse=True, return_counts=True
        )
        ids, id_nodes = np.unique(workload.prefix_id[has_id], return_inverse=True)
        self.nodes = np.concatenate([chain_nodes, id_nodes + len(uses)]).astype(np.int64)
        self.num_nodes = len(uses) + len(ids)
        self.chunk_tokens = workload.hash_block_tokens

        ends = np.cumsum(counts)
        shared_before = np.concatenate([[0], np.cumsum(uses[chain_nodes] > 1)])
        depths = shared_before[ends] - shared_before[ends - counts]
        chain_tokens = np.minimum(depths * workload.hash_block_tokens, workload.chain_tokens())
        self.starts = np.where(has_id, len(chain_nodes) + np.cumsum(has_id) - 1, ends - counts)
        self.depths = np.where(has_id, 1, depths)
        self.shared_tokens = np.where(has_id, workload.prefix_tokens, chain_tokens)

    def node(self, index: int, tokens: int) -> int:
        """The node of a request's first `tokens` tokens; past what it shares, one of its own."""
        if tokens > self.shared_tokens[index]:
            return self.num_nodes + index
        depth = min((tokens - 1) // self.chunk_tokens, self.depths[index] - 1)
        return self.nodes[self.starts[index] + depth]


def chain_digests(hash_ids: Ints, counts: Ints) -> NDArray[np.uint64]:
    """For each hash, a 64-bit digest of it and of those before it in its request."""
    starts = np.repeat(np.cumsum(counts) - counts, counts)
    positions = (np.arange(len(hash_ids)) - starts + 1).astype(np.uint64)
    terms = scramble(scramble(hash_ids.view(np.uint64)) + positions)
    sums = np.cumsum(terms)
    return sums - (sums - terms)[starts]


def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64: near values become unrelated ones."""
    values = (values ^ (values >> 30)) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> 27)) * np.uint64(0x94D049BB133111EB)
    return np.asarray(values ^ (values >> 31), np.uint64)
