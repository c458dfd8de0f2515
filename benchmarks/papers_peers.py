"""Hand-written PyTorch for the layers of `papers.gnn`, with the same weights in the same order."""

import math

import torch
import torch.nn.functional as F


class Structure:
    """A graph with all weight-independent tensors precomputed."""

    def __init__(self, index, edge_types, node_count, uses_csr):
        order = index[1].argsort(stable=True)
        (self.src, self.dst), self.kinds, self.order = index[:, order], edge_types[order], order
        self.degree = self.dst.bincount(minlength=node_count).clamp_min(1).float()[:, None]
        by_kind = self.kinds.argsort(stable=True)
        self.src_by_kind, self.dst_by_kind = self.src[by_kind], self.dst[by_kind]
        self.kind_sizes = edge_types.bincount().tolist()
        self.matrices = None
        if uses_csr:
            values, size = 1 / self.degree[self.dst, 0], (node_count, node_count)
            matrix = torch.sparse_coo_tensor(torch.stack([self.dst, self.src]), values, size)
            self.matrices = matrix.to_sparse_csr(), matrix.t().to_sparse_csr()

    def gather_sources(self, x):
        return x.index_select(0, self.src)

    def gather_targets(self, x):
        return x.index_select(0, self.dst)

    def sum_messages(self, messages):
        total = messages.new_zeros(len(self.degree), *messages.shape[1:])
        return total.index_add_(0, self.dst, messages)

    def average_messages(self, messages):
        return self.sum_messages(messages.flatten(1)) / self.degree

    def maximize_messages(self, messages):
        zeros = messages.new_zeros(len(self.degree), messages.shape[1])
        index = self.dst[:, None].expand_as(messages)
        return zeros.scatter_reduce(0, index, messages, "amax", include_self=False)

    def average_neighbours(self, x):
        if self.matrices:
            return SparseProduct.apply(x, *self.matrices)
        return self.average_messages(self.gather_sources(x))


class SparseProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, matrix, transposed_matrix):
        ctx.transposed_matrix = transposed_matrix
        return matrix @ x

    @staticmethod
    def backward(ctx, gradient):
        return ctx.transposed_matrix @ gradient.contiguous(), None, None


def project(x, weights):
    return F.linear(x, next(weights), next(weights))


def project_edges(x, graph, weight):
    """Compute `concat(x[src], x[dst]) @ weight.T`, with the matrix products per node."""
    sources, targets = (F.linear(x, half) for half in weight.chunk(2, -1))
    return graph.gather_sources(sources) + graph.gather_targets(targets)


def apply_relation_matrix(x, z, graph, weights):
    parts = x.index_select(0, graph.src_by_kind).split(graph.kind_sizes)
    messages = torch.cat([a @ b for a, b in zip(parts, next(weights).unbind(), strict=True)])
    return torch.zeros_like(x).index_add_(0, graph.dst_by_kind, messages)


def apply_linear_attention(x, z, graph, weights):
    q, k, v = (project(x, weights) for _ in range(3))
    return q @ (k.T @ v / len(x))


def apply_sgformer(x, z, graph, weights):
    q, k, v = (project(x, weights) for _ in range(3))
    scale = 1 / (q.norm() * k.norm() * len(x))
    return torch.addmm(v, q, k.T @ v * scale) / (1 + q @ (k.sum(0) * scale))[:, None]


def apply_polynormer(x, z, graph, weights, heads=4):
    q, k, v = (project(x, weights).unflatten(1, (heads, -1)) for _ in range(3))
    q, k = q.sigmoid(), k.sigmoid()
    numerator = torch.einsum("nhd,hdm->nhm", q, torch.einsum("nhd,nhm->hdm", k, v))
    y = (numerator / (q * k.sum(0)).sum(-1, keepdim=True)).flatten(1)
    y = F.layer_norm(y, y.shape[1:], next(weights), next(weights))
    return y * (project(x, weights) + next(weights).sigmoid())


def apply_exphormer(x, z, graph, weights, heads=4):
    q, k, v, modulation = (project(y, weights).unflatten(1, (heads, -1)) for y in (x, x, x, z))
    score = (graph.gather_sources(k) * modulation * graph.gather_targets(q)).sum(-1, keepdim=True)
    score = (score / math.sqrt(q.shape[2])).clamp(-5, 5).exp()
    total = graph.sum_messages(score * graph.gather_sources(v))
    return (total / (graph.sum_messages(score) + 1e-6)).flatten(1)


def apply_egc(x, z, graph, weights, heads=8, bases=4):
    b, w = F.linear(x, next(weights)), project(x, weights).view(len(x), heads, -1)
    aggregates = graph.average_neighbours(b), graph.maximize_messages(graph.gather_sources(b))
    return (w @ torch.cat(aggregates, 1).view(len(x), 2 * bases, -1)).flatten(1)


def apply_gradient_gating(x, z, graph, weights):
    m = torch.cat([x, graph.average_neighbours(x)], 1)
    h, rate = (project(m, weights).relu() for _ in range(2))
    differences = graph.gather_sources(rate) - graph.gather_targets(rate)
    return torch.lerp(x, h, graph.average_messages(differences.abs() ** 2.5).tanh())


def apply_sheaf(x, z, graph, weights, stalk=4):
    h = F.linear(next(weights) @ x.view(len(x), stalk, -1), next(weights))
    weight, bias = next(weights), next(weights)
    own, other = (
        (project_edges(x, graph, w) + bias).tanh().view(-1, stalk, stalk)
        for w in (weight.roll(x.shape[1], 1), weight)
    )
    disagreement = own @ graph.gather_targets(h) - other @ graph.gather_sources(h)
    return x - F.elu(graph.average_messages(own.mT @ disagreement))


def apply_nbfnet(x, z, graph, weights):
    m = graph.sum_messages(graph.gather_sources(x) * F.embedding(graph.kinds, next(weights)))
    y = project(torch.cat([x, m], 1), weights)
    return x + F.layer_norm(y, y.shape[1:], next(weights), next(weights)).relu()


def apply_gvp(x, z, graph, weights, channels=8):
    s, v = x[:, : -3 * channels], x[:, -3 * channels :].reshape(-1, 3, channels)
    weight = next(weights)
    hidden = project_edges(v, graph, weight[:, :-1]) + z[:, :3, None] * weight[:, -1]
    lengths = (hidden.square().sum(1) + 1e-8).sqrt()
    weight, column_count = next(weights), 2 * s.shape[1]
    y = F.linear(torch.cat([z, lengths], 1), weight[:, column_count:], next(weights))
    y = y + project_edges(s, graph, weight[:, :column_count])
    gated = F.linear(hidden, next(weights)) * project(y.sigmoid(), weights).sigmoid()[:, None]
    return torch.cat([graph.average_messages(y.relu()), graph.average_messages(gated)], 1)


def apply_acm(x, z, graph, weights):
    low, high, same = (F.linear(x, next(weights)) for _ in range(3))
    channels = graph.average_neighbours(low), high - graph.average_neighbours(high), same
    channels = [channel.relu() for channel in channels]
    scores = torch.cat([F.linear(channel, next(weights)) for channel in channels], 1).sigmoid()
    a, b, c = F.linear(scores / 3, next(weights)).softmax(1).split(1, 1)
    return (a * channels[0]).addcmul(b, channels[1]).addcmul(c, channels[2])


def apply_point_transformer(x, z, graph, weights):
    q, k, v = (project(x, weights) for _ in range(3))
    delta = project(project(z[:, :3], weights).relu(), weights)
    score = graph.gather_targets(q) - graph.gather_sources(k) + delta
    score = project(project(score, weights).relu(), weights)
    score = (score - graph.gather_targets(graph.maximize_messages(score.detach()))).exp()
    total = graph.sum_messages(score * (graph.gather_sources(v) + delta))
    return total / graph.sum_messages(score).clamp_min(1)


def apply_kernel_network(x, z, graph, weights):
    """Sums outer products of hidden units and source features, avoiding a per-edge matrix."""
    hidden, width = F.pad(project(z, weights).relu(), (0, 1), value=1.0), x.shape[1]
    weight = torch.cat([next(weights), next(weights)[:, None]], 1).T.reshape(-1, width)
    moments = graph.average_messages(hidden[:, :, None] * graph.gather_sources(x)[:, None])
    return project(x, weights) + moments @ weight


PEERS = {
    "RelationMatrix": apply_relation_matrix,
    "LinearAttention": apply_linear_attention,
    "SGFormer": apply_sgformer,
    "Polynormer": apply_polynormer,
    "Exphormer": apply_exphormer,
    "EGC": apply_egc,
    "GradientGating": apply_gradient_gating,
    "Sheaf": apply_sheaf,
    "NBFNet": apply_nbfnet,
    "GVP": apply_gvp,
    "ACM": apply_acm,
    "PointTransformer": apply_point_transformer,
    "KernelNetwork": apply_kernel_network,
}
