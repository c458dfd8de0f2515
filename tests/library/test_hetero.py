"""Parity tests for std.hetero."""

import benchmarks.pyg_compatibility

import pytest
import torch
from torch_geometric import nn as pyg

from gnnspec import SpecError
from tests.library.parity import (
    OWNER_COUNT,
    TAG_COUNT,
    bind_named_weights,
    bind_weights,
    compile_body,
    make_adjacency,
    normalize_random_walk,
)


def make_typed_edges(g):
    relations = [g.arc, g.arc.flip(0), g.tie]
    types = torch.cat([torch.full([e.shape[1]], k) for k, e in enumerate(relations)])
    return torch.cat(relations, 1), types


def test_rgcn_matches_reference(assert_parity):
    def compute_reference(g, *weights):
        conv = bind_weights(
            pyg.RGCNConv(4, 5, 3), torch.stack(weights[:3]), weights[3].T, weights[4]
        )
        return conv(g.x, *make_typed_edges(g))

    assert_parity("RGCN([item.x], [arc, reverse(arc), tie], 5)[0]", compute_reference)


def test_rgcn_with_bases_matches_reference(assert_parity):
    def compute_reference(g, basis, mixture, root, bias):
        conv = bind_weights(pyg.RGCNConv(4, 5, 3, num_bases=2), basis, mixture, root.T, bias)
        return conv(g.x, *make_typed_edges(g))

    assert_parity("RGCN([item.x], [arc, reverse(arc), tie], 5, bases = 2)[0]", compute_reference)


def test_rgcn_on_node_sets_of_two_widths_matches_reference(assert_parity):
    def compute_reference(g, forward, backward, w_item, b_item, w_tag, b_tag):
        a = make_adjacency(g.marks, columns=TAG_COUNT)
        return (
            g.x @ w_item.T + b_item + normalize_random_walk(a) @ g.t @ forward,
            g.t @ w_tag.T + b_tag + normalize_random_walk(a.T) @ g.x @ backward,
        )

    body = "a, b = RGCN([item.x, tag.t], [marks, reverse(marks)], 5)"
    assert_parity(body + "\noutput items = a\noutput tags = b", compute_reference)


def test_rejects_node_set_without_value(tmp_path):
    with pytest.raises(SpecError, match="one value for each endpoint node set"):
        compile_body(tmp_path, "RGCN([item.x], [marks], 5)[0]")


def test_han_matches_reference(assert_parity):
    def compute_reference(g, weight, bias, src_1, dst_1, src_2, dst_2, w_key, b_key, query):
        owned = make_adjacency(g.owns, columns=OWNER_COUNT)
        paths = {"owner": owned @ owned.T, "tie": make_adjacency(g.tie)}
        types = [("item", name, "item") for name in paths]
        weights = {"proj.item.weight": weight, "proj.item.bias": bias, "q": query[None]}
        weights |= {"k_lin.weight": w_key, "k_lin.bias": b_key}
        for name, sender, receiver in (("owner", src_1, dst_1), ("tie", src_2, dst_2)):
            weights[f"lin_src.item__{name}__item"] = sender[None]
            weights[f"lin_dst.item__{name}__item"] = receiver[None]
        conv = bind_named_weights(pyg.HANConv(4, 6, (["item"], types), heads=2), weights)

        def run_single_graph(graph):  # PyG computes metapath attention per batch.
            node_mask = g.batch == graph
            edges = {kind: paths[kind[1]][node_mask][:, node_mask].nonzero().T for kind in types}
            return conv({"item": g.x[node_mask]}, edges)["item"]

        return torch.cat([run_single_graph(0), run_single_graph(1)])

    paths = "[compose(reverse(owns), owns), tie]"
    assert_parity(
        f"HAN(item.x, {paths}, 6, heads = 2, hidden = 6, activation = relu)", compute_reference
    )


def test_hgt_matches_reference(assert_parity):
    types = [("item", "arc", "item"), ("tag", "marks", "item"), ("item", "has", "tag")]

    def compute_reference(g, *parameters):
        weight_iterator = iter(parameters)

        def take_weights(count):
            return [next(weight_iterator) for _ in range(count)]

        keys, values = ({"item": take_weights(2), "tag": take_weights(2)} for _ in range(2))
        weights, key_maps, value_maps = {}, [], []
        for nodes in ("item", "tag"):
            query = take_weights(2)
            for kind in (kind for kind in types if kind[2] == nodes):
                key_maps.append(torch.stack(take_weights(2)).mT)
                value_maps.append(torch.stack(take_weights(2)).mT)
                weights[f"p_rel.{'__'.join(kind)}"] = next(weight_iterator).T
            for k, parameter_name in enumerate(("weight", "bias")):
                concatenated = torch.cat([keys[nodes][k], query[k], values[nodes][k]])
                weights[f"kqv_lin.lins.{nodes}.{parameter_name}"] = concatenated
                weights[f"out_lin.lins.{nodes}.{parameter_name}"] = next(weight_iterator)
            # Only `item` has the output width, so only `item` has a skip gate.
            weights[f"skip.{nodes}"] = next(weight_iterator) if nodes == "item" else torch.ones(1)
        weights["k_rel.weight"] = torch.stack(key_maps, 1).flatten(0, 1)
        weights["v_rel.weight"] = torch.stack(value_maps, 1).flatten(0, 1)
        conv = bind_named_weights(
            pyg.HGTConv({"item": 4, "tag": 3}, 4, (["item", "tag"], types), 2), weights
        )
        edges = dict(zip(types, (g.arc, g.marks, g.marks.flip(0)), strict=True))
        return conv({"item": g.x, "tag": g.t}, edges).values()

    body = "a, b = HGT([item.x, tag.t], [arc, marks, reverse(marks)], 4, heads = 2)"
    assert_parity(body + "\noutput items = a\noutput tags = b", compute_reference)
