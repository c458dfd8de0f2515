"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariance."""

from collections.abc import Mapping

import torch
from torch import Tensor

_MAX_AXIS_SIZE = 256
"""Maximum length of a rotated axis. A larger eigendecomposition would dominate the step time."""
_REFRESH_INTERVAL = 10
"""The number of steps between eigendecompositions."""
_COVARIANCE_DECAY = 0.6
"""The factor applied to the covariances after each eigendecomposition."""


class Eigenbasis:
    """An orthogonal basis for each axis of a matrix. Its tensors are updated in place."""

    def __init__(self, weight: Tensor) -> None:
        sizes = {axis: n for axis, n in enumerate(weight.shape) if 1 < n <= _MAX_AXIS_SIZE}
        self.covariances = {axis: weight.new_zeros(n, n) for axis, n in sizes.items()}
        self.bases = {axis: torch.eye(n).to(weight) for axis, n in sizes.items()}

    def accumulate_covariances(self, gradient: Tensor) -> None:
        for axis, covariance in self.covariances.items():
            rows = gradient.T if axis else gradient
            covariance.addmm_(rows, rows.T)

    def project_to_eigenbasis(self, x: Tensor) -> Tensor:
        return _transform_axes(x, self.bases)

    def project_from_eigenbasis(self, x: Tensor) -> Tensor:
        return _transform_axes(x, {axis: basis.T for axis, basis in self.bases.items()})

    def refresh_bases(self, first_moment: Tensor, second_moment: Tensor) -> None:
        """Recompute the bases, and convert Adam's `first_moment` and `second_moment` to them."""
        rotations = {}
        for axis, covariance in self.covariances.items():
            # The ridge keeps the solver convergent on a covariance of low rank.
            ridge = torch.eye(len(covariance)).to(covariance) * 1e-6
            basis = torch.linalg.eigh(covariance / (covariance.trace() + 1e-30) + ridge)[1]
            # Adam would amplify rounding errors in rows with no gradient, such as unseen classes.
            basis *= (covariance.diagonal() > 0).unsqueeze(1)
            rotations[axis] = self.bases[axis].T @ basis
            self.bases[axis].copy_(basis)
            covariance.mul_(_COVARIANCE_DECAY)
        first_moment.copy_(_transform_axes(first_moment, rotations))
        second_moment.copy_(
            _transform_axes(second_moment, {axis: x.square() for axis, x in rotations.items()})
        )


def should_refresh_bases(step: int) -> bool:
    """Whether to refresh the eigenbases at the 0-based `step`.

    Early refreshes are more frequent, because the initial covariances change quickly.
    """
    return step % _REFRESH_INTERVAL == 0 if step >= _REFRESH_INTERVAL else step.bit_count() == 1


def _transform_axes(x: Tensor, matrices: Mapping[int, Tensor]) -> Tensor:
    for axis, matrix in matrices.items():
        x = x @ matrix if axis else matrix.T @ x
    return x
