"""Splits the links of one edge set so that evaluated links are excluded from message passing."""

import numpy as np

from gnnspec.core.settings import TimeSplit
from gnnspec.data.dataset import Array, Dataset, Indices, Mask
from gnnspec.inference.ranking import LinkCandidates
from gnnspec.training.negatives import NodeDistribution, sample_negatives
from gnnspec.training.partition import compute_pair_keys
from gnnspec.training.setup import TrainingSetup
from gnnspec.training.splits import TEST, TRAIN, VAL


class HeldOutLinks:
    def __init__(self, setup: TrainingSetup, name: str) -> None:
        dataset, partition = setup.dataset, setup.partition
        self.edges = dataset.edges[name]
        self.split_ids = split_ids = partition.sets[name]
        is_timed = name in dataset.timed_sets or isinstance(partition.links[name], TimeSplit)
        self.times = self.edges.time if is_timed else None
        """Edge timestamps, or None if later edges are not hidden from a link."""
        self._destination_times = (
            dataset.get_node_times(self.edges.target) if self.times is not None else None
        )
        self.candidates = LinkCandidates(dataset, name)
        self._keys = self.candidates.encode_pairs(self.edges.index)
        revealed_keys = self._find_revealed_non_links(dataset, name)
        self._training_keys = np.sort(np.append(self._keys[split_ids <= TRAIN], revealed_keys))
        """The node pairs that are excluded from negative sampling during training."""
        self._pair_ids = np.unique(compute_pair_keys(self.edges), return_inverse=True)[1]
        self._scorable_mask = ~self.candidates.is_loop(self.edges.index)
        if self.times is not None:
            # Edges are sorted by time, and only the first link of each node pair is scored.
            self._unique_keys, first_indices = np.unique(self._keys, return_index=True)
            self._first_times = self.times[first_indices]
            self._scorable_mask &= np.bincount(first_indices, minlength=self.edges.count) > 0
        self.positives = {split: self._find_new_links(split) for split in (TRAIN, VAL, TEST)}
        """Per split, the unique links that are in no earlier split, in one direction."""

        rng = np.random.default_rng(setup.seed)
        excluded_keys = np.sort(np.append(self._keys, revealed_keys))
        self.negatives: dict[int, Indices] = {}
        """Per held-out split, negatives disjoint from all links and from the other split's."""
        for split in (TEST, VAL):
            self.positives[split] = self.randomize_direction(self.positives[split], rng)
            negatives = self._deduplicate_pairs(
                self._sample_negatives(self.positives[split], excluded_keys, rng)[0]
            )
            self.negatives[split] = negatives
            excluded_keys = np.sort(
                np.append(
                    excluded_keys, self.candidates.encode_pairs(self.add_reverse_pairs(negatives))
                )
            )

    def get_message_mask(self, split: int) -> Mask:
        """Return the mask of message-passing edges for `split`: the edges of all earlier splits."""
        return self.split_ids < max(split, VAL)

    def sample_supervision_links(
        self, mask_fraction: float, rng: np.random.Generator
    ) -> tuple[Mask, Indices]:
        """Return the message-passing edge mask and the supervision links for one epoch.

        With timestamps, the masked links are those at or after a random cutoff time, so that
        training, like testing, predicts later links from earlier links.
        """
        supervision_mask = (self.split_ids == TRAIN) & self._scorable_mask
        if mask_fraction == 0 or not supervision_mask.any():
            return self.get_message_mask(TRAIN), self.positives[TRAIN]
        if self.times is None:
            random_values = rng.random(len(self._pair_ids))[self._pair_ids]
            is_masked = random_values <= max(mask_fraction, random_values[supervision_mask].min())
        else:
            cutoff_time = np.quantile(
                self.times[supervision_mask], 1 - mask_fraction * rng.uniform(0.1, 1)
            )
            is_masked = self.times >= cutoff_time
        if self.edges.reverse_edge_index is not None:
            supervision_mask &= self.edges.index[0] < self.edges.index[1]
        return self.get_message_mask(TRAIN) & ~is_masked, self.edges.index[
            :, supervision_mask & is_masked
        ]

    def sample_training_negatives(
        self,
        positives: Indices,
        rng: np.random.Generator,
        distribution: NodeDistribution | None = None,
    ) -> tuple[Indices, Indices]:
        """Like `sample_negatives`, independently of the held-out links."""
        return self._sample_negatives(positives, self._training_keys, rng, distribution)

    def get_first_timestamps(self, pairs: Indices) -> Array:
        """Return the earliest timestamp of each link in `pairs`."""
        return self._first_times[
            self._unique_keys.searchsorted(self.candidates.encode_pairs(pairs))
        ]

    def add_reverse_pairs(self, pairs: Indices) -> Indices:
        return np.hstack([pairs, pairs[::-1]]) if self.candidates.undirected else pairs

    def randomize_direction(self, pairs: Indices, rng: np.random.Generator) -> Indices:
        if not self.candidates.undirected:
            return pairs
        return np.where(rng.random(pairs.shape[1]) < 0.5, pairs, pairs[::-1])

    def _find_revealed_non_links(self, dataset: Dataset, name: str) -> Indices:
        """Return the keys of the non-links in other edge sets that also repeat links.

        Such a set's rows are hidden for scored links, so a visible row would leak that a pair is a
        negative.
        """
        endpoints, revealed_keys = (self.edges.source, self.edges.target), [self._keys[:0]]
        for other in (edges for other_name, edges in dataset.edges.items() if other_name != name):
            # With times on both sets, rows are hidden by time for links and non-links alike.
            if self.times is not None and other.time is not None:
                continue
            for step in (1, -1):
                if (other.source, other.target)[::step] == endpoints:
                    keys = self.candidates.encode_pairs(other.index[::step])
                    if (is_link := np.isin(keys, self._keys)).any():
                        revealed_keys.append(keys[~is_link])
        return np.concatenate(revealed_keys)

    def _find_new_links(self, split: int) -> Indices:
        is_new = (self.split_ids == split) & self._scorable_mask
        if split != TRAIN:
            is_new &= ~np.isin(self._keys, self._keys[self.get_message_mask(split)])
        return self._deduplicate_pairs(self.edges.index[:, is_new])

    def _deduplicate_pairs(self, pairs: Indices) -> Indices:
        endpoints = np.sort(pairs, axis=0) if self.candidates.undirected else pairs
        return pairs[:, np.unique(self.candidates.encode_pairs(endpoints), return_index=True)[1]]

    def _sample_negatives(
        self,
        positives: Indices,
        excluded_keys: Indices,
        rng: np.random.Generator,
        distribution: NodeDistribution | None = None,
    ) -> tuple[Indices, Indices]:
        """Reject self-loops, the sorted `excluded_keys`, and nodes later than the positive."""

        def get_rejection_mask(pairs: Indices, indices: Indices) -> Mask:
            keys = self.candidates.encode_pairs(pairs)
            rejected_mask = (
                excluded_keys.take(excluded_keys.searchsorted(keys), mode="clip") == keys
            )
            if (node_times := self._destination_times) is not None:
                rejected_mask |= ~(
                    node_times[pairs[1]] <= self.get_first_timestamps(positives[:, indices])
                )
            return np.asarray(rejected_mask | self.candidates.is_loop(pairs))

        return sample_negatives(
            self.candidates, positives[0], rng, distribution, get_rejection_mask
        )
