"""Inputs for each model in specs/, and their conversion to PyG's fastest formats."""

from functools import cached_property

import benchmarks.pyg_compatibility

import numpy as np
import torch
from torch_geometric.nn.conv.gcn_conv import gcn_norm
from torch_geometric.utils import add_self_loops, degree, scatter, to_torch_csr_tensor

from benchmarks.catalogue_peers import BONDS, FEATURES, METAPATHS, RELATIONS
from benchmarks.workloads import DATA, load_molecule_batches, load_public_graph

WINDOWS, STEPS = 8, 12


def _read_edge_list(path):
    """Return the edge index (the first two columns) and any weight column."""
    table = np.loadtxt(DATA / path, delimiter=",", skiprows=1).T
    return table[:2].astype(np.int64), table[2:].T.astype(np.float32)


def _replicate_edges(index, node_count, copy_count):
    return np.hstack([index + copy * node_count for copy in range(copy_count)])


def _sort_by_destination(index):
    return index[:, np.lexsort(index)]


def generate_feeds(model):
    """Return one fixed graph or several batches of small graphs, with random features."""
    rng, inputs = np.random.default_rng(0), model.interface.inputs
    names = {input_spec.name for input_spec in inputs}

    def sample_normal(*shape):
        return rng.standard_normal(shape, dtype=np.float32)

    if "cites.index" in names:
        graph = load_public_graph("cora", 2708)
        return [{"paper.words": graph.x, "cites.index": _sort_by_destination(graph.index)}]
    if "links.index" in names:
        index = _sort_by_destination(_read_edge_list("chameleon/edges.csv")[0])
        return [{"page.words": sample_normal(890, FEATURES), "links.index": index}]
    if "about.index" in names:
        # A quarter of ACM. The full graph has 4.3 million paper-subject-paper edges.
        edges = {name: _read_edge_list(f"acm/{name}.csv")[0] for name in ("written_by", "about")}
        feed = {
            "paper.words": sample_normal(1000, FEATURES),
            "paper.batch": np.zeros(1000, np.int64),
        }
        for (name, index), node_set in zip(edges.items(), ("author", "subject"), strict=True):
            papers, targets = index[:, index[0] < 1000]
            unique_targets, targets = np.unique(targets, return_inverse=True)
            feed |= {
                f"{name}.index": np.stack([papers, targets]),
                f"{node_set}.count": len(unique_targets),
            }
        return [feed | {"global.count": 1}]
    if "bond.index" in names:
        return [
            {
                "atom.element": batch.x.argmax(1),
                "atom.batch": batch.batch,
                "bond.index": batch.index,
                "bond.kind": batch.index.sum(0) % BONDS,
                "global.temperature": sample_normal(batch.graphs, 1),
                "global.count": batch.graphs,
            }
            for batch in load_molecule_batches(32, 5)
        ]
    if "bone.index" in names:
        skeleton = np.stack([np.arange(24) // 2, np.arange(1, 25)])
        return [
            {
                "joint.position": sample_normal(25 * WINDOWS, 50, 3),
                "joint.batch": np.arange(WINDOWS).repeat(25),
                "bone.index": _replicate_edges(skeleton, 25, WINDOWS),
                "bone.kind": np.tile(np.arange(24), WINDOWS),
                "global.count": WINDOWS,
            }
        ]
    ids, weight = _read_edge_list("los_loop/edges.csv")
    roads = np.unique(ids, return_inverse=True)[1].reshape(2, -1)
    index = _replicate_edges(np.hstack([roads, roads[::-1]]), 207, WINDOWS)
    if "road.index" in names:
        speed, weight = sample_normal(207 * WINDOWS, STEPS, 1), np.tile(weight, (2 * WINDOWS, 1))
        return [{"sensor.speed": speed, "road.index": index, "road.weight": weight}]
    present = (sample_normal(index.shape[1], STEPS, 1) > 0).astype(np.float32)
    position = sample_normal(207 * WINDOWS, STEPS, 2)
    return [{"agent.position": position, "near.index": index, "near.present": present}]


class PeerInputs:
    """Exposes a feed's tensors as attributes, and caches values derived from the edges."""

    def __init__(self, feed, csr=False):
        self.feed, self.csr, self.supports_csr = feed, csr, False
        self.counts = {n.split(".")[0]: int(x) for n, x in feed.items() if n.endswith(".count")}
        self.__dict__ |= {name.split(".")[1]: x for name, x in feed.items()}
        self.graphs, self.nodes = self.counts.get("global"), len(next(iter(feed.values())))

    def get_export_tensors(self):
        """Return the inputs of PyG's export, with precomputed metapaths and reverse edges."""
        tensors = {name: x for name, x in self.feed.items() if not name.endswith(".count")}
        if "bond.index" in tensors:
            tensors["bond.opposite"] = self.opposite
        if "about.index" in tensors:
            tensors |= {f"paper.{name}": getattr(self, name) for _, name, _ in METAPATHS}
        return tensors

    def gather_src(self, x):
        return x.index_select(0, self.index[0])

    def gather_dst(self, x):
        return x.index_select(0, self.index[1])

    def scatter_to_dst(self, x):
        return scatter(x, self.index[1], dim_size=self.nodes)

    def _build_adjacency(self, index, weight=None):
        self.supports_csr = True
        if self.csr:
            return to_torch_csr_tensor(index.flip(0), weight, self.nodes), None
        return index, weight

    @cached_property
    def edges(self):
        return self._build_adjacency(self.index)[0]

    @cached_property
    def index_with_self_loops(self):
        return add_self_loops(self.index, num_nodes=self.nodes)[0]

    @cached_property
    def normalised(self):
        return self._build_adjacency(*gcn_norm(self.index, num_nodes=self.nodes))

    @cached_property
    def symmetric(self):
        return self._build_adjacency(
            *gcn_norm(self.index, self.weight[:, 0], self.nodes, False, False)
        )

    @cached_property
    def random_walk(self):
        return self._build_adjacency(
            self.index, (self.weight / self.gather_dst(self.scatter_to_dst(self.weight)))[:, 0]
        )

    @cached_property
    def directed_adjacencies(self):
        out_degree, in_degree = (degree(endpoint, self.nodes)[endpoint] for endpoint in self.index)
        return [
            self._build_adjacency(i, (out_degree * in_degree).rsqrt())
            for i in (self.index, self.index.flip(0))
        ]

    @cached_property
    def opposite(self):
        keys, order = (self.index[0] * self.nodes + self.index[1]).sort()
        return order[torch.searchsorted(keys, self.index[1] * self.nodes + self.index[0])]

    @cached_property
    def relations(self):
        forward = [self.feed[f"{name}.index"] for _, name, _ in RELATIONS[:2]]
        return dict(zip(RELATIONS, [*forward, *(e.flip(0) for e in forward)], strict=True))

    @cached_property
    def typed(self):
        node_offsets = {
            "paper": 0,
            "author": self.nodes,
            "subject": self.nodes + self.counts["author"],
        }
        edge_indices = [
            index + torch.tensor([[node_offsets[source]], [node_offsets[target]]])
            for (source, _, target), index in self.relations.items()
        ]
        edge_types = [
            torch.full([edge_index.shape[1]], edge_type)
            for edge_type, edge_index in enumerate(edge_indices)
        ]
        return torch.cat(edge_indices, 1), torch.cat(edge_types)

    def _compute_metapath_edges(self, name):
        incidence = torch.sparse_coo_tensor(self.feed[name], torch.ones(self.feed[name].shape[1]))
        return (incidence @ incidence.T).coalesce().indices()

    @cached_property
    def coauthor(self):
        return self._compute_metapath_edges("written_by.index")

    @cached_property
    def cosubject(self):
        return self._compute_metapath_edges("about.index")

    @property
    def metapaths(self):
        return {path: getattr(self, path[1]) for path in METAPATHS}
